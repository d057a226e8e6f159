"""Search a text file's lines by meaning with 1-bit embeddings, and compare with float search.

    python examples/binary_search.py [FILE] [--query TEXT]

Runs on the GPU if there is one. Without a file, the text is Python's own language reference. Some
lines are held out as queries, to measure how many of float search's ten best each method finds.
"""

import argparse
import pathlib
import time
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor
from tqdm import tqdm

from rabbet import bits

K = 10
MOST_QUERIES = 200
BATCH = 64


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("file", nargs="?", type=pathlib.Path, help="one passage a line")
    parser.add_argument("--encoding", default="utf-8-sig", help="the file's (default: UTF-8)")
    parser.add_argument("--query", default="How do I catch an error?", help="its best are shown")
    parser.add_argument("--candidates", type=int, default=100, help="rescored for each query")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    arguments = parser.parse_args()
    if not K <= arguments.candidates <= 2048:
        parser.error(f"--candidates is {arguments.candidates}; expected {K} to 2048")
    return arguments


def read_lines(file: pathlib.Path | None, encoding: str) -> list[str]:
    """Those that are not blank, each once."""
    try:
        text = "\n".join(topics.values()) if file is None else file.read_text(encoding)
    except UnicodeError as error:
        raise SystemExit(f"Cannot read {file}: {error}. Name its --encoding.") from error
    except (OSError, LookupError) as error:
        raise SystemExit(f"Cannot read {file}: {error}") from error
    lines = list(dict.fromkeys(line.strip() for line in text.split("\n") if line.strip()))
    if len(lines) <= K:
        raise SystemExit(f"{file} has {len(lines)} different lines; expected more than {K}.")
    return lines


def embed(name: str, lines: list[str], device: str) -> Tensor:
    """The mean over each line's tokens, at unit length."""
    try:
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
        model: Any = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).to(device)
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot load {name}: {error}") from error
    vectors = torch.empty(len(lines), model.config.hidden_size, device=device)
    # Lines of like length waste the least on padding.
    by_length = torch.tensor([len(line) for line in lines]).argsort()
    for rows in tqdm(by_length.split(BATCH), desc="embedding", unit="batch"):
        batch = [lines[row] for row in rows]
        tokens = tokenizer(batch, padding=True, truncation=True, return_tensors="pt").to(device)
        states = model(**tokens).last_hidden_state * tokens.attention_mask[..., None]
        vectors[rows] = torch.nn.functional.normalize(states.sum(1))
    return vectors


def run(method: Callable[[Tensor], Tensor], queries: Tensor) -> tuple[Tensor, float]:
    """The ids that a method finds, and its queries a second."""
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        # Reading the ids back waits for the GPU.
        ids = method(queries).cpu()
        seconds.append(time.perf_counter() - start)
    return ids, len(queries) / sorted(seconds)[2]


@torch.no_grad()
def main() -> None:
    arguments = parse_arguments()
    lines = read_lines(arguments.file, arguments.encoding)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    embedded = embed(arguments.model, [*lines, arguments.query], device)

    order = torch.randperm(len(lines), generator=torch.Generator().manual_seed(0))
    held_out = min(MOST_QUERIES, len(lines) // (K + 1))
    queries, vectors = embedded[order[:held_out]], embedded[order[held_out:]]
    codes = bits.pack(vectors)
    # One scale for all rows keeps the order of their dot products.
    int8_vectors = (vectors * (127 / vectors.abs().max())).round().to(torch.int8)

    def nearest(batch: Tensor, among: Tensor, k: int) -> Tensor:
        ids: Tensor = bits.search(bits.pack(batch), among, k)[1]
        return ids

    def rescored(batch: Tensor, among: Tensor, by: Tensor) -> Tensor:
        ids: Tensor = bits.rescore(batch, by, nearest(batch, among, arguments.candidates), K)[1]
        return ids

    methods: list[tuple[str, int, Callable[[Tensor], Tensor]]] = [
        ("float32", vectors.nbytes, lambda batch: (batch @ vectors.T).topk(K).indices),
        ("bits", codes.nbytes, lambda batch: nearest(batch, codes, K)),
        ("bits, then int8", codes.nbytes, lambda batch: rescored(batch, codes, int8_vectors)),
        ("bits, then float32", codes.nbytes, lambda batch: rescored(batch, codes, vectors)),
    ]
    print(f"{len(vectors):,} lines and {held_out} queries, on {device}")
    print(f"{'':18} {f'recall@{K}':>10} {'kB scanned':>11} {'queries/s':>11}")
    truth = methods[0][2](queries).cpu()
    for name, memory, method in methods:
        ids, rate = run(method, queries)
        recall = (ids[:, :, None] == truth[:, None]).any(1).float().mean()
        print(f"{name:18} {recall:10.3f} {memory / 1000:11,.1f} {rate:11,.0f}")
    print(f"Rescoring reads {arguments.candidates} more rows a query, which can stay on disk.")

    print(f"\n{arguments.query}")
    for row in rescored(embedded[-1], bits.pack(embedded[:-1]), embedded[:-1])[:3]:
        print(f"  {lines[row]}")


if __name__ == "__main__":
    main()
