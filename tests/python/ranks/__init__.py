"""Checks that every rank of a process group runs. test_distributed.py starts them."""

import dataclasses
import functools
import pathlib

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, distribute_tensor


@dataclasses.dataclass
class World:
    rank: int
    size: int
    device: str
    folder: pathlib.Path
    """Shared by the ranks, and by the worlds that follow."""
    earlier_size: int | None

    @functools.cached_property
    def line(self):
        return init_device_mesh(self.device, (self.size,))

    @functools.cached_property
    def other_line(self):
        """The same ranks, in a process group of their own."""
        group = torch.distributed.new_group()
        return torch.distributed.DeviceMesh.from_group(group, self.device)

    @functools.cached_property
    def grid(self):
        columns = min(self.size, 2)
        shape = (self.size // columns, columns)
        return init_device_mesh(self.device, shape, mesh_dim_names=("data", "tensor"))


def spread(values, mesh, *placements):
    """Every rank has `values`, and keeps its share."""
    values = torch.as_tensor(values, device=mesh.device_type).clone()
    return distribute_tensor(values, mesh, placements, src_data_rank=None)


def whole(tensor):
    tensor = tensor.detach()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_same_on_every_rank(tensor):
    assert type(tensor) is torch.Tensor
    gathered = [torch.empty_like(tensor) for _ in range(torch.distributed.get_world_size())]
    torch.distributed.all_gather(gathered, tensor)
    torch.testing.assert_close(gathered, [tensor] * len(gathered), rtol=0, atol=0, equal_nan=True)
