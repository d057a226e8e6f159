"""Plots the time to clip and step the same number of elements, cut into tensors of each size."""

import argparse

import matplotlib.pyplot as plt
import torch

from bench_lists import Model
from machine import Machine

ELEMENTS = 2**25
TENSORS = [2, 8, 32, 128, 512, 2048, 8192]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", help="the file to write")
    picture = parser.parse_args().picture

    machine = Machine("cuda")
    results = [
        Model(machine, [(ELEMENTS // count,)] * count).step("", passes=8, max_grad_norm=1.0)
        for count in TENSORS
    ]
    (peer,) = results[0].peers
    series = {
        peer.replace("`", ""): [result.peers[peer].microseconds for result in results],
        "rabbet": [result.ours.microseconds for result in results],
    }
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    for name, times in series.items():
        axes.plot(TENSORS, times, marker=".", label=name)
    axes.axhline(results[0].floor or 0, color="grey", linestyle=":", label="memory's floor")
    axes.set_xscale("log", base=2)
    axes.set(xlabel="tensors", ylabel="one step, wall us", yscale="log")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.set_title(f"Clipping and AdamW, 2^25 float32 on an {torch.cuda.get_device_name()}")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    main()
