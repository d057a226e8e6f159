"""Times every operator over sizes, dtypes and layouts, and lists the calls that are slow.

A call is slow if it takes over 20 us, and either plain PyTorch is faster or it takes over five
times its floor. There are no rows for a CPU. Results are not checked here: the tests do that.
"""

from collections.abc import Iterator

import torch

from machine import Machine
from sweep_cases import CASES, Case
from timing import Result, Timing, Work, in_graph, wall

LEAST_MICROSECONDS = 20
MOST_FLOORS = 5


def measure(machine: Machine, case: Case) -> Result:
    def timing(work: Work) -> Timing:
        return in_graph(work, microseconds=200) if case.in_graph else wall(work, calls=1)

    ours = timing(case.ours)
    peers = (
        {"PyTorch": timing(case.plain)}
        if case.plain and ours.microseconds > LEAST_MICROSECONDS
        else {}
    )
    return Result(case.work, ours, peers, machine.floor(case.moved_bytes, case.int8_operations))


def is_slow(result: Result) -> bool:
    assert result.floor is not None
    bars = [MOST_FLOORS * result.floor, *(peer.microseconds for peer in result.peers.values())]
    return result.ours.microseconds > max(LEAST_MICROSECONDS, min(bars))


def cases(device: str) -> Iterator[Case]:
    """The default device holds only while a case is made: it would slow the calls being timed."""
    for generate in CASES:
        remaining = generate()
        while True:
            with torch.device(device):
                case = next(remaining, None)
            if case is None:
                break
            yield case


def results(machine: Machine) -> Iterator[Result]:
    if machine.on_gpu:
        measured = [measure(machine, case) for case in cases(machine.device)]
        slow = [result for result in measured if is_slow(result)]
        print(f"{len(slow)} of {len(measured)} calls are slow.")
        yield from slow
