"""What an index learns from its sample: a mean, and a rotation under which signs lose little."""

import numpy as np

from rabbet._core import arrays
from rabbet._core.arrays import Array

MOST_ELEMENTS = 16384

_OP = "rabbet.bits.Index"
_MOST_ROWS = 2**14
_MOST_SAMPLED_ELEMENTS = 2**24
_MOST_WIDTH = 512
_ROUNDS = 12
_MOST_BLOCK_ROUNDS = 36  # Each is a singular value decomposition.
_MOST_LENGTH = 2.0**56  # As the operator that codes the vectors has it.


def code_bits(size: int) -> int:
    return -(-size // 128) * 128


def widths(size: int) -> list[int]:
    """Those that the rotation's blocks can have."""
    return [width for width in range(32, _MOST_WIDTH + 1, 32) if code_bits(size) % width == 0]


def fit(sample: Array, metric: str, seed: int) -> tuple[Array, Array]:
    """The mean, float32 [D], and the rotation's blocks, float32 [blocks, W, W], in NumPy."""
    rng = np.random.default_rng(seed)
    rows = _rows_of(sample, rng)
    with np.errstate(over="ignore"):
        lengths = np.linalg.norm(rows, axis=1)
    if not (lengths < (np.inf if metric == "cosine" else _MOST_LENGTH)).all():
        raise ValueError(
            f"{_OP}: sample has a NaN, an infinity or a vector longer than 2^56; "
            "expected finite vectors."
        )
    if metric == "cosine":
        rows = _directions(rows)
    mean = rows.mean(0)

    # The blocks are filled as the operator fills them: padded with zeros, and dealt out in turn.
    bits = code_bits(len(mean))
    width = max(widths(len(mean)))
    blocks = bits // width
    residuals = np.pad(_directions(rows - mean).astype(np.float32), ((0, 0), (0, bits - len(mean))))
    # Too few rows would teach the rotation nothing about other rows.
    rounds = min(_ROUNDS, _MOST_BLOCK_ROUNDS // blocks) if len(rows) >= 2 * width else 0
    rotation = [_rotation(residuals[:, i::blocks].copy(), rounds, rng) for i in range(blocks)]
    return mean.astype(np.float32), np.stack(rotation)


def _rows_of(sample: Array, rng: np.random.Generator) -> Array:
    """As many rows as are worth fitting, in float64 on the host."""
    shape = tuple(sample.shape)
    if len(shape) != 2 or shape[0] == 0 or not 1 <= shape[1] <= MOST_ELEMENTS:
        raise ValueError(
            f"{_OP}: sample has shape {shape}; expected (S, D), with at least one row "
            f"and D from 1 to {MOST_ELEMENTS}."
        )
    most = min(_MOST_ROWS, _MOST_SAMPLED_ELEMENTS // shape[1])
    if shape[0] > most:
        sample = sample[np.sort(rng.choice(shape[0], most, replace=False)).tolist()]
    return np.array(arrays.to_numpy(sample), np.float64, order="C")


def _directions(rows: Array) -> Array:
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    return rows / np.where(lengths > 0, lengths, 1)


def _rotation(rows: Array, rounds: int, rng: np.random.Generator) -> Array:
    """Iterative quantisation: each round takes the rotation that best fits the last one's signs."""
    rotation = np.linalg.qr(rng.standard_normal((rows.shape[1],) * 2, np.float32))[0]
    for _ in range(rounds):
        left, _, right = np.linalg.svd(rows.T @ np.sign(rows @ rotation))
        rotation = left @ right
    return rotation
