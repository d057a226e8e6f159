"""What is committed builds, installs and works away from the checkout. Each test takes minutes."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest

import rabbet
from pages import PAGES, ROOT, blocks

pytestmark = pytest.mark.release
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

STABLE_ABI_PYTHONS = [
    program
    for program in (shutil.which(f"python3.{minor}") for minor in range(12, 20))
    if program and subprocess.run([program, "-V"], capture_output=True).returncode == 0
]
# The wheel is built by the oldest Python that it is to serve.
BUILDING_PYTHON = next(iter(STABLE_ABI_PYTHONS), sys.executable)


class Environment:
    """A new virtual environment, and a shell in which it is active."""

    def __init__(self, folder, *, nvcc=True, python=BUILDING_PYTHON):
        subprocess.check_call([python, "-m", "venv", folder / "venv"])
        paths = [folder / "venv/bin", *os.environ["PATH"].split(os.pathsep)]
        kept = [str(path) for path in paths if nvcc or not shutil.which("nvcc", path=path)]
        unset = ("PYTHONPATH", "RABBET_BUILD_DIR", *(() if nvcc else ("CUDA",)))
        self.folder = folder
        self.variables = {k: v for k, v in os.environ.items() if not k.startswith(unset)}
        self.variables["PATH"] = os.pathsep.join(kept)

    def run(self, script):
        options = {"cwd": self.folder, "env": self.variables, "capture_output": True, "text": True}
        result = subprocess.run(["bash", "-ec", script], **options)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def openmp_libraries(self, code):
        maps = self.run(f"""python -c '{code}; print(open("/proc/self/maps").read())'""")
        return {line.split()[-1] for line in maps.splitlines() if "libgomp" in line}

    def assert_the_demo_runs(self, *, cuda_built):
        info = json.loads(self.run("python -m rabbet info"))
        assert (info["version"], info["cuda_built"]) == (rabbet.__version__, cuda_built)
        assert self.run("python -m rabbet demo --synthetic").count(" ok\n") == 5


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)  # PyTorch takes gigabytes.


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the sdist, which shows that the sdist is whole."""
    builder = Environment(tmp_path_factory.mktemp("build"))
    builder.run(
        f"git clone '{ROOT}' source; pip install build; python -m build --sdist -o . source"
    )
    name = f"rabbet-{rabbet.__version__}"
    builder.run(f"tar -xf {name}.tar.gz; make -C {name} wheel")
    (built,) = builder.folder.glob(f"{name}/dist/{name}-*manylinux*.whl")
    return built


@pytest.mark.parametrize("python", ["oldest", "newest"])
def test_one_wheel_runs_the_demo_with_numpy_alone_and_no_nvcc_on(wheel, folder, python):
    if len(STABLE_ABI_PYTHONS) < 2:
        pytest.skip("PATH needs two of python3.12, python3.13 and the later ones")
    assert "-cp312-abi3-" in wheel.name
    assert {"rabbet/py.typed", "rabbet/_C.pyi"} <= set(zipfile.ZipFile(wheel).namelist())
    environment = Environment(folder, nvcc=False, python=STABLE_ABI_PYTHONS[-(python == "newest")])
    environment.run(f"pip install --only-binary :all: '{wheel}'")
    environment.assert_the_demo_runs(cuda_built=bool(shutil.which("nvcc")))
    (library,) = environment.openmp_libraries("import rabbet")
    assert library.endswith("rabbet/_libs/libgomp.so.1")


@pytest.mark.parametrize("versions", ["lowest", "newest"])
def test_the_suite_passes_with_numpy_and_pytorch_at(wheel, folder, versions):
    claims = [*PROJECT["dependencies"], *PROJECT["optional-dependencies"]["torch"]]
    pins = [claim.replace(">=", "==") if versions == "lowest" else claim for claim in claims]
    environment = Environment(folder)
    environment.run(f"pip install --no-compile '{wheel}[test]' " + " ".join(map(repr, pins)))
    for code in ("import torch, rabbet", "import rabbet, torch"):
        assert len(environment.openmp_libraries(code)) == 1
    environment.run(f"git clone '{ROOT}' source; cd source; pytest -q -n 2 tests/python")


def test_the_shell_blocks_of_the_pages_run_without_nvcc(folder):
    """All but the make targets, of which this test is a part."""
    environment = Environment(folder, nvcc=False)
    environment.run(f"git clone '{ROOT}' source; pip install --no-compile cmake ninja")
    first = "docs/usage.md"
    for page in [first, *(page for page in PAGES if page != first)]:
        for block in blocks(page, "sh"):
            lines = [line for line in block.splitlines() if not line.startswith("make ")]
            environment.run("\n".join(["cd source", *lines]))
    environment.assert_the_demo_runs(cuda_built=False)
