import os
import pathlib
import sys

import hypothesis
import numpy as np
import pytest
import torch

import backends
import rabbet

# Process groups stay on loopback, here and in the processes that the tests start.
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
os.environ.update(GLOO_SOCKET_IFNAME=_LOOPBACK, NCCL_SOCKET_IFNAME=_LOOPBACK)

hypothesis.settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("RABBET_TEST_EXAMPLES", "30")),
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _give_back_gpu_memory():
    """A dozen workers share the GPU, and each one's pools would keep its largest test's memory."""
    yield
    if not torch.cuda.is_initialized():
        return
    if torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()
    if (cupy := sys.modules.get("cupy")) and cupy.get_default_memory_pool().total_bytes() > 2**30:
        cupy.get_default_memory_pool().free_all_blocks()


def _use(backend):
    backend.select_path()
    yield backend
    backends.use_the_default_paths()


@pytest.fixture(params=backends.params())
def backend(request):
    """Every framework, and every path of every device."""
    yield from _use(request.param)


@pytest.fixture(params=backends.params(isas=backends.ISAS))
def int8_backend(request):
    """The same, and the instruction sets that differ from those only in the int8 product."""
    yield from _use(request.param)


@pytest.fixture(params=backends.params(every_path=False))
def framework(request):
    """Every framework, on the best path of each device."""
    yield from _use(request.param)


@pytest.fixture(params=backends.params(frameworks=["torch"]))
def torch_backend(request):
    """PyTorch, on every path of every device."""
    yield from _use(request.param)


@pytest.fixture(params=backends.params(frameworks=["torch"], every_path=False))
def torch_device(request):
    """PyTorch, on the best path of each device."""
    yield from _use(request.param)


@pytest.fixture(params=backends.params(frameworks=["torch"], devices=["cpu"], isas=backends.ISAS))
def cpu(request):
    """PyTorch, on every instruction set."""
    yield from _use(request.param)


@pytest.fixture(params=backends.params(frameworks=["torch"], devices=["cuda"]))
def gpu(request):
    """PyTorch, on every path of the GPU."""
    yield from _use(request.param)


@pytest.fixture(params=[p for p in backends.params(frameworks=["torch"]) if "hopper" in p.id])
def hopper(request):
    """PyTorch on the Hopper path, whose tiles the test may force."""
    yield from _use(request.param)
    rabbet._C.force_hopper_tiles(None)


@pytest.fixture(params=[p for p in backends.params(frameworks=["torch"]) if "portable" in p.id])
def portable(request):
    """PyTorch on the portable path, whose tile the test may force."""
    yield from _use(request.param)
    rabbet._C.force_portable_tile(-1, 1)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def threads():
    """Sets the thread count until the end of the test."""
    before = rabbet.info()["threads"]
    yield rabbet.set_num_threads
    rabbet.set_num_threads(before)


@pytest.fixture
def data_folder():
    if "RABBET_TEST_DATA" not in os.environ:
        pytest.skip("RABBET_TEST_DATA is not set")
    return pathlib.Path(os.environ["RABBET_TEST_DATA"])
