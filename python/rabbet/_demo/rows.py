"""The five pieces of work. Each runs rabbet, checks it against NumPy, and times a baseline."""

import dataclasses
from typing import Any

import numpy as np

from rabbet import bits, foreach, mhc, quant, sparse
from rabbet._core.arrays import Array, to_numpy
from rabbet._demo.device import Device
from rabbet._demo.model import EMBEDDINGS, MLP, Model


@dataclasses.dataclass(frozen=True)
class Row:
    family: str
    work: str
    error: float
    """The largest difference from the reference, over the reference's largest value."""
    tolerance: float
    seconds: float
    baseline_seconds: float
    note: str
    """What the baseline is, and anything else that is printed below the table."""

    @property
    def correct(self) -> bool:
        return self.error <= self.tolerance


def _error(actual: Array, expected: Array) -> float:
    if tuple(actual.shape) != np.shape(expected):
        return np.inf
    difference = np.abs(to_numpy(actual) - expected).max()
    return float(difference / (np.abs(expected).max() or 1))


def int8_layer(model: Model, device: Device) -> Row:
    tokens = model.tensors[EMBEDDINGS][:1024]
    weight, bias = (model.tensors[name] for name in MLP)
    x, weight_there, bias_there = map(device.put, (tokens, weight, bias))
    weight_q, weight_scale, _ = quant.quantize(weight_there.T)

    def layer() -> Array:
        q, scale, _ = quant.quantize(x)
        return quant.scaled_mm(q, weight_q.T, scale, weight_scale, "float32", bias_there)

    def dequantized(rows: Array) -> Array:
        scale = np.maximum(np.abs(rows).max(1, keepdims=True) / np.float32(127), 2.0**-126)
        return np.rint(rows / scale) * scale.astype(np.float64)

    from_float = _error(layer(), tokens.astype(np.float64) @ weight + bias)
    return Row(
        "quant",
        f"int8 MLP layer, {len(tokens):,} tokens, {weight.shape[0]} -> {weight.shape[1]}",
        _error(layer(), dequantized(tokens) @ dequantized(weight.T).T + bias),
        1e-6,
        device.time(layer),
        device.time(lambda: x @ weight_there + bias_there),
        f"the float32 layer, which the int8 one is within {from_float:.1%} of",
    )


def neighbours(model: Model, device: Device) -> Row:
    embeddings = model.tensors[EMBEDDINGS]
    count, width = embeddings.shape
    centred = embeddings - embeddings.mean(0)
    first = next((i for i, word in model.words.items() if word == " king" and i < count), 0)
    picked = (first + np.arange(64)) % count
    table, queries = device.put(centred), device.put(centred[picked])
    codes = bits.pack(table)

    def search() -> Array:
        return bits.matmul_packed(bits.pack(queries), codes, width)

    signs = np.where(centred > 0, 1.0, -1.0)
    nearest = np.argsort(-to_numpy(search())[0], kind="stable")[:6].tolist()
    query, *others = (ascii(model.words.get(token, token)) for token in nearest)
    return Row(
        "bits",
        f"1-bit neighbours of {len(picked)} among {count:,} tokens",
        _error(search(), signs[picked] @ signs.T),
        0,
        device.time(search),
        device.time(lambda: queries @ table.T),
        f"the float32 product; by bits, {query} is nearest to {', '.join(others)}",
    )


def norm_and_update(model: Model, device: Device) -> Row:
    originals = list(model.tensors.values())
    tensors = [device.put(array) for array in originals]
    decay = 0.999

    def step() -> Array:
        norm = foreach.total_norm(tensors)
        foreach.mul_(tensors, decay)
        return norm

    def loop() -> Array:
        norm = sum(device.xp.linalg.norm(tensor.reshape(-1)) ** 2 for tensor in tensors) ** 0.5
        for tensor in tensors:
            tensor *= decay
        return norm

    exact_norm = np.sqrt(sum(np.square(array, dtype=np.float64).sum() for array in originals))
    errors = [_error(step(), exact_norm)]
    errors += [_error(t, a * np.float64(decay)) for t, a in zip(tensors, originals, strict=True)]
    values = sum(array.size for array in originals)
    return Row(
        "foreach",
        f"norm and decay of {len(tensors)} tensors, {values / 1e6:.0f}M values",
        float(np.max(errors)),
        1e-6,
        device.time(step),
        device.time(loop),
        f"a loop over the tensors; their norm is {exact_norm:.2f}",
    )


def _eager_sinkhorn(xp: Any, logits: Array, eps: float = 1e-6) -> Array:
    p = xp.exp(logits - xp.amax(logits, axis=-1, keepdims=True))
    p = p / p.sum(axis=-1, keepdims=True) + eps
    p = p / (p.sum(axis=-2, keepdims=True) + eps)
    for _ in range(19):
        p = p / (p.sum(axis=-1, keepdims=True) + eps)
        p = p / (p.sum(axis=-2, keepdims=True) + eps)
    return p


def sinkhorn(model: Model, device: Device) -> Row:
    logits = 10 * np.resize(model.tensors[MLP[0]], (12_800, 4, 4))
    there = device.put(logits)
    return Row(
        "mhc",
        "Sinkhorn of 12,800 matrices, 4 x 4",
        _error(mhc.sinkhorn(there), _eager_sinkhorn(np, logits.astype(np.float64))),
        2e-5,
        device.time(lambda: mhc.sinkhorn(there)),
        device.time(lambda: _eager_sinkhorn(device.xp, there)),
        "the same 20 rounds as array operations",
    )


def _sorted_assembly(xp: Any, rows: Array, cols: Array, values: Array, nodes: int) -> Array:
    places, block_of = xp.unique(rows * nodes + cols, return_inverse=True)
    sums = [xp.bincount(block_of, weights=entry) for entry in values.reshape(len(values), -1).T]
    return places, xp.stack(sums, 1).reshape(-1, *values.shape[1:])


def assembly(_model: Model, device: Device) -> Row:
    side = 24
    node = np.arange((side + 1) ** 3).reshape((side + 1,) * 3)
    corners = [node[i : side + i, j : side + j, k : side + k] for i, j, k in np.ndindex(2, 2, 2)]
    cells = np.stack(corners, -1).reshape(-1, 8)
    rows, cols = np.repeat(cells, 8, 1).ravel(), np.tile(cells, 8).ravel()
    values = np.random.default_rng(0).standard_normal((len(rows), 3, 3), np.float32)
    rows_there, cols_there, values_there = map(device.put, (rows, cols, values))

    def assemble() -> sparse.BsrMatrix:
        return sparse.from_triplets(rows_there, cols_there, values_there, (node.size, node.size))

    matrix = assemble()
    places, sums = _sorted_assembly(np, rows, cols, values.astype(np.float64), node.size)
    errors = [
        _error(matrix.offsets, np.searchsorted(places // node.size, np.arange(node.size + 1))),
        _error(matrix.columns, places % node.size),
        _error(matrix.values, sums),
    ]
    return Row(
        "sparse",
        f"assembly of a {side}^3 mesh, {len(rows):,} triplets",
        float(np.max(errors)),
        1e-6,
        device.time(assemble),
        device.time(
            lambda: _sorted_assembly(device.xp, rows_there, cols_there, values_there, node.size)
        ),
        f"one global sort, then sums; the matrix has {matrix.nnzb:,} blocks of 3 x 3",
    )


ALL = (int8_layer, neighbours, norm_and_update, sinkhorn, assembly)
