"""Timers, and the record that every benchmark reports in."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import torch

Work = Callable[[], object]

L2_BYTES = 50 * 2**20
_SAMPLES = 9


@dataclasses.dataclass(frozen=True)
class Timing:
    microseconds: float
    """The median."""
    spread: float
    """The interquartile range over the median."""

    @staticmethod
    def of(samples: Sequence[float]) -> "Timing":
        low, median, high = statistics.quantiles(samples, n=4)
        return Timing(round(median, 2), round((high - low) / median, 3))


def _graph_timer(work: Work | Sequence[Work], microseconds: float = 2000) -> Callable[[], float]:
    """Captures and warms a graph. The function replays it, and returns the time of one call."""
    works = list(work) if isinstance(work, Sequence) else [work]
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def elapsed(run: Work) -> float:
        # The host takes up to 4 us to submit each kernel of a graph, which is longer than a small
        # one runs. While the GPU spins for these cycles, the host gets ahead.
        torch.cuda._sleep(1_000_000)
        start.record()
        run()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1000

    works[0]()
    # A replay that lasts about `microseconds` hides the cost of starting it.
    rounds = max(1, min(100, round(microseconds / elapsed(works[0]))) // len(works))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for each in works * rounds:
            each()
    for _ in range(3):
        graph.replay()
    return lambda: elapsed(graph.replay) / (rounds * len(works))


def in_graph(work: Work | Sequence[Work], *, microseconds: float = 2000) -> Timing:
    """Times one call inside a replayed CUDA graph. Several works take turns, to keep L2 cold."""
    timer = _graph_timer(work, microseconds)
    return Timing.of([timer() for _ in range(_SAMPLES)])


def wall(work: Work, *, calls: int | None = None, waits: bool = True) -> Timing:
    """Times one call in a Python loop. Without `waits`, only the time to queue its work counts."""

    def synchronize() -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    def loop(count: int) -> float:
        synchronize()
        start = time.perf_counter()
        for _ in range(count):
            work()
        if waits:
            synchronize()
        return (time.perf_counter() - start) * 1e6 / count

    loop(2)
    calls = calls or max(1, min(100, round(30_000 / loop(1))))
    return Timing.of([loop(calls) for _ in range(_SAMPLES)])


@dataclasses.dataclass(frozen=True)
class Result:
    work: str
    ours: Timing
    peers: dict[str, Timing] = dataclasses.field(default_factory=dict)
    floor: float | None = None
    """Microseconds that the hardware needs for the bytes or the operations."""
    table: str = ""
    """If set, the result goes in a separate table of this title, followed by geometric means."""
    point: tuple[str, int] | None = None
    """A picture of plots.py and the place on its x axis, for a result that is drawn instead."""
    paired_speeds: dict[str, float] | None = None
    """From `in_turns`: for each peer, the median of its time over ours in the same turn."""


def in_turns(
    name: str, ours: Sequence[Work], peers: Mapping[str, Sequence[Work]], floor: float | None
) -> Result:
    """Times each as `in_graph` does, but with their replays alternating.

    A large product draws all the power that the card allows, and its clock then drifts by more
    than good kernels differ. In turns they all meet the same clock.
    """
    timers = [_graph_timer(works) for works in [ours, *peers.values()]]
    turns = [[timer() for timer in timers] for _ in range(_SAMPLES)]
    timings = [Timing.of(samples) for samples in zip(*turns, strict=True)]
    speeds = {
        peer: round(statistics.median(turn[i] / turn[0] for turn in turns), 3)
        for i, peer in enumerate(peers, 1)
    }
    peer_timings = dict(zip(peers, timings[1:], strict=True))
    return Result(name, timings[0], peer_timings, floor, paired_speeds=speeds)
