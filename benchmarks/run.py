"""Measures each operator beside its peers, and prints a Markdown table for each family."""

import argparse
import importlib

import torch

import rabbet
from machine import Machine
from timing import Result

FAMILIES = ("mhc", "quant", "bits", "search", "sparse", "lists", "host")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=FAMILIES, default=FAMILIES)
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--threads", type=int, default=2, help="on the CPU, for both sides")
    arguments = parser.parse_args()

    rabbet.set_num_threads(arguments.threads)
    torch.set_num_threads(arguments.threads)
    machine = Machine(arguments.device)
    print(machine.describe())
    for family in arguments.only:
        torch.manual_seed(0)
        print(f"\n### {family}\n\n{Result.HEADER}")
        for result in importlib.import_module(f"bench_{family}").results(machine):
            print(result.row(), flush=True)


if __name__ == "__main__":
    main()
