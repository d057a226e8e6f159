"""Random float8 operands with block scales, and their product in float64."""

import numpy as np
import torch

FLOAT8 = torch.float8_e4m3fn


def blocks(size):
    return -(-size // 128)


def random_codes(rng, *shape):
    """The bytes of finite float8 values."""
    values = torch.from_numpy(rng.normal(0, 30, shape).clip(-448, 448))
    return values.to(FLOAT8).view(torch.uint8).numpy()


def random_scales(rng, *shape):
    """Far enough apart that a block with its neighbour's scale is noticed."""
    return (2.0 ** rng.uniform(-8, -4, shape)).astype(np.float32)


def values_of(codes):
    return torch.from_numpy(np.array(codes)).view(FLOAT8).double().numpy()


def block_product(a, weight, scale_a, weight_scale):
    """Of the codes a [M, K] and weight [N, K], with scales [M, K / 128] and [N / 128, K / 128]."""
    n, k = weight.shape
    left = values_of(a) * np.repeat(scale_a, 128, -1)[..., :k]
    right = values_of(weight) * np.repeat(np.repeat(weight_scale, 128, 0), 128, 1)[:n, :k]
    return left @ right.T


def assert_near(actual, expected, out_dtype="float32"):
    """The documented 2e-3 of the norm, held for each row and column, so that a wrong one shows.

    Rounding to bfloat16 adds up to 2^-8. A short row or column is held to the typical norm too,
    since its few sums may cancel.
    """
    assert actual.shape == expected.shape
    tolerance = 2e-3 + {"float32": 0, "float16": 2.0**-11, "bfloat16": 2.0**-8}[out_dtype]
    for axis in (0, 1) if expected.size else ():
        norms = np.linalg.norm(expected, axis=axis)
        errors = np.linalg.norm(actual - expected, axis=axis)
        assert (errors <= tolerance * np.maximum(norms, norms.mean())).all()
