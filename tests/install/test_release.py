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


class Environment:
    """A new virtual environment, and a shell in which it is active."""

    def __init__(self, folder, *, nvcc=True):
        subprocess.check_call([sys.executable, "-m", "venv", folder / "venv"])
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
    builder.run(f"git clone '{ROOT}' source; pip install build; python -m build -o dist source")
    assert (builder.folder / f"dist/rabbet-{rabbet.__version__}.tar.gz").exists()
    (built,) = builder.folder.glob(f"dist/rabbet-{rabbet.__version__}-*.whl")
    return built


def test_the_wheel_is_typed_and_runs_the_demo_with_numpy_alone(wheel, folder):
    assert {"rabbet/py.typed", "rabbet/_C.pyi"} <= set(zipfile.ZipFile(wheel).namelist())
    environment = Environment(folder)
    environment.run(f"pip install '{wheel}'")
    environment.assert_the_demo_runs(cuda_built=bool(shutil.which("nvcc")))


@pytest.mark.parametrize("versions", ["lowest", "newest"])
def test_the_suite_passes_with_numpy_and_pytorch_at(wheel, folder, versions):
    claims = [*PROJECT["dependencies"], *PROJECT["optional-dependencies"]["torch"]]
    pins = [claim.replace(">=", "==") if versions == "lowest" else claim for claim in claims]
    environment = Environment(folder)
    environment.run(f"pip install --no-compile '{wheel}[test]' " + " ".join(map(repr, pins)))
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
