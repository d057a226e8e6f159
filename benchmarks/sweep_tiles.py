"""Times an 8-bit product with every tile, to fit and to judge the planner's cost model.

Prints a line of JSON for each shape, with microseconds by "warpgroups columns cluster-rows
cluster-columns KiB splits"; "planned" is the cost model's own choice. With --portable it times the
portable path instead, by "tile splits", where a tile is an index into kPortableTiles.
"""

import argparse
import itertools
import json
from collections.abc import Iterator

import torch

from bench_quant import LLAMA_SHAPES, OTHER_SHAPES, cold_copies, random_float8, random_int8
from machine import Machine
from rabbet import _C
from rabbet.quant import scaled_mm
from timing import in_graph

Tiles = tuple[int, int, int, int, int, int]
# The length of kPortableTiles. A product that has no use for a forced tile plans its own.
PORTABLE_TILES = 6


def plausible_tiles(m: int, n: int) -> Iterator[Tiles]:
    clusters = [(1, 1), (2, 1), (1, 2)]
    for groups, columns, (down, across) in itertools.product(
        [1, 2], [16, 32, 48, 64, 96, 128, 192, 256], clusters
    ):
        tiles = -(-m // (64 * groups)) * -(-n // columns)
        wastes_rows = 64 * (groups * down - 1) >= m
        far_too_many = tiles > 4 * 132 and groups * columns < (128 if m <= 64 else 256)
        if tiles >= 32 and not wastes_rows and not far_too_many:
            yield (groups, columns, down, across, 227, 1)
            if groups == 1 and m <= 64:
                yield (groups, columns, down, across, 112, 1)
        for splits in (2, 4):
            if down == across == 1 and columns <= 128 and 32 <= tiles * splits <= 132:
                yield (groups, columns, 1, 1, 112 if m <= 64 else 227, splits)


def sweep(kind: str, m: int, n: int, k: int, *, portable: bool) -> dict[str, float]:
    machine = Machine("cuda")
    make = random_int8 if kind == "int8" else random_float8
    a, weights = make(machine, m, k), cold_copies(m, make(machine, n, k))
    k_blocks = -(-k // 128)
    shapes = [(m, k_blocks), (k_blocks, -(-n // 128))] if kind == "block" else [(m,), (n,)]
    scale_a, scale_b = (torch.rand(shape, device="cuda") for shape in shapes)
    works = [lambda w=w: scaled_mm(a, w.T, scale_a, scale_b, torch.bfloat16) for w in weights]
    times = {"planned": in_graph(works).microseconds}
    if portable:
        for choice in itertools.product(range(PORTABLE_TILES), [1, 2, 4] if m <= 512 else [1]):
            _C.force_portable_tile(*choice)
            times[" ".join(map(str, choice))] = in_graph(works).microseconds
        _C.force_portable_tile(-1, 1)
    for tiles in () if portable else plausible_tiles(m, n):
        _C.force_hopper_tiles((*tiles[:4], 1024 * tiles[4], tiles[5]))
        times[" ".join(map(str, tiles))] = in_graph(works).microseconds
    _C.force_hopper_tiles(None)
    return {name: round(time, 2) for name, time in sorted(times.items(), key=lambda item: item[1])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", help="as MxNxK (default: the benchmark's)")
    parser.add_argument("--kind", choices=["int8", "float8", "block"], default="int8")
    parser.add_argument("--portable", action="store_true")
    arguments = parser.parse_args()
    if arguments.portable:
        _C.limit_paths("", "portable")
    given = [tuple(map(int, shape.split("x"))) for shape in arguments.shapes]
    for shape in given or LLAMA_SHAPES + OTHER_SHAPES:
        times = sweep(arguments.kind, *shape, portable=arguments.portable)
        print(json.dumps({"shape": shape, "times": times}), flush=True)


if __name__ == "__main__":
    main()
