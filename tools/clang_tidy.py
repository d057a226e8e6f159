"""Runs clang-tidy on all host C++ of a build, once for each file."""

import argparse
import concurrent.futures
import json
import os
import pathlib
import re
import subprocess
import sys
import tempfile

ROOT = pathlib.Path(__file__).resolve().parent.parent
# A build's own list may lack these files. They need no flags but the include paths.
OTHER_FILES = ("examples/cpp/main.cpp", "src/cuda/no_device.cpp")


def commands_by_file(build: pathlib.Path) -> dict[str, dict[str, str]]:
    commands: dict[str, dict[str, str]] = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        file = pathlib.Path(entry["file"])
        ours = any(file.is_relative_to(ROOT / folder) for folder in ("src", "tests"))
        if not ours or "nvcc" in entry["command"]:
            continue
        # clang cannot read the compiler's precompiled headers. Without them, it also notices a
        # missing #include that they would hide.
        entry["command"] = re.sub(r"-include \S*cmake_pch.hxx", "", entry["command"])
        # A kernel file is built for each instruction set; AVX2 has the most code of its own.
        if str(file) not in commands or "RABBET_TARGET=avx2" in entry["command"]:
            commands[str(file)] = entry
    for name in OTHER_FILES:
        command = f"c++ -std=c++20 -Iinclude -Isrc -I{build}/generated -c {name}"
        entry = {"directory": str(ROOT), "file": str(ROOT / name), "command": command}
        commands.setdefault(entry["file"], entry)
    return commands


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=pathlib.Path)
    commands = commands_by_file(parser.parse_args().build)
    # omp.h comes with the compiler that built the library, and not with clang-tidy.
    headers = subprocess.check_output(["c++", "-print-file-name=include"], text=True).strip()
    extras = [f"-idirafter{headers}", "-D__malloc__(...)=__malloc__", "-Wno-everything"]

    with tempfile.TemporaryDirectory() as database:
        pathlib.Path(database, "compile_commands.json").write_text(json.dumps([*commands.values()]))
        tidy = ["clang-tidy", "--quiet", "-p", database, *(f"--extra-arg={x}" for x in extras)]

        def is_clean(file: str) -> bool:
            result = subprocess.run([*tidy, file], capture_output=True, text=True, check=False)
            if result.returncode != 0:
                print(result.stdout or result.stderr, flush=True)
            return result.returncode == 0

        with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
            clean = sum(pool.map(is_clean, commands))
    print(f"clang-tidy: {clean} of {len(commands)} files are clean")
    return int(clean != len(commands))


if __name__ == "__main__":
    sys.exit(main())
