"""Rewrites the tables and pictures of docs/benchmarks.md from the figures that run.py stored."""

import itertools
import json
import pathlib
import statistics
from collections.abc import Iterator
from typing import Any

from plots import PLOTS, Row, draw

RESULTS = pathlib.Path(__file__).with_name("results.json")
PAGE = RESULTS.parent.parent / "docs" / "benchmarks.md"
MARK = "<!-- `make bench` writes the rest of this page from benchmarks/results.json. -->\n"
FAMILIES = {
    "models": "Whole models",
    "compiled": "Whole models, compiled",
    "mhc": "mHC",
    "quant": "int8 and float8",
    "bits": "1-bit products",
    "portable": "Products on the portable path",
    "search": "Search",
    "sparse": "Sparse",
    "foreach": "Lists and optimizers",
    "cpu_paths": "Instruction sets and threads",
    "host": "Host time of a call",
    "sweep": "The slow calls of the sweep",
}


def number(microseconds: float | None) -> str:
    if microseconds is None:
        return ""
    return f"{microseconds:,.0f}" if microseconds >= 100 else f"{microseconds:.1f}"


def speeds(row: Row) -> dict[str, float]:
    ours = row["ours"]["microseconds"]
    of_medians = {name: peer["microseconds"] / ours for name, peer in row["peers"].items()}
    return of_medians | (row.get("paired_speeds") or {})


def cells(row: Row) -> dict[str, str]:
    ours, peers = row["ours"], row["peers"]
    return {
        "work": row["work"],
        "rabbet": number(ours["microseconds"]),
        "spread": f"{ours['spread']:.0%}",
        "floor": number(row["floor"]),
        "peers": "; ".join(f"{name} {number(peers[name]['microseconds'])}" for name in peers),
        "speed": f"{min(speeds(row).values()):.2f}" if peers else "",
    }


def table(rows: list[Row]) -> str:
    lines = [cells(row) for row in rows]
    columns = [column for column in lines[0] if any(line[column] for line in lines)]
    rules = ["---" if column in ("work", "peers") else "--:" for column in columns]
    body = [[line[column] for column in columns] for line in lines]
    return "\n".join(f"| {' | '.join(line)} |" for line in [columns, rules, *body])


def means(rows: list[Row]) -> str:
    over = {name: [speeds(row)[name] for row in rows] for name in rows[0]["peers"]}
    parts = [
        f"{statistics.geometric_mean(each):.2f} ({min(each):.2f}) over {name}"
        for name, each in over.items()
    ]
    return f"Geometric mean (and least) speed: {'; '.join(parts)}."


def pictures(rows: list[Row]) -> dict[str, list[Row]]:
    drawn: dict[str, list[Row]] = {}
    for row in rows:
        if row["point"]:
            drawn.setdefault(row["point"][0], []).append(row)
    return drawn


def section(rows: list[Row], *, illustrated: bool) -> Iterator[str]:
    listed = (row for row in rows if not row["point"])
    for title, group in itertools.groupby(listed, lambda row: row["table"]):
        members = list(group)
        yield from [f"#### {title}", table(members), means(members)] if title else [table(members)]
    if illustrated:
        yield from (f"![{PLOTS[name].title}]({name}.png)" for name in pictures(rows))


def pictured_machine(machines: dict[str, Any]) -> str | None:
    """There is one set of pictures, of the GPU that the file names last."""
    gpus = [name for name, machine in machines.items() if machine["device"] == "cuda"]
    return gpus[-1] if gpus else None


def render(machines: dict[str, Any]) -> str:
    blocks = []
    for name in sorted(machines, key=lambda name: machines[name]["device"] != "cuda"):
        blocks += [f"## {name}", machines[name]["description"]]
        for family, title in FAMILIES.items():
            if rows := machines[name]["families"].get(family):
                illustrated = name == pictured_machine(machines)
                blocks += [f"### {title}", *section(rows, illustrated=illustrated)]
    return "\n" + "\n\n".join(blocks) + "\n"


def main() -> None:
    machines = json.loads(RESULTS.read_text())
    PAGE.write_text(PAGE.read_text().partition(MARK)[0] + MARK + render(machines))
    if gpu := pictured_machine(machines):
        for rows in machines[gpu]["families"].values():
            for name, points in pictures(rows).items():
                draw(PLOTS[name], points, gpu, PAGE.with_name(f"{name}.png"))
    print(f"Wrote {PAGE}")


if __name__ == "__main__":
    main()
