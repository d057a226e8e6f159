"""What the compilers made of the kernels: the checks that a machine without a GPU can do."""

import collections
import os
import pathlib
import re
import shutil
import site
import subprocess

import pytest

import rabbet


@pytest.fixture(scope="module")
def cuobjdump():
    if not rabbet.info()["cuda_built"]:
        pytest.skip("rabbet was built without nvcc")
    wheels = [
        p for folder in site.getsitepackages() for p in pathlib.Path(folder).glob("nvidia/*/bin")
    ]
    path = os.pathsep.join([*map(str, wheels), os.environ["PATH"]])
    program = shutil.which("cuobjdump", path=path)
    assert program, "pip install nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm"

    def run(*options):
        command = [program, *options, rabbet._C.__file__]
        return subprocess.check_output(command, env=os.environ | {"PATH": path}, text=True)

    return run


def test_no_kernel_spills_or_uses_local_memory(cuobjdump):
    checked = 0
    for listing in cuobjdump("-res-usage").split("arch = sm_")[1:]:
        # The kernels' register limits are fitted up to Hopper. Later GPUs may spill a few words.
        allowed = 0 if int(re.match(r"\d+", listing)[0]) <= 90 else 64
        usage = re.findall(
            r"Function (_ZN6rabbet\S+):\s+REG:\d+ STACK:(\d+) .* LOCAL:(\d+)", listing
        )
        assert [name for name, stack, local in usage if int(stack) + int(local) > allowed] == []
        checked += len(usage)
    assert checked > 100


def test_hopper_products_use_wgmma_and_tma(cuobjdump):
    if "sm_90" not in cuobjdump("-lelf"):
        pytest.skip("rabbet was built for other GPUs than Hopper")
    kernels = collections.defaultdict(list)
    for listing in cuobjdump("-sass", "-arch", "sm_90a").split("Function : ")[1:]:
        if found := re.match(r"\S*sm9014product_kernel\S*?(Int8|Bit|Float8)Mma", listing):
            kernels[found[1]].append(listing)
    for family, instruction in [("Int8", "IGMMA"), ("Bit", "BGMMA"), ("Float8", "QGMMA")]:
        assert kernels[family]
        for listing in kernels[family]:
            assert "UTMALDG" in listing
            # A step is four instructions and one wait, unless ptxas has had to serialise them.
            issued = re.findall(f"{instruction}.*;", listing)
            assert len(issued) == 4 * sum("gsb0" in line for line in issued) > 0


def test_code_for_one_instruction_set_is_never_shared():
    if "RABBET_BUILD_DIR" not in os.environ:
        pytest.skip("RABBET_BUILD_DIR is not set")
    objects = list(
        pathlib.Path(os.environ["RABBET_BUILD_DIR"]).glob("CMakeFiles/rabbet_a*.dir/**/*.o")
    )
    if not objects:
        pytest.skip("this processor family has the baseline alone")
    for file in objects:
        isa = re.search(r"rabbet_(\w+)\.dir", str(file))[1]
        symbols = subprocess.check_output(["nm", "--demangle", "--defined-only", file], text=True)
        functions = re.findall(r"^\w+ [TW] (.*)", symbols, re.MULTILINE)
        assert [name for name in functions if f"::{isa}::" not in name] == []
