"""What rabbet says of the GPUs, and that asking leaves a forked child able to use them."""

import json
import os
import pathlib
import re
import subprocess
import sys
import textwrap

import pytest

import rabbet
from backends import gpu_path

PRELUDE = """
import ctypes, json, os, numpy, rabbet

def say(value):
    print(json.dumps(value), flush=True)

def in_a_child(function):
    if os.fork() == 0:
        say(function())
        os._exit(0)
    os.wait()

def gpus():
    info = rabbet.info()
    return [gpu["name"] for gpu in info["devices"][1:]], info["gpu_problem"]

def start_cuda():
    return ctypes.CDLL("libcuda.so.1").cuInit(0)

def error_on_moving():
    index = numpy.zeros(1, int)
    try:
        rabbet.sparse.from_triplets(index, index, numpy.ones(1), (1, 1)).to("cuda")
    except ValueError as error:
        return str(error)
"""


def said_by(code, environment):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code)]
    output = subprocess.check_output(command, env=os.environ | environment, text=True, timeout=100)
    return [json.loads(line) for line in output.splitlines()]


@pytest.fixture(scope="module")
def mock_driver(tmp_path_factory):
    """The environment of a machine whose three GPUs are sm_90, sm_75 and sm_86."""
    if not rabbet.info()["cuda_built"]:
        pytest.skip("rabbet was built without nvcc")
    folder = tmp_path_factory.mktemp("driver")
    source = pathlib.Path(__file__).with_name("mock_driver.cpp")
    subprocess.check_call(["c++", "-shared", "-fPIC", source, "-o", folder / "libcuda.so.1"])
    paths = [str(folder), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    return {
        "LD_LIBRARY_PATH": os.pathsep.join(paths),
        "MOCK_VERSION": "99000",
        "CUDA_VISIBLE_DEVICES": "0,1,2",
    }


def test_a_missing_gpu_always_has_a_cause():
    info = rabbet.info()
    paths = {gpu["path"] for gpu in info["devices"][1:]}
    assert (info["gpu_problem"] is None) == (bool(paths) and "unsupported" not in paths)
    assert info["cuda_built"] == ("built without CUDA" not in str(info["gpu_problem"]))


def test_an_old_driver_is_named_with_both_versions(mock_driver):
    code = "say(gpus()); say(error_on_moving())"
    (names, problem), error = said_by(code, mock_driver | {"MOCK_VERSION": "12040"})
    assert names == []
    assert re.search(
        r"driver supports CUDA 12\.4, but this rabbet was built with CUDA 1\d\.", problem
    )
    assert problem in error


def test_info_follows_the_visible_devices_and_does_not_start_cuda(mock_driver):
    code = """
        for selected in ("2,0", "", "1", "2"):
            os.environ["CUDA_VISIBLE_DEVICES"] = selected
            say(gpus())
        say(rabbet.info()["devices"][1]["path"])
        in_a_child(start_cuda)

        start_cuda()
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
        say(gpus())
        in_a_child(gpus)
    """
    two, hidden, old, ampere, path, status, started, too_late = said_by(code, mock_driver)
    assert two[0] == ["Mock 86", "Mock 90"]
    assert hidden == [[], "CUDA_VISIBLE_DEVICES is '', which selects no GPU"]
    assert old == [["Mock 75"], "cuda:0 is sm_75; expected sm_80 or later"]
    # Which of these holds depends on the GPUs that this build is for.
    if path == "unsupported":
        assert "cuda:0 is sm_86, but this rabbet was built for other GPUs (sm_" in ampere[1]
    else:
        assert (path, ampere[1]) == ("portable", None)
    assert status == 0
    assert started == ampere
    assert too_late[0] == []
    assert "forked from one that had used CUDA" in too_late[1]


def test_under_compute_sanitizer_no_child_starts_cuda(mock_driver):
    tool = {"NV_SANITIZER_INJECTION_PORT_BASE": "49152"}
    (names, _), status = said_by("say(gpus()); in_a_child(start_cuda)", mock_driver | tool)
    assert names == ["Mock 90", "Mock 75", "Mock 86"]
    assert status != 0, "CUDA should have started in the process itself"


@pytest.mark.gpu
@pytest.mark.skipif(not gpu_path(), reason="no GPU")
def test_a_child_forked_after_info_can_use_the_gpu():
    code = """
        import torch

        def compute():
            packed = rabbet.bits.pack(torch.ones(3, device="cuda")).item()
            return packed, [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]

        say(gpus()[0])
        in_a_child(compute)
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        say(gpus())
    """
    names, computed, hidden = said_by(code, {})
    assert computed == [224, names]
    assert hidden == [[], "CUDA_VISIBLE_DEVICES is '', which selects no GPU"]
