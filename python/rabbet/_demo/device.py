"""Where the demo runs, and the framework that holds its arrays and runs its baselines."""

import dataclasses
import importlib
import importlib.util
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import rabbet
from rabbet._core.arrays import Array
from rabbet._demo.errors import DemoError

_TIME_BUDGET_SECONDS = 0.4


@dataclasses.dataclass(frozen=True)
class Device:
    description: str
    path: str
    framework: str
    xp: Any
    """The module numpy, cupy or torch. The baselines use only what the three have in common."""
    put: Callable[[Array], Array]
    """Copies a NumPy array to the device."""
    wait: Callable[[], None]
    """Returns once the device has done all the work that it was given."""

    def time(self, work: Callable[[], object]) -> float:
        """The median seconds of a call in a loop, after a call to warm up."""

        def loop(calls: int) -> float:
            self.wait()
            start = time.perf_counter()
            for _ in range(calls):
                work()
            self.wait()
            return (time.perf_counter() - start) / calls

        work()
        first = loop(1)
        calls = max(1, min(100, int(_TIME_BUDGET_SECONDS / 5 / first)))
        return statistics.median([first, *(loop(calls) for _ in range(4))])


def _gpu_device(index: int, found: dict[str, str]) -> Device | None:
    """The GPU as CuPy or else PyTorch drives it, or None if neither can."""
    described = (f"{found['name']} ({found['device']})", found["path"])
    if importlib.util.find_spec("cupy"):
        cupy = importlib.import_module("cupy")
        if cupy.is_available():
            gpu = cupy.cuda.Device(index)
            gpu.use()
            return Device(*described, "CuPy", cupy, cupy.array, gpu.synchronize)
    if importlib.util.find_spec("torch"):
        torch = importlib.import_module("torch")
        if torch.cuda.is_available():
            torch.cuda.set_device(index)
            return Device(
                *described,
                "PyTorch",
                torch,
                lambda array: torch.tensor(array, device="cuda"),
                torch.cuda.synchronize,
            )
    return None


def choose_device(name: str) -> Device:
    info = rabbet.info()
    cpu, *gpus = info["devices"]
    usable = {gpu["device"]: gpu for gpu in gpus if gpu["path"] != "unsupported"}
    wanted = next(iter(usable), name) if name in ("auto", "cuda") else name
    if wanted in usable:
        device = _gpu_device(int(wanted.removeprefix("cuda:")), usable[wanted])
        if device is not None:
            return device
        if name != "auto":
            raise DemoError(f"--device {name} needs CuPy, or a PyTorch built for CUDA.")
    elif wanted not in ("auto", "cpu"):
        why = f" ({info['gpu_problem']})" if info["gpu_problem"] else ""
        raise DemoError(f"--device is {name}; this machine has {', '.join(['cpu', *usable])}{why}.")
    description = f"{cpu['name']} ({info['threads']} threads)"
    return Device(description, cpu["path"], "NumPy", np, np.array, lambda: None)
