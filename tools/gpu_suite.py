"""Runs the tests that need a GPU, and records which sources passed.

CI has no GPU, so the record is the only evidence that the kernels in the tree have ever run.
"""

import argparse
import hashlib
import itertools
import json
import os
import pathlib
import subprocess
import sys

import rabbet

ROOT = pathlib.Path(__file__).resolve().parent.parent
RECORD = ROOT / "tests" / "gpu_record.json"
TOOLS = ("memcheck", "racecheck", "initcheck", "synccheck")
# Those that call kernels directly. Whole models and long solves take minutes under the sanitizer.
KERNEL_TESTS = (
    "arrays",
    "bits",
    "foreach",
    "mhc",
    "mhc_layer",
    "optim",
    "quant_float8",
    "quant_product",
    "quantize",
    "search",
    "search_rescore",
    "sparse",
)
# Words in the names of tests that need PyTorch's pool, take minutes, or (PyTorch's own inputs)
# import a package whose probing of the driver the sanitizer reports.
UNSANITIZED = (
    "graph",
    "captur",
    "peak_memory",
    "gradcheck",
    "wrapped",
    "whole_gpu",
    "pytorchs_own",
)
# A sanitizer reaches its program on one of ten ports, so more than ten cannot share a range.
FIRST_PORTS = itertools.count(49152, 10)


def source_hash() -> str:
    """Of everything that nvcc compiles, and of the planners that pick its tiles."""
    patterns = ("include/**/*", "src/**/*.cu", "src/**/*.cuh", "src/**/*.h", "src/**/plan.cpp")
    files = [file for pattern in patterns for file in ROOT.glob(pattern)]
    digest = hashlib.sha256()
    for file in sorted(files):
        name = file.relative_to(ROOT).as_posix()
        if file.is_file() and not name.startswith("src/python/") and "cpu" not in name:
            digest.update(name.encode() + file.read_bytes())
    return digest.hexdigest()


def status() -> str:
    if not RECORD.exists():
        return "GPU record: none. The GPU kernels have not been run; `make test-gpu` runs them."
    record = json.loads(RECORD.read_text())
    if record["sources"] != source_hash():
        return "GPU record: STALE. The CUDA sources have changed since `make test-gpu` last passed."
    return f"GPU record: `make test-gpu` passed with these CUDA sources on an {record['gpu']}."


def sanitized(tool: str, *command: str) -> list[str]:
    options = ["--error-exitcode=1", "--target-processes=application-only"]
    options += ["--kernel-name", "kns=rabbet", "--port", str(next(FIRST_PORTS))]
    # Importing PyTorch on a busy host takes longer than the default wait, and a program that the
    # sanitizer has given up on never ends.
    options += ["--launch-timeout", "120", "--kill"]
    return ["compute-sanitizer", *options, "--tool", tool, *command]


def run(cpp_tests: str) -> None:
    gpus = rabbet.info()["devices"][1:]
    if not gpus or gpus[0]["path"] == "unsupported":
        sys.exit("rabbet finds no GPU that it can use; see `python -m rabbet info`.")
    # With this, a test that would be skipped for want of a GPU fails instead.
    environment = os.environ | {"RABBET_TEST_GPU": "1", "OMP_NUM_THREADS": "2"}
    workers = str(min(os.cpu_count() or 1, 12))
    pytest = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    cpp = [cpp_tests, "--gtest_brief=1"]
    on_gpus = "--gtest_filter=*/portable*:*/hopper*"
    if gpus[0]["path"] == "hopper":
        # The layer's portable path has no kernel of its own, and racecheck takes a minute on it.
        on_gpus += "-MhcLayer.*/portable"
    # The sanitizer hangs on pytest-xdist, so each file gets a process of its own instead.
    small = [*pytest, "-m", "gpu and not large", "-k"]
    small += [f"torch and not ({' or '.join(UNSANITIZED)})"]
    # Without PyTorch's pool each tensor is its own allocation, whose edges memcheck can see.
    exposed = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "RABBET_TEST_EXAMPLES": "6"}
    # These skip when too little GPU memory is free, so they run with nothing beside them.
    largest = "tests/python/test_large.py"
    others = ["-n", workers, "--ignore", largest, "tests/python"]
    steps: dict[str, tuple[list[list[str]], dict[str, str]]] = {
        "C++ tests": ([cpp], {}),
        "Python tests": ([[*pytest, "-m", "gpu and not hub", *others]], {}),
        "Python tests past 2^31 elements": ([[*pytest, "-m", "gpu", largest]], {}),
        f"{', '.join(TOOLS)} on the C++ tests; memcheck on the Python tests": (
            [sanitized(tool, *cpp, on_gpus) for tool in TOOLS]
            + [sanitized("memcheck", *small, f"tests/python/test_{n}.py") for n in KERNEL_TESTS],
            exposed,
        ),
    }
    for name, (commands, extra) in steps.items():
        print(f"== {name}", flush=True)
        running = [subprocess.Popen(c, cwd=ROOT, env=environment | extra) for c in commands]
        if {process.wait() for process in running} != {0}:
            sys.exit(f"{name} failed; the record is unchanged.")
    record = {"sources": source_hash(), "gpu": gpus[0]["name"], "passed": list(steps)}
    RECORD.write_text(json.dumps(record, indent=2) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("status", help="say whether the record matches the sources")
    commands.add_parser("run", help="run the suite").add_argument("cpp_tests")
    arguments = parser.parse_args()
    if arguments.command == "run":
        run(arguments.cpp_tests)
    print(status())


if __name__ == "__main__":
    main()
