import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rabbet
from backends import LAYOUTS, PORTABLE_TILES, assert_same_bits
from float8_reference import (
    FLOAT8,
    assert_near,
    block_product,
    blocks,
    random_codes,
    random_scales,
    values_of,
)
from rabbet.quant import grouped_scaled_mm, scaled_mm

KINDS = ("int8", "float8", "float8_block")


class Experts:
    """Random operands. The bytes of finite float8 values serve as int8 too."""

    def __init__(self, kind, m, groups, n, k):
        rng = np.random.default_rng(k)
        self.kind = kind
        self.a, self.weights = random_codes(rng, m, k), random_codes(rng, groups, n, k)
        by_block = kind == "float8_block"
        self.scale_a = random_scales(rng, m, blocks(k) if by_block else 1)
        self.scales = random_scales(rng, groups, *((blocks(n), blocks(k)) if by_block else (n,)))
        self.bias = rng.normal(size=(groups, n)).astype(np.float32)

    def operands(self, backend, layout="dense"):
        dtype = torch.int8 if self.kind == "int8" else FLOAT8
        a, weights, scale_a, scales = (
            backend.lay_out(x, layout) for x in (self.a, self.weights, self.scale_a, self.scales)
        )
        scale_b = scales.mT if self.kind == "float8_block" else scales
        return a.view(dtype), weights.view(dtype).mT, scale_a, scale_b

    def of_group(self, group, rows, out_dtype):
        a, weight = self.a[rows], self.weights[group]
        scale_a, scale, bias = self.scale_a[rows], self.scales[group], self.bias[group]
        if self.kind == "float8_block":
            return block_product(a, weight, scale_a, scale) + bias
        if self.kind == "float8":
            return values_of(a) @ values_of(weight).T * scale_a * scale + bias
        # The contract is scaled_mm's bits, and its own tests hold it to an exact reference.
        operands = map(torch.from_numpy, (a.view(np.int8), weight.view(np.int8).T, scale_a, scale))
        return scaled_mm(*operands, out_dtype, torch.from_numpy(bias)).float().numpy()

    def compare(self, actual, ends, out_dtype):
        expected = np.zeros(actual.shape)
        for group, (first, end) in enumerate(itertools.pairwise([0, *ends])):
            if end > first:
                expected[first:end] = self.of_group(group, slice(first, end), out_dtype)
        assert (actual[ends[-1] :] == 0).all()
        if self.kind == "int8":
            assert_same_bits(actual.astype(np.float64), expected)
        else:
            assert_near(actual, expected, out_dtype)

    def check(self, backend, offsets, ends=None, layout="dense", out_dtype="float32"):
        """`ends` is what the offsets must be taken as, if not as they are."""
        out, check_guards = backend.guarded((len(self.a), self.bias.shape[1]), out_dtype)
        given_offsets, bias = (backend.lay_out(x, layout) for x in (offsets, self.bias))
        grouped_scaled_mm(*self.operands(backend, layout), given_offsets, out_dtype, bias, out=out)
        check_guards()
        self.compare(backend.get(out), list(offsets if ends is None else ends), out_dtype)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("offsets", "ends"),
    [
        (np.int32([0, 3, 3, 4]), [0, 3, 3, 4]),
        (np.int32([4, 2, 99]), [4, 4, 6]),
        (np.int64([-(2**40), 1, 2**32 + 2, 3]), [0, 1, 6, 6]),
        (np.int64([0, -1]), [0, 0]),
    ],
    ids=str,
)
def test_offsets_are_clamped_and_later_rows_are_zero(torch_backend, kind, offsets, ends):
    Experts(kind, 6, len(offsets), 136, 200).check(torch_backend, offsets, ends)


@given(
    kind=st.sampled_from(KINDS),
    sizes=st.lists(st.integers(0, 5) | st.integers(0, 150), min_size=2, max_size=6),
    n=st.integers(8, 280),
    k=st.integers(0, 400),
    layout=st.sampled_from(LAYOUTS),
    out_dtype=st.sampled_from(["float32", "bfloat16"]),
)
def test_groups_of_any_size_and_layout(torch_backend, kind, sizes, n, k, layout, out_dtype):
    experts = Experts(kind, sum(sizes), len(sizes) - 1, n, k)
    experts.check(torch_backend, np.cumsum(sizes[:-1]), None, layout, out_dtype)


@pytest.mark.parametrize("kind", KINDS)
def test_groups_of_many_tiles(torch_backend, kind):
    experts = Experts(kind, 1300, 3, 800, 144)
    experts.check(torch_backend, np.int32([601, 602, 1250]), out_dtype="bfloat16")


@pytest.mark.parametrize("groups", [33, 4096])
def test_many_groups_with_offsets_out_of_order(torch_backend, rng, groups):
    offsets = np.sort(rng.integers(0, 150, groups)) - rng.integers(0, 9, groups)
    ends = np.maximum.accumulate(offsets.clip(0))
    Experts("int8", 160, groups, 8, 16).check(torch_backend, offsets, ends)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("columns", [64, 128, 256])
def test_every_hopper_tile(hopper, kind, columns):
    # A block has several short tiles, so a group's last rows follow results that TMA still stores.
    many_tiles = Experts(kind, 700, 7, 25 * columns + 8, 272)
    long_sums = Experts(kind, 300, 40, 72, 2300)
    for warpgroups, across in itertools.product([1, 2], [1, 2]):
        rabbet._C.force_hopper_tiles((warpgroups, columns, 1, across, 227 * 1024, 1))
        many_tiles.check(hopper, np.int32([0, 130, 131, 331, 395, 660, 690]), out_dtype="bfloat16")
        long_sums.check(hopper, np.r_[np.arange(39) * 3, 299])


@pytest.mark.parametrize("kind", KINDS)
def test_every_portable_tile(portable, kind):
    experts = Experts(kind, 300, 5, 264, 400)
    for tile in PORTABLE_TILES:
        rabbet._C.force_portable_tile(tile, 2)
        experts.check(portable, np.int32([0, 130, 131, 200, 290]))


@pytest.mark.parametrize("kind", KINDS[1:])
def test_nan_stays_in_its_row_and_an_empty_group_has_no_effect(torch_backend, kind):
    experts = Experts(kind, 20, 3, 40, 256)
    experts.weights[1] = experts.a[6, 100] = 0x7F
    experts.scales[1] = np.nan
    offsets = torch_backend.put(np.int32([7, 7, 20]))
    out = grouped_scaled_mm(*experts.operands(torch_backend), offsets, "float32")
    assert np.isnan(torch_backend.get(out)).sum(1).tolist() == [0] * 6 + [40] + [0] * 13


def test_a_slice_of_each_groups_weights_and_one_shared_by_all(torch_backend):
    experts = Experts("int8", 30, 3, 48, 64)
    a, b, scale_a, scale_b = experts.operands(torch_backend)
    offsets = torch_backend.put(np.int32([9, 10, 30]))
    whole = grouped_scaled_mm(a, b, scale_a, scale_b, offsets, "float32")
    half = grouped_scaled_mm(a, b[..., 24:], scale_a, scale_b[:, 24:, None], offsets, "float32")
    assert torch.equal(half, whole[:, 24:])
    shared = b[:1].expand_as(b), scale_a[:, 0], scale_b[:1].expand_as(scale_b)
    expected = scaled_mm(a, b[0], scale_a, scale_b[0], "float32")
    assert torch.equal(grouped_scaled_mm(a, *shared, offsets, "float32"), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_a_replayed_graph_follows_new_offsets(gpu, kind):
    experts = Experts(kind, 90, 4, 136, 256)
    operands, bias = experts.operands(gpu), gpu.put(experts.bias)
    offsets = gpu.put(np.int32([10, 20, 30, 90]))
    grouped_scaled_mm(*operands, offsets, "float32", bias)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = grouped_scaled_mm(*operands, offsets, "float32", bias)
    for ends in ([0, 0, 90, 90], [1, 2, 3, 4]):
        offsets.copy_(torch.tensor(ends))
        graph.replay()
        experts.compare(gpu.get(out), ends, "float32")


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"a": torch.ones(1, 6, 256).char()}, ValueError, r"a has shape .*\(M, K\)"),
        ({"b": torch.ones(256, 8).char()}, ValueError, r"b has shape .*\(G, K, N\)"),
        ({"b": torch.ones(3, 8, 256).char()}, ValueError, r"expected \(G, 256, N\).*weights.mT"),
        ({"b": torch.ones(1, 256, 8).char().expand(4097, -1, -1)}, ValueError, "G.* is 4097"),
        ({"offsets": torch.ones(3)}, TypeError, "offsets has dtype float32; expected int32 or"),
        ({"offsets": torch.ones(4).int()}, ValueError, r"offsets has shape \(4,\)"),
        ({"scale_a": torch.ones(5)}, ValueError, r"scale_a has shape \(5,\)"),
        ({"scale_b": torch.ones(8)}, ValueError, r"scale_b has shape \(8,\).*expected \(3, 8\)"),
        ({"scale_a": torch.ones(6, 2)}, ValueError, r"expected shape \(3, 2, 1\)"),
        ({"scale_a": torch.ones(6, 2), "scale_b": torch.ones(3, 2, 1)}, TypeError, "float8"),
        ({"bias": torch.ones(8)}, ValueError, r"bias has shape \(8,\)"),
    ],
)
def test_bad_input(changes, error, message):
    arguments = {
        "a": torch.ones(6, 256).char(),
        "b": torch.ones(3, 256, 8).char(),
        "scale_a": torch.ones(6),
        "scale_b": torch.ones(3, 8),
        "offsets": torch.tensor([1, 2, 6]),
    }
    with pytest.raises(error, match=f"grouped_scaled_mm: .*{message}"):
        grouped_scaled_mm(**arguments | changes, out_dtype="float32")
