"""Plots search time against the number of queries, from what `run.py --only search` printed."""

import argparse
import pathlib
import re

import matplotlib.pyplot as plt

# The rows of the sweep are those with the float16 peer.
ROW = re.compile(
    r"\| `search`, ([\d,]+) x (.+?) \| ([\d,.]+) \| \d+% \| ([\d,.]+) \| (float16 .*) ([\d,.]+) \|"
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=pathlib.Path, help="the output of run.py on a GPU")
    parser.add_argument("picture", help="the file to write")
    arguments = parser.parse_args()
    report = arguments.report.read_text()
    rows = ROW.findall(report)
    if not rows:
        parser.error(f"{arguments.report} has no rows of search beside the float16 peer")

    def column(index: int) -> list[float]:
        return [float(row[index].replace(",", "")) for row in rows]

    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    axes.plot(column(0), column(5), marker=".", color="C1", label=rows[0][4].replace("`", ""))
    axes.plot(column(0), column(2), marker=".", color="C0", label="rabbet.bits.search")
    axes.plot(
        column(0), column(3), linestyle="--", color="gray", label="memory or tensor-core floor"
    )
    axes.set_xscale("log", base=2)
    axes.set_yscale("log")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:,.0f}")
    axes.set(xlabel="queries", ylabel="microseconds")
    axes.set_title(f"{rows[0][1]}, on an {report.partition(' (')[0]}")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(arguments.picture, dpi=110)


if __name__ == "__main__":
    main()
