"""tools/gpu_suite.py, as far as it can be checked without a GPU."""

import importlib
import re
import shutil
import sys

import pytest

from pages import ROOT


@pytest.fixture
def suite(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    return importlib.import_module("gpu_suite")


def test_the_hash_changes_with_host_code_bindings_and_flags(suite, tmp_path):
    for folder in ("cmake", "include", "python", "src"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("*.so"))
    shutil.copy(ROOT / "CMakeLists.txt", tmp_path)
    hashes = [suite.source_hash(tmp_path)]
    assert hashes == [suite.source_hash()]
    for name in (
        "src/ops/bits/search/op.cpp",
        "src/ops/bits/search/bind.cpp",
        "src/ops/bits/search/scan_sm90.cu",
        "src/ops/bits/search/sources.cmake",
        "src/python/call.cpp",
        "include/rabbet/detail/launch.cuh",
        "python/rabbet/sparse/_matrix.py",
        "cmake/Cuda.cmake",
        "CMakeLists.txt",
    ):
        assert (tmp_path / name).read_text()
        (tmp_path / name).write_text("")
        hashes.append(suite.source_hash(tmp_path))
    assert len(set(hashes)) == len(hashes)


def test_what_the_hash_leaves_out_has_no_gpu_code(suite):
    sources = {
        f for folder in ("include", "src") for f in (ROOT / folder).rglob("*") if f.is_file()
    }
    left_out = sources - set(suite.hashed_files(ROOT))
    assert left_out
    gpu_code = re.compile(r'__global__|__device__|\bgpu::|#include [<"]cuda')
    assert [file for file in left_out if gpu_code.search(file.read_text())] == []


def test_every_family_has_tests_under_the_sanitizer(suite):
    families = {folder.name for folder in (ROOT / "src/ops").iterdir()}
    assert families <= {file.parent.name for file in suite.kernel_tests()}


def test_a_job_that_takes_every_core_runs_alone_and_failures_are_kept(suite, tmp_path, monkeypatch):
    def job(name, code, cores=1):
        return suite.Job("step", name, [sys.executable, "-S", "-c", code], cores)

    monkeypatch.setattr(suite, "CORES", 4)
    done = str(tmp_path / "done")
    slow = job("slow", f"import time; time.sleep(0.3); open({done!r}, 'w')")
    failing = job("failing", "raise SystemExit(1)")
    assert suite.run_jobs([slow, failing, job("alone", f"open({done!r})", 4)]) == [failing]
