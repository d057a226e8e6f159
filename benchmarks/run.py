"""Measures each operator beside its peers, and stores the figures in a JSON file.

What the file holds for other machines and other families stays.
"""

import argparse
import dataclasses
import importlib
import json
import pathlib

import torch

import rabbet
from machine import Machine
from report import FAMILIES, RESULTS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only",
        nargs="+",
        choices=FAMILIES,
        default=[family for family in FAMILIES if family != "compiled"],
        help="by default all but compiled, which takes minutes",
    )
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--threads", type=int, default=2, help="on the CPU, for both sides")
    parser.add_argument("--results", type=pathlib.Path, default=RESULTS, help="the JSON file")
    arguments = parser.parse_args()

    if arguments.device == "cpu":
        rabbet.set_num_threads(arguments.threads)
        torch.set_num_threads(arguments.threads)
    machine, file = Machine(arguments.device), arguments.results
    machines = json.loads(file.read_text()) if file.exists() else {}
    stored = machines.setdefault(machine.name, {"families": {}})
    stored.update(device=machine.device, description=machine.describe())
    print(f"{machine.name}. {stored['description']}")
    for family in arguments.only:
        torch.manual_seed(0)
        stored["families"][family] = []
        for result in importlib.import_module(f"bench_{family}").results(machine):
            timings = {"rabbet": result.ours, **result.peers}
            times = "; ".join(f"{name} {each.microseconds:,.1f}" for name, each in timings.items())
            print(f"{result.work}: {times}", flush=True)
            stored["families"][family].append(dataclasses.asdict(result))
        file.write_text(json.dumps(machines, indent=1) + "\n")


if __name__ == "__main__":
    main()
