"""The device under test, and the limits that floors are worked out from."""

import dataclasses
import functools
from collections.abc import Callable

import torch
from torch import Tensor

import rabbet
from timing import Timing, Work, in_graph, wall

# Hopper's dense int8 rate for each SM at its highest clock: 4096 multiply-adds a cycle, 1.98 GHz.
_HOPPER_INT8_OPERATIONS = 2 * 4096 * 1.98e9


@dataclasses.dataclass(frozen=True)
class Machine:
    device: str

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"

    @property
    def name(self) -> str:
        found = rabbet.info()["devices"][self.on_gpu]
        return f"{found['name']}, {found['path']} path"

    def describe(self) -> str:
        if self.on_gpu:
            detail = f"A copy moves {self._bytes_per_us / 1e6:.2f} TB/s"
        else:
            threads = rabbet.info()["threads"]
            detail = f"{threads} threads on both sides, but SciPy's sparse kernels use one"
        return f"{detail}. PyTorch {torch.__version__}."

    def time(self, work: Work) -> Timing:
        return in_graph(work) if self.on_gpu else wall(work)

    def time_pytorch(self, function: Callable[[Tensor], object], x: Tensor) -> dict[str, Timing]:
        """The peers that plain PyTorch code gives: as it is, and on a GPU also compiled."""
        forms = {"eager": function}
        if self.on_gpu:
            forms["`torch.compile`"] = torch.compile(function, dynamic=False)
        return {name: self.time(functools.partial(form, x)) for name, form in forms.items()}

    @functools.cached_property
    def _bytes_per_us(self) -> float:
        source, target = (torch.randn(2**28, device=self.device) for _ in range(2))
        return 2 * source.nbytes / wall(lambda: target.copy_(source)).microseconds

    def floor(self, moved_bytes: float, int8_operations: float = 0) -> float | None:
        """The microseconds that a GPU needs for the bytes or, on Hopper, for the operations."""
        if not self.on_gpu:
            return None
        gpu = torch.cuda.get_device_properties(0)
        rate = _HOPPER_INT8_OPERATIONS * int(gpu.multi_processor_count) / 1e6
        multiplying = int8_operations / rate * (gpu.major == 9)
        return round(max(moved_bytes / self._bytes_per_us, multiplying), 2)
