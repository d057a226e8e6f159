"""The device under test, and the limits that floors are worked out from."""

import dataclasses
import functools

import torch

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
        detail = (
            f"A copy moves {self._bytes_per_us / 1e6:.2f} TB/s"
            if self.on_gpu
            else f"{rabbet.info()['threads']} threads on both sides"
        )
        return f"{detail}. PyTorch {torch.__version__}."

    def time(self, work: Work) -> Timing:
        return in_graph(work) if self.on_gpu else wall(work)

    @functools.cached_property
    def _bytes_per_us(self) -> float:
        source, target = (torch.randn(2**28, device=self.device) for _ in range(2))
        return 2 * source.nbytes / wall(lambda: target.copy_(source)).microseconds

    def floor(self, moved_bytes: float, int8_operations: float = 0) -> float | None:
        """The longer of the two times, on a GPU. Operations count only on Hopper."""
        if not self.on_gpu:
            return None
        gpu = torch.cuda.get_device_properties(0)
        rate = _HOPPER_INT8_OPERATIONS * int(gpu.multi_processor_count) / 1e6
        multiplying = int8_operations / rate * (gpu.major == 9)
        return round(max(moved_bytes / self._bytes_per_us, multiplying), 2)
