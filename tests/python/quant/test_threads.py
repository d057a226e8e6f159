"""The CPU cuts a product into tasks by the number of threads, and no bit may depend on that."""

import pytest
import torch

import backends
from float8_reference import FLOAT8, blocks, random_codes, random_scales
from rabbet.bits import hamming, matmul_packed
from rabbet.quant import grouped_scaled_mm, int_mm, scaled_mm


def every_product(rng, m, n, k):
    """Functions of no arguments. The bytes of finite float8 values also serve as int8 and bits."""
    a, weights = (torch.from_numpy(random_codes(rng, *shape)) for shape in [(m, k), (3, n, k)])
    rows, columns, row_blocks, column_blocks = (
        torch.from_numpy(random_scales(rng, *shape))
        for shape in [(m, 1), (3, n), (m, blocks(k)), (blocks(k), blocks(n))]
    )
    offsets = torch.tensor([1, 1, max(m - 1, 1)])
    threshold = torch.zeros(n, dtype=torch.int32)
    ints, floats = ((a.view(dtype), weights.view(dtype).mT) for dtype in (torch.int8, FLOAT8))
    return [
        lambda: int_mm(ints[0], ints[1][0]),
        lambda: grouped_scaled_mm(*ints, rows, columns, offsets, "float32"),
        lambda: scaled_mm(floats[0], floats[1][0], rows, columns[0], "float32"),
        lambda: scaled_mm(floats[0], floats[1][0], row_blocks, column_blocks, "float32"),
        lambda: hamming(a, weights[0]),
        lambda: matmul_packed(a, weights[0], 8 * k, threshold=threshold),
    ]


@pytest.mark.parametrize(
    ("m", "n", "k"),
    [
        pytest.param(3, 203, 4100, id="narrow-streamed-tasks"),
        pytest.param(13, 203, 2100, id="narrow-panels"),
        pytest.param(150, 70, 1100, id="split-rows"),
        pytest.param(1030, 20, 200, id="more-rows-than-a-task-holds"),
    ],
)
def test_results_do_not_depend_on_the_threads(cpu, rng, threads, m, n, k):
    for product in every_product(rng, m, n, k):
        threads(1)
        expected = product().numpy()
        for count in (3, 16):
            threads(count)
            backends.assert_same_bits(product().numpy(), expected)
