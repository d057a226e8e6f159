"""The CPU library builds for 64-bit Arm, and passes the C++ tests on emulated processors."""

import json
import os
import pathlib
import shutil
import subprocess

import pytest

from pages import ROOT

pytestmark = pytest.mark.release
# The folder is kept, so that a later run compiles only what has changed.
BUILD = ROOT / "build/aarch64"
GOOGLETEST = pathlib.Path("/usr/src/googletest")


@pytest.fixture(scope="module")
def run_on():
    """Builds the C++ tests. Gives a function that runs some, and returns how each ended."""
    if not (shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64")):
        pytest.skip("needs Debian's g++-aarch64-linux-gnu and qemu-user")
    options = ["-DRABBET_CUDA=OFF", "-DRABBET_TESTS=ON", "-DRABBET_WERROR=ON", "-DBUILD_GMOCK=OFF"]
    if GOOGLETEST.exists():
        options.append(f"-DFETCHCONTENT_SOURCE_DIR_GOOGLETEST={GOOGLETEST}")
    toolchain = ["--toolchain", ROOT / "cmake/aarch64-linux-gnu.cmake"]
    subprocess.check_call(["cmake", "-S", ROOT, "-B", BUILD, "-G", "Ninja", *toolchain, *options])
    subprocess.check_call(["cmake", "--build", BUILD, "--parallel", "2"])

    def run(processor, pattern):
        report = BUILD / f"{processor}.json"
        report.unlink(missing_ok=True)
        # The emulator and GoogleTest both take their options from the environment.
        environment = {
            "QEMU_CPU": processor,
            "GTEST_FILTER": pattern,
            "GTEST_OUTPUT": f"json:{report}",
        }
        command = ["ctest", "--test-dir", BUILD, "--output-on-failure"]
        subprocess.check_call(command, env=os.environ | environment)
        suites = json.loads(report.read_text())["testsuites"]
        tests = (test for suite in suites for test in suite["testsuite"])
        return {f"{test['classname']}.{test['name']}": test["result"] for test in tests}

    return run


def results_on(path, results):
    return {result for name, result in results.items() if name.endswith(f"/{path}")}


def test_a_processor_without_the_dot_product_takes_the_baseline(run_on):
    results = run_on("cortex-a72", "*")
    assert results["Quant.ProductsAreExact/baseline"] == "COMPLETED"
    assert results_on("dotprod", results) == {"SKIPPED"}


def test_a_processor_with_the_dot_product_uses_it(run_on):
    results = run_on("neoverse-n1", "*/dotprod")
    assert results["Quant.ProductsAreExact/dotprod"] == "COMPLETED"
    assert results["Search.FindsTheNearestKeptRows/dotprod"] == "COMPLETED"
