import concurrent.futures
import os
import subprocess
import sys
import threading

import numpy as np
import pytest

import calls
import rabbet
from backends import ISAS, assert_same_bits
from processes import output_of, python


def test_info():
    info = rabbet.info()
    assert list(info) == ["version", "cpu_isa", "threads", "cuda_built", "devices", "gpu_problem"]
    assert info["version"] == rabbet.__version__
    assert (info["devices"][0]["device"], info["devices"][0]["path"]) == ("cpu", info["cpu_isa"])
    printed = subprocess.check_output([sys.executable, "-m", "rabbet", "info"], text=True)
    assert f'"cpu_isa": "{info["cpu_isa"]}"' in printed


def test_operators_are_registered_when_torch_comes_second():
    code = """
        import importlib.util, sys, rabbet
        rabbet.mhc, rabbet.quant, rabbet.bits, rabbet.sparse, rabbet.foreach, rabbet.info()
        importlib.util.find_spec("torch")
        assert not {"torch", "cupy", "scipy"} & set(sys.modules)
        import torch
        print(torch.ops.rabbet.pack(torch.ones(3)).item(), torch.cuda.is_initialized())
    """
    assert output_of(code) == "224 False"


def test_optim_says_that_it_needs_torch():
    result = python("import sys; sys.modules['torch'] = None; import rabbet; rabbet.optim")
    assert "ImportError: rabbet.optim needs PyTorch 2.10 or later" in result.stderr


def test_the_environment_caps_the_path_and_the_threads():
    code = "import rabbet; print(rabbet.info()['cpu_isa'], rabbet.info()['threads'])"
    assert output_of(code, RABBET_CPU_ISA="baseline", OMP_NUM_THREADS="3") == "baseline 3"
    assert output_of(code, RABBET_CPU_ISA="amx").split()[0] in ISAS
    assert (
        "ValueError: rabbet: RABBET_CPU_ISA is 'sse'" in python(code, RABBET_CPU_ISA="sse").stderr
    )


def test_set_num_threads(threads):
    threads(3)
    with pytest.raises(ValueError, match="n is 0; expected 1 to 1024"):
        threads(0)
    assert rabbet.info()["threads"] == 3


def test_a_forked_child_can_compute():
    code = """
        import os, numpy, rabbet
        logits = numpy.random.default_rng(0).normal(size=(50_000, 4, 4))
        expected = rabbet.mhc.sinkhorn(logits)
        if os.fork() == 0:
            os._exit(int((rabbet.mhc.sinkhorn(logits) != expected).any()))
        print(os.wait()[1])
    """
    assert output_of(code, OMP_NUM_THREADS="4") == "0"


def test_a_child_that_imports_rabbet_after_the_fork_computes_on_all_its_threads():
    code = """
        import os, signal, torch
        torch.set_num_threads(4)
        torch.ones(10**7).exp()
        if os.fork() == 0:
            signal.alarm(60)
            import numpy, rabbet
            logits = numpy.random.default_rng(0).normal(size=(50_000, 4, 4))
            before = len(os.listdir("/proc/self/task"))
            results = [rabbet.mhc.sinkhorn(logits) for _ in range(3)]
            started = len(os.listdir("/proc/self/task")) - before
            rabbet.set_num_threads(1)
            print(started, (numpy.array(results) == rabbet.mhc.sinkhorn(logits)).all(), flush=True)
            os._exit(0)
        os.wait()
    """
    assert output_of(code) == "3 True"


def test_calls_from_several_threads(framework):
    def run_all(seed):
        return [
            framework.get(result)
            for call in calls.EVERY
            for result in call(*map(framework.put, call.arrays(seed)))
        ]

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        for seed, results in enumerate(pool.map(run_all, range(16))):
            for actual, expected in zip(results, run_all(seed), strict=True):
                assert_same_bits(actual, expected)


def test_a_call_releases_the_gil():
    # With no switch interval to force it, only the call itself can let this thread run again.
    logits, done = np.zeros((2000, 4, 4)), []
    worker = threading.Thread(target=lambda: done.append(rabbet.mhc.sinkhorn(logits, 20_000)))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)
    try:
        worker.start()
        assert not done
    finally:
        sys.setswitchinterval(interval)
        worker.join()
    assert len(done) == 1


def test_reading_a_long_list_stops_waiting_for_threads_that_have_no_core():
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("with one core, OpenMP's threads do not spin")
    code = """
        import os, statistics, time, torch, rabbet
        tensors = list(torch.ones(4096, 1))

        def seconds(threads):
            rabbet.set_num_threads(threads)
            times = []
            for _ in range(40):
                start = time.perf_counter()
                rabbet.foreach.zero_(tensors)
                times.append(time.perf_counter() - start)
            return statistics.median(times)

        # On one core, a thread that spins for the other keeps it from running.
        for thread in os.listdir("/proc/self/task"):
            os.sched_setaffinity(int(thread), {min(os.sched_getaffinity(0))})
        alone = seconds(1)
        print(seconds(2) / alone)
    """
    assert float(output_of(code, OMP_WAIT_POLICY="ACTIVE")) < 10
