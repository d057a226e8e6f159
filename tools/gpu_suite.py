"""Runs the tests that need a GPU, and records which sources passed.

CI has no GPU, so the record is the only evidence that the kernels in the tree have ever run.
"""

import argparse
import concurrent.futures
import dataclasses
import hashlib
import itertools
import json
import os
import pathlib
import re
import subprocess
import sys
import threading
import time

import rabbet

ROOT = pathlib.Path(__file__).resolve().parent.parent
RECORD = ROOT / "tests" / "gpu_record.json"
TESTS = ROOT / "tests" / "python"
CORES = len(os.sched_getaffinity(0))
MOST_SECONDS = 600
"""For one job, so that a kernel that hangs is named and the other jobs still run."""
TOOLS = ("memcheck", "racecheck", "initcheck", "synccheck")
STEPS = {
    "cpp": "C++ tests",
    "python": "Python tests",
    "sanitize-cpp": f"{', '.join(TOOLS)} on the C++ tests",
    "sanitize-python": "memcheck on the Python tests of the kernels",
    "alone": "Python tests that need the GPU to themselves",
}
# These need most of the GPU's memory, or measure time.
ALONE = [*TESTS.glob("test_large.py"), *TESTS.glob("test_shared_gpu.py")]
# Words in the names of the tests and files that the sanitizer leaves out.
UNSANITIZED = (
    # These need PyTorch's memory pool, which is turned off there.
    *("graph", "captur", "peak_memory"),
    # These would take minutes.
    *("gradcheck", "wrapped", "whole_gpu"),
    *("test_extras.py", "test_gradients.py", "test_networks.py", "test_solve.py"),
    # This imports a package whose probing of the driver the sanitizer reports as an error.
    "pytorchs_own",
)
# A sanitizer talks to its program on the first free one of ten ports, so each gets its own ten.
FIRST_PORTS = itertools.count(49152, 10)


@dataclasses.dataclass(frozen=True)
class Job:
    step: str
    name: str
    command: list[str]
    cores: int = 1
    environment: dict[str, str] = dataclasses.field(default_factory=dict)


def hashed_files(root: pathlib.Path) -> list[pathlib.Path]:
    """All that decides what runs on a GPU: the library and its build, but for the CPU's kernels."""
    patterns = ("CMakeLists.txt", "cmake/*", "include/**/*", "src/**/*", "python/**/*.py")
    files = {file for pattern in patterns for file in root.glob(pattern) if file.is_file()}
    for_the_cpu = re.compile(r"^src/cpu/|[/_](cpu|amx)\.(h|cpp)$")
    return sorted(f for f in files if not for_the_cpu.search(f.relative_to(root).as_posix()))


def source_hash(root: pathlib.Path = ROOT) -> str:
    digest = hashlib.sha256()
    for file in hashed_files(root):
        digest.update(file.relative_to(root).as_posix().encode() + file.read_bytes())
    return digest.hexdigest()


def status() -> str:
    if not RECORD.exists():
        return "GPU record: none. The GPU kernels have not been run; `make test-gpu` runs them."
    record = json.loads(RECORD.read_text())
    if record["sources"] != source_hash():
        return "GPU record: STALE. The sources have changed since `make test-gpu` last passed."
    return f"GPU record: `make test-gpu` passed with these sources on an {record['gpu']}."


def kernel_tests() -> list[pathlib.Path]:
    """The files in the families' folders that have a test for every path, the longest first."""
    on_every_path = re.compile(r"def test_\w+\([^)]*\b(backend|torch_backend|hopper)\b")
    families = [TESTS / folder.name for folder in (ROOT / "src" / "ops").iterdir()]
    files = [file for family in families for file in family.glob("test_*.py")]
    found = [f for f in files if f.name not in UNSANITIZED and on_every_path.search(f.read_text())]
    found.sort(key=lambda file: file.stat().st_size, reverse=True)
    return [*found, TESTS / "test_arrays.py"]


def sanitized(tool: str, *command: str) -> list[str]:
    options = ["--error-exitcode=1", "--target-processes=application-only"]
    options += ["--kernel-name", "kns=rabbet", "--port", str(next(FIRST_PORTS))]
    # Importing PyTorch on a busy host takes longer than the default wait, and a program that the
    # sanitizer has given up on never ends.
    options += ["--launch-timeout", "120", "--kill"]
    # With host backtraces, memcheck hangs on a test that calls rabbet from several Python threads.
    options += ["--show-backtrace", "device"]
    return ["compute-sanitizer", *options, "--tool", tool, *command]


def plan_jobs(cpp_tests: str, gpu_path: str) -> list[Job]:
    """In the order in which they start, with the longest early so that none is left at the end."""
    pytest = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--durations=5"]
    workers = min(CORES, 12)
    together = [*pytest, "-m", "gpu and not hub", "-n", str(workers), "--dist", "worksteal"]
    together += [*(f"--ignore={file}" for file in ALONE), str(TESTS)]
    # These workers and the sanitizers together would run out of memory on a GPU of 80 GB.
    jobs = [Job("python", "pytest", together, CORES)]

    cpp = [cpp_tests, "--gtest_brief=1"]
    on_gpus = "--gtest_filter=*/portable*:*/hopper*"
    if gpu_path == "hopper":
        # The layer runs the same kernels on both paths, and racecheck takes a minute on them.
        on_gpus += "-MhcLayer.*/portable"
    jobs += [Job("sanitize-cpp", tool, sanitized(tool, *cpp, on_gpus)) for tool in TOOLS]

    # The sanitizer hangs on pytest-xdist, so each file gets a process of its own instead.
    small = [
        *pytest,
        "-m",
        "gpu and not large and not hub",
        "-k",
        f"torch and not ({' or '.join(UNSANITIZED)})",
    ]
    # Without PyTorch's pool each tensor is its own allocation, whose edges memcheck can see.
    exposed = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "RABBET_TEST_EXAMPLES": "6"}
    for file in kernel_tests():
        command = sanitized("memcheck", *small, str(file))
        jobs.append(Job("sanitize-python", str(file.relative_to(TESTS)), command, 1, exposed))

    jobs.append(Job("cpp", "rabbet_tests", cpp))
    return [*jobs, Job("alone", "pytest", [*pytest, "-m", "gpu", *map(str, ALONE)], CORES)]


def run_jobs(jobs: list[Job]) -> list[Job]:
    """Starts each job as soon as its cores are free, and returns those that failed."""
    free_cores, start = threading.Semaphore(CORES), time.monotonic()
    # With RABBET_TEST_GPU, a test that would be skipped for want of a GPU fails instead.
    shared = os.environ | {"RABBET_TEST_GPU": "1", "OMP_NUM_THREADS": "2"}
    shared["OMP_WAIT_POLICY"] = "PASSIVE"

    def passes(job: Job) -> bool:
        began = time.monotonic() - start
        try:
            result = subprocess.run(
                ["timeout", "--verbose", "--kill-after=10", str(MOST_SECONDS), *job.command],
                cwd=ROOT,
                env=shared | job.environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
            )
        finally:
            free_cores.release(job.cores)
        verdict = "FAILED" if result.returncode else "passed"
        span = f"from {began:.0f} to {time.monotonic() - start:.0f} s"
        print(f"== {job.step}, {job.name}: {verdict}, {span}\n{result.stdout}", flush=True)
        return result.returncode == 0

    with concurrent.futures.ThreadPoolExecutor(len(jobs)) as pool:
        running = []
        for job in jobs:
            for _ in range(job.cores):
                free_cores.acquire()
            running.append(pool.submit(passes, job))
    return [job for job, future in zip(jobs, running, strict=True) if not future.result()]


def run(cpp_tests: str, steps: list[str]) -> None:
    info, sources = rabbet.info(), source_hash()
    gpus = info["devices"][1:]
    if not gpus or gpus[0]["path"] == "unsupported":
        sys.exit(f"rabbet finds no GPU that it can use: {info['gpu_problem']}.")
    if failed := run_jobs([j for j in plan_jobs(cpp_tests, gpus[0]["path"]) if j.step in steps]):
        names = "; ".join(f"{job.step}, {job.name}" for job in failed)
        sys.exit(f"These failed, and the record is unchanged: {names}.")
    if set(steps) == set(STEPS):
        record = {"sources": sources, "gpu": gpus[0]["name"], "passed": [*STEPS.values()]}
        RECORD.write_text(json.dumps(record, indent=2) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("status", help="say whether the record matches the sources")
    runner = commands.add_parser("run", help="run the suite")
    runner.add_argument("cpp_tests", help="the program rabbet_tests")
    runner.add_argument(
        "--only",
        nargs="+",
        choices=STEPS,
        default=[*STEPS],
        help="run these steps, and leave the record as it is",
    )
    arguments = parser.parse_args()
    if arguments.command == "run":
        run(arguments.cpp_tests, arguments.only)
    print(status())


if __name__ == "__main__":
    main()
