"""C++ programs build against the installed library, and run."""

import os
import shutil
import subprocess

import pytest

from pages import PAGES, ROOT, blocks

PROGRAM = """
#undef NDEBUG
#include <rabbet/rabbet.h>
#include <cassert>
#include <vector>
int main() {{ {} }}
"""
TARGET = "add_executable(pages pages.cpp)\ntarget_link_libraries(pages PRIVATE rabbet::rabbet)\n"


def test_the_example_and_the_blocks_of_the_pages(tmp_path):
    if "RABBET_BUILD_DIR" not in os.environ:
        pytest.skip("RABBET_BUILD_DIR is not set")
    prefix, build = tmp_path / "prefix", tmp_path / "build"
    install = ["--install", os.environ["RABBET_BUILD_DIR"], "--component", "cpp"]
    subprocess.check_call(["cmake", *install, "--prefix", prefix])
    # A copy, so that nothing in the source tree can be reached by a relative path.
    source = shutil.copytree(ROOT / "examples/cpp", tmp_path / "example")
    scopes = [f"{{\n{block}}}" for page in PAGES for block in blocks(page, "cpp")]
    (source / "pages.cpp").write_text(PROGRAM.format("\n".join(scopes)))
    with (source / "CMakeLists.txt").open("a") as lists:
        lists.write(TARGET)

    subprocess.check_call(["cmake", "-S", source, "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}"])
    subprocess.check_call(["cmake", "--build", build, "--parallel", "2"])
    subprocess.check_call([build / "pages"])
    assert subprocess.check_output([build / "rabbet_example"], text=True).splitlines() == [
        "sinkhorn: 0.971504",
        "scaled_mm: 3 -128.5",
        "hamming: 0 2 2 0",
        "sparse product: 200 40",
        "total_norm: 13",
        "own functor: -1 1 -0.25",
    ]
