"""Index a text file's lines by meaning at one bit an element, and compare with float search.

    python examples/binary_search.py [FILE] [--query TEXT] [--index FILE] [--plot FILE.png]

Runs on the GPU if there is one. Without a file, the text is Python's own language reference. Some
lines are held out as queries, to measure how many of float search's ten best each method finds.
faiss is measured too, on the CPU, if it is installed.
"""

import argparse
import functools
import importlib
import importlib.util
import pathlib
import time
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from matplotlib.figure import Figure
from torch import Tensor
from tqdm import tqdm

from rabbet import bits

K = 10
MOST_QUERIES = 200
BATCH = 64
ADDED_AT_ONCE = 1024

Method = Callable[[Tensor, int], Tensor]
"""From queries and a number of candidates to the ids of each query's best."""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("file", nargs="?", type=pathlib.Path, help="one passage a line")
    parser.add_argument("--encoding", default="utf-8-sig", help="the file's (default: UTF-8)")
    parser.add_argument("--query", default="How do I catch an error?", help="its best are shown")
    parser.add_argument("--candidates", type=int, default=100, help="rescored for each query")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--index", type=pathlib.Path, default="binary_search.index", help="written")
    parser.add_argument("--plot", type=pathlib.Path, default="binary_search.png")
    arguments = parser.parse_args()
    for path in (arguments.index, arguments.plot):
        if not path.parent.is_dir() or path.is_dir():
            parser.error(f"cannot write {path}; expected a file in a folder that exists")
        if arguments.file and path.resolve() == arguments.file.resolve():
            parser.error(f"{path} would overwrite the text; choose another --index or --plot")
    if arguments.plot.suffix[1:].lower() not in Figure().canvas.get_supported_filetypes():
        parser.error(f"--plot is {arguments.plot}; expected a suffix such as .png or .pdf")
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


def build(vectors: Tensor, ids: Tensor, path: pathlib.Path) -> bits.Index:
    """Saves an index of the vectors, and opens it again as a server would."""
    index = bits.Index(vectors, keep="float16")
    for rows in tqdm(torch.arange(len(ids)).split(ADDED_AT_ONCE), desc="indexing", unit="batch"):
        index.add(vectors[rows], ids[rows])
    index.save(path)
    return bits.Index.load(path, mmap=True).to(vectors.device)


def methods(index: bits.Index, vectors: Tensor, ids: Tensor) -> Iterator[tuple[str, Method]]:
    """Each finds candidates from one bit an element, and ranks them by their floats."""
    yield "Index", lambda queries, count: index.search(queries, K, candidates=count)[1]

    codes = bits.pack(vectors)

    def with_signs(queries: Tensor, count: int) -> Tensor:
        candidates = bits.search(bits.pack(queries), codes, count)[1]
        return ids[bits.rescore(queries, vectors, candidates, K)[1]]

    yield "plain signs", with_signs

    if importlib.util.find_spec("faiss") is None:
        return
    faiss = importlib.import_module("faiss")
    peer = faiss.index_factory(vectors.shape[1], "RaBitQfs,RFlat", faiss.METRIC_INNER_PRODUCT)
    peer.train(vectors.cpu().numpy())
    peer.add(vectors.cpu().numpy())

    def with_faiss(queries: Tensor, count: int) -> Tensor:
        peer.k_factor = count / K
        return ids[peer.search(queries.cpu().numpy(), K)[1]]

    yield "faiss RaBitQ", with_faiss


def measure(search: Callable[[], Tensor], truth: Tensor) -> tuple[float, float]:
    """A search's recall, and its queries a second."""
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        # Reading the ids back waits for the GPU.
        found = search().cpu()
        seconds.append(time.perf_counter() - start)
    recall = (found[:, :, None] == truth[:, None]).any(1).float().mean().item()
    return recall, len(truth) / sorted(seconds)[2]


def draw(curves: dict[str, dict[int, tuple[float, float]]], path: pathlib.Path) -> None:
    figure = Figure(layout="constrained")
    axes = figure.add_subplot(xlabel=f"recall@{K}", ylabel="queries a second", yscale="log")
    for name, points in curves.items():
        axes.plot(*zip(*points.values(), strict=True), marker="o", label=name)
        for count, point in points.items():
            axes.annotate(str(count), point, (4, 4), textcoords="offset points")
    axes.legend()
    axes.set_title("Beside each point: the candidates that are ranked by their floats")
    figure.savefig(path)


@torch.no_grad()
def main() -> None:
    arguments = parse_arguments()
    lines = read_lines(arguments.file, arguments.encoding)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    embedded = embed(arguments.model, [*lines, arguments.query], device)

    # A row's id is its place in `lines`.
    order = torch.randperm(len(lines), generator=torch.Generator().manual_seed(0)).to(device)
    held_out = min(MOST_QUERIES, len(lines) // (K + 1))
    query_ids, ids = order[:held_out], order[held_out:]
    queries, vectors = embedded[query_ids], embedded[ids]
    index = build(vectors, ids, arguments.index)

    def exactly() -> Tensor:
        return ids[(queries @ vectors.T).topk(K).indices]

    truth = exactly().cpu()
    curves = {"float32": {len(ids): measure(exactly, truth)}}
    for name, method in methods(index, vectors, ids):
        curves[name] = {
            count: measure(functools.partial(method, queries, count), truth)
            for count in sorted({K, 2 * K, 4 * K, arguments.candidates})
        }
    print(f"{len(ids):,} lines and {held_out} queries, on {device}")
    print(f"{'':12} {'candidates':>10} {f'recall@{K}':>10} {'queries/s':>11}")
    for name, points in curves.items():
        for count, (recall, rate) in points.items():
            print(f"{name:12} {count:10} {recall:10.3f} {rate:11,.0f}")
    draw(curves, arguments.plot)

    index.add(queries, query_ids)
    index.save(arguments.index)
    print(f"Wrote {arguments.plot}, and all {len(index):,} lines to {arguments.index}.")
    print(f"\n{arguments.query}")
    for row in index.search(embedded[-1], 3, candidates=arguments.candidates)[1]:
        print(f"  {lines[row]}")


if __name__ == "__main__":
    main()
