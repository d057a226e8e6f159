from collections.abc import Iterator
from functools import partial

import torch

from machine import Machine
from rabbet import bits
from timing import Result


def results(machine: Machine) -> Iterator[Result]:
    size = 8192 if machine.on_gpu else 2048
    a, b = torch.randn(2, size, size, device=machine.device)
    a_codes, b_codes = bits.pack(a), bits.pack(b.T)
    expected = torch.where(a[:256] > 0, 1.0, -1.0) @ torch.where(b > 0, 1.0, -1.0)
    assert torch.equal(bits.matmul_packed(a_codes, b_codes, size)[:256].float(), expected)
    assert torch.equal(bits.matmul(a, b)[:256], expected)

    dtype = torch.bfloat16 if machine.on_gpu else torch.float32
    a_float, b_float = a.to(dtype), b.to(dtype)
    peers = {str(dtype).removeprefix("torch."): machine.time(lambda: a_float @ b_float)}
    # The 1-bit instruction does eight times the work of the int8 one.
    operations = 2 * size**3 / 8
    yield Result(
        f"`matmul_packed`, {size}^3, int32 out",
        machine.time(lambda: bits.matmul_packed(a_codes, b_codes, size)),
        peers,
        machine.floor(a.nbytes + 2 * a_codes.nbytes, operations),
    )
    threshold = torch.randint(-9, 9, (size,), dtype=torch.int32, device=machine.device)
    next_codes = bits.matmul_packed(a_codes, b_codes, size, threshold=threshold)
    assert torch.equal(next_codes[:256], bits.pack(expected >= threshold))
    yield Result(
        f"`matmul_packed`, {size}^3, bits out",
        machine.time(lambda: bits.matmul_packed(a_codes, b_codes, size, threshold=threshold)),
        peers,
        machine.floor(3 * a_codes.nbytes, operations),
    )
    yield Result(
        f"`matmul`, {size}^3, float32 in and out",
        machine.time(lambda: bits.matmul(a, b)),
        peers,
        machine.floor(3 * a.nbytes, operations),
    )
    for name, x in {"rows": a, "columns": a.T}.items():
        yield Result(
            f"`pack`, the {name} of {size} x {size} float32",
            machine.time(partial(bits.pack, x)),
            {"`x > 0` alone": machine.time(partial(torch.gt, x, 0))},
            machine.floor(a.nbytes + a_codes.nbytes),
        )
