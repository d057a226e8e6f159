"""The pictures of docs/: one quantity swept, with a line for rabbet, each peer and the floor."""

import dataclasses
import pathlib
from typing import Any

Row = dict[str, Any]
"""A timing.Result as JSON holds it."""


@dataclasses.dataclass(frozen=True)
class Plot:
    title: str
    x_label: str
    baseline: str | None = None
    """The name of a peer. If given, the lines show speeds relative to that peer, and not times."""


PLOTS = {
    "int8_rows": Plot("int8 product of M x 6144 x 4096", "rows, M", baseline="bfloat16"),
    "search_queries": Plot("Search in 10M codes of 1,024 bits, k = 10", "queries"),
    "optim_sizes": Plot("Clipping and AdamW on 2^25 float32", "tensors"),
}


def draw(plot: Plot, rows: list[Row], machine: str, file: pathlib.Path) -> None:
    # matplotlib is imported only here, so that a machine without it can still measure.
    import matplotlib.pyplot as plt

    lines = {"rabbet": [row["ours"]["microseconds"] for row in rows]}
    for peer in rows[0]["peers"]:
        lines[peer.replace("`", "")] = [row["peers"][peer]["microseconds"] for row in rows]
    lines["floor"] = [row["floor"] for row in rows]

    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    for name, values in lines.items():
        if plot.baseline:
            values = [base / each for base, each in zip(lines[plot.baseline], values, strict=True)]
        style: Row = {"color": "grey", "linestyle": ":"} if name == "floor" else {"marker": "."}
        axes.plot([row["point"][1] for row in rows], values, label=name, **style)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    if plot.baseline:
        axes.set(ylabel=f"speed over {plot.baseline}", ylim=(0, None))
    else:
        axes.set(ylabel="microseconds", yscale="log")
        axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.set(xlabel=plot.x_label, title=f"{plot.title}\n{machine}")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(file, dpi=110)
    plt.close(figure)
