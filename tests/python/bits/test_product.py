import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rabbet
from backends import FLOATS, LAYOUTS, PORTABLE_TILES, assert_same_bits, round_to
from rabbet.bits import hamming, matmul, matmul_packed, pack, unpack

SIGNED = ("int8", "int16", "int32", "int64")
PACKABLE = ("bool", *SIGNED, "uint8", "uint16", "uint32", "uint64", *FLOATS)


def signs(x, zero=-1):
    return np.where(x > 0 if zero < 0 else x >= 0, 1.0, -1.0)


def distances(a, b):
    a, b = (np.unpackbits(codes, axis=-1).astype(np.float64) for codes in (a, b))
    return (a @ (1 - b).T + (1 - a) @ b.T).astype(np.int32)


def random_codes(rng, rows, k):
    return np.packbits(rng.random((rows, k)) < 0.5, axis=-1)


def test_pack_known_values(backend):
    def packed(x, **options):
        return backend.get(pack(backend.put(x, "float32"), **options)).tolist()

    assert packed([1, -1, 1, 1, -1, -1, -1, -1, 1, -1]) == [176, 128]
    assert packed(np.ones(10)) == [255, 192]
    assert packed(np.ones((2, 3, 10))) == [[[255, 192]] * 3] * 2
    odd = [0, -0.0, np.nan, 1e-45, -1, np.inf]
    assert (packed(odd), packed(odd, zero=1)) == ([20], [212])
    in_lanes = [*odd, -np.nan, -np.inf] * 32
    assert (packed(in_lanes), packed(in_lanes, zero=1)) == ([20] * 32, [212] * 32)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_pack_matches_numpy_for_every_dtype(backend, rng, layout):
    for dtype in filter(backend.holds, PACKABLE):
        x = round_to(rng.integers(-2, 3, (70, 133)), dtype)
        view = backend.lay_out(x, layout, dtype)
        assert_same_bits(backend.get(pack(view)), np.packbits(x > 0, -1))
        little = pack(view, zero=1, bitorder="little")
        assert_same_bits(backend.get(little), np.packbits(x >= 0, -1, "little"))


@given(
    shape=st.lists(st.integers(0, 4), max_size=2),
    k=st.integers(0, 5000),
    bitorder=st.sampled_from(["big", "little"]),
    dtype=st.sampled_from(SIGNED + FLOATS),
    layout=st.sampled_from(LAYOUTS),
)
def test_unpack_undoes_pack(backend, shape, k, bitorder, dtype, layout):
    dtype = dtype if backend.holds(dtype) else "float32"
    x = np.random.default_rng(k).normal(size=(*shape, k))
    codes = np.packbits(x > 0, -1, bitorder)
    assert_same_bits(backend.get(pack(backend.lay_out(x, layout), bitorder=bitorder)), codes)
    unpacked = unpack(backend.lay_out(codes, layout), k, dtype, bitorder=bitorder)
    assert_same_bits(backend.get(unpacked), round_to(signs(x), dtype))


def test_matmul_known_values(backend):
    zeros, ones = backend.put(np.zeros((1, 5))), backend.put(np.ones((5, 1)))
    assert backend.get(matmul(zeros, ones)).item() == -5
    assert backend.get(matmul(zeros, ones, zero=1)).item() == 5
    for dtype, expected in [("float32", 70_000), ("float16", np.inf)]:
        a, b = np.ones((1, 70_000)), np.ones((70_000, 1)) * [1, -1]
        result = matmul(backend.put(a, dtype), backend.put(b, dtype))
        assert backend.get(result).tolist() == [[expected, -expected]]


@pytest.mark.parametrize("k", [0, 1, 33, 100, 8195, 32_769, 70_000])
@pytest.mark.parametrize("layout", ["dense", "transposed"])
def test_matmul_is_the_rounded_product_of_signs(backend, rng, k, layout):
    a, b = rng.integers(-1, 9, (2, 3, k)), rng.integers(-1, 9, (k, 7))
    for dtype in filter(backend.holds, FLOATS):
        result = matmul(backend.put(a, dtype), backend.lay_out(b, layout, dtype))
        assert_same_bits(backend.get(result), round_to(signs(a) @ signs(b), dtype))


@pytest.mark.parametrize(
    ("m", "n", "k"),
    [
        pytest.param(0, 3, 8, id="no-rows"),
        pytest.param(3, 0, 8, id="no-columns"),
        pytest.param(2, 3, 0, id="empty-sum"),
        pytest.param(1, 700, 776, id="one-query-97-bytes"),
        pytest.param(3, 7001, 773, id="few-rows-of-97-bytes"),
        pytest.param(7001, 4, 64, id="few-columns-of-8-bytes"),
        pytest.param(1, 5000, 9000, id="one-long-row"),
        pytest.param(131, 264, 9000, id="ragged-tiles"),
        pytest.param(1500, 2312, 1024, id="several-tiles-a-block"),
    ],
)
def test_matmul_packed_in_every_dtype(backend, rng, m, n, k):
    a, b = random_codes(rng, m, k), random_codes(rng, n, k)
    expected = k - 2 * distances(a, b)
    for dtype in filter(backend.holds, ("int32", "int16", *FLOATS)):
        out, check_guards = backend.guarded((m, n), dtype)
        assert matmul_packed(backend.put(a), backend.put(b), k, out_dtype=dtype, out=out) is out
        check_guards()
        assert_same_bits(backend.get(out), round_to(expected, dtype))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("width", [0, 7, 32, 150])
def test_a_few_codes_against_many(backend, rng, layout, width):
    few, many = (rng.integers(256, size=(rows, width), dtype=np.uint8) for rows in (2, 7000))
    expected = np.unpackbits(few[:, None] ^ many, axis=-1).sum(-1, dtype=np.int32)
    few, many = backend.lay_out(few, layout), backend.lay_out(many, layout)
    assert_same_bits(backend.get(hamming(few, many)), expected)
    assert_same_bits(backend.get(hamming(many, few)), expected.T)
    scale = rng.integers(1, 9, 7000).astype(np.float32)
    scaled = matmul_packed(few, many, 8 * width, out_dtype="float32", scale=backend.put(scale))
    assert np.array_equal(backend.get(scaled), scale * (8 * width - 2 * expected))


@given(
    m=st.integers(0, 150),
    n=st.integers(0, 300),
    width=st.integers(0, 600),
    layout=st.sampled_from(LAYOUTS),
)
def test_hamming_on_any_shape_and_layout(backend, m, n, width, layout):
    rng = np.random.default_rng(width)
    a, b = random_codes(rng, 2 * m, 8 * width).reshape(2, m, width), random_codes(rng, n, 8 * width)
    actual = hamming(backend.lay_out(a, layout), backend.lay_out(b, layout))
    assert_same_bits(backend.get(actual), distances(a, b))


def check_epilogues(backend, rng, m, n, k):
    a, b = random_codes(rng, m, k), random_codes(rng, n, k)
    dot = k - 2 * distances(a, b).astype(np.int64)
    codes = backend.put(a), backend.put(b), k

    # Products of these are exact in float64, which then rounds to float32 once, as an fma does.
    scale, bias = rng.uniform(0.5, 2, (2, n)).astype(np.float32)
    for dtype in filter(backend.holds, FLOATS):
        terms = {"scale": backend.put(scale), "bias": backend.put(-bias)}
        actual = backend.get(matmul_packed(*codes, out_dtype=dtype, **terms))
        assert_same_bits(actual, round_to((scale * dot - bias).astype(np.float32), dtype))

    threshold, flip = rng.integers(-9, 9, n, dtype=np.int32), rng.random(n) < 0.5
    out, check_guards = backend.guarded((m, (n + 7) // 8), "uint8")
    matmul_packed(*codes, threshold=backend.put(threshold), flip=backend.put(flip), out=out)
    check_guards()
    assert_same_bits(backend.get(out), np.packbits((dot >= threshold) != flip, axis=-1))


@given(m=st.integers(0, 200), n=st.integers(0, 600), k=st.integers(0, 1100))
def test_epilogues_on_any_shape(backend, m, n, k):
    check_epilogues(backend, np.random.default_rng(k), m, n, k)


def test_epilogues_with_several_tiles_a_block(backend, rng):
    check_epilogues(backend, rng, 1100, 4128, 128)


def test_scale_or_bias_alone_and_thresholds_out_of_reach(backend):
    codes = backend.put([[255]], "uint8"), backend.put([[255], [1], [0], [15]], "uint8"), 8
    half = backend.put([0.5] * 4, "float32")
    for terms, expected in [
        ({"scale": half}, [4, -3, -4, 0]),
        ({"bias": half}, [8.5, -5.5, -7.5, 0.5]),
    ]:
        assert backend.get(matmul_packed(*codes, out_dtype="float32", **terms)).tolist() == [
            expected
        ]
    threshold = backend.put([2**31 - 1, -(2**31), -8, 1], "int32")
    assert backend.get(matmul_packed(*codes, threshold=threshold)).item() == 0b01100000
    flip = backend.put([True] * 4, "bool")
    assert backend.get(matmul_packed(*codes, threshold=threshold, flip=flip)).item() == 0b10010000


@pytest.mark.parametrize("columns", [32, 64, 128, 256])
@pytest.mark.parametrize(("m", "tiles_across", "k"), [(300, 3, 2100), (1030, 17, 100)])
def test_every_hopper_tile(hopper, rng, columns, m, tiles_across, k):
    n = tiles_across * columns + 8
    a, b = random_codes(rng, m, k), random_codes(rng, n, k)
    rabbet._C.force_hopper_tiles((2, columns, 2, 1, 227 * 1024, 1))
    for dtype in ("int16", "int32"):
        actual = matmul_packed(hopper.put(a), hopper.put(b), k, out_dtype=dtype)
        assert (hopper.get(actual) == k - 2 * distances(a, b)).all()
    check_epilogues(hopper, rng, m, n, k)


@pytest.mark.parametrize("tile", PORTABLE_TILES)
def test_every_portable_tile(portable, rng, tile):
    a, b = random_codes(rng, 135, 4200), random_codes(rng, 267, 4200)
    expected = distances(a, b)
    for splits in (1, 2):
        rabbet._C.force_portable_tile(tile, splits)
        assert_same_bits(portable.get(hamming(portable.put(a), portable.put(b))), expected)
        check_epilogues(portable, rng, 70, 261, 4200)


@pytest.mark.parametrize("width", [97, 2**21])
@pytest.mark.parametrize("m", [1, 5])
def test_rows_that_differ_everywhere(backend, m, width):
    ones, zeros = np.full((m, width), 255, np.uint8), np.zeros((2, width), np.uint8)
    zeros[1] = 255
    assert (
        backend.get(hamming(backend.put(ones), backend.put(zeros))).tolist() == [[8 * width, 0]] * m
    )


def test_padding_is_not_masked(backend):
    a, b = backend.put([[0b10000001]], "uint8"), backend.put([[0b10000000]], "uint8")
    assert backend.get(matmul_packed(a, b, 3)).item() == 1


CODES = np.zeros((2, 4), np.uint8)
ONES, ZEROS = np.ones(2, np.float32), np.zeros(2, np.int32)
TOO_WIDE = np.broadcast_to(np.uint8(0), (2**20, 2**21 + 1))


def with_terms(**terms):
    return matmul_packed(CODES, CODES, 32, **terms)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pack(np.ones(3, np.complex64)), TypeError, "pack: x has dtype complex64"),
        (lambda: pack(np.array(1.0)), ValueError, r"pack: x has shape \(\)"),
        (lambda: pack(CODES, zero=0), ValueError, r"pack: zero is 0; expected -1 or \+1"),
        (lambda: pack(CODES, bitorder="Big"), ValueError, "pack: bitorder is 'Big'"),
        (lambda: unpack(CODES, 33), ValueError, "unpack: k is 33; expected 25 to 32"),
        (lambda: unpack(CODES, -1), ValueError, "unpack: k is -1"),
        (lambda: unpack(CODES, 32, "uint8"), TypeError, "unpack: dtype is 'uint8'"),
        (lambda: unpack(CODES, 32, "bfloat16"), TypeError, "unpack: .*bfloat16.*PyTorch"),
        (lambda: unpack(CODES.view(np.int8), 32), TypeError, "unpack: packed has dtype int8"),
        (lambda: matmul(CODES, CODES.T), TypeError, "matmul: a has dtype uint8"),
        (lambda: matmul(np.ones((2, 3)), np.ones((4, 2))), ValueError, "matmul: b has shape"),
        (lambda: matmul_packed(CODES, CODES, 24), ValueError, "matmul_packed: k is 24.* 25 to 32"),
        (lambda: matmul_packed(CODES, CODES, 32, out_dtype="int8"), TypeError, ".*out_dtype is"),
        (
            lambda: matmul_packed(*[np.zeros((1, 4096), np.uint8)] * 2, 32_768, out_dtype="int16"),
            ValueError,
            "matmul_packed: k is 32768; expected at most 32767",
        ),
        (
            lambda: with_terms(flip=ONES > 0),
            ValueError,
            "matmul_packed: flip is given without threshold",
        ),
        (
            lambda: with_terms(scale=ONES),
            ValueError,
            "matmul_packed: scale is given, but the result is int32",
        ),
        (
            lambda: with_terms(bias=ONES, threshold=ZEROS),
            ValueError,
            "matmul_packed: bias is given with threshold",
        ),
        (
            lambda: with_terms(bias=ONES, threshold=ZEROS, out_dtype="float32"),
            ValueError,
            "matmul_packed: bias is given with threshold",
        ),
        (
            lambda: with_terms(threshold=ZEROS, out_dtype="int16"),
            ValueError,
            "matmul_packed: out_dtype is int16",
        ),
        (
            lambda: with_terms(threshold=ONES),
            TypeError,
            "matmul_packed: threshold has dtype float32",
        ),
        (lambda: with_terms(threshold=ZEROS[:1]), ValueError, "matmul_packed: threshold has shape"),
        (
            lambda: with_terms(threshold=ZEROS, flip=ZEROS),
            TypeError,
            "matmul_packed: flip has dtype int32",
        ),
        (lambda: hamming(CODES, CODES[:, :3]), ValueError, r"hamming: b has shape \(2, 3\)"),
        (lambda: hamming(CODES[0], CODES), ValueError, r"hamming: a has shape \(4,\)"),
        (lambda: hamming(CODES.view(np.int8), CODES), TypeError, "hamming: a has dtype int8"),
        (lambda: hamming(TOO_WIDE, TOO_WIDE), ValueError, "hamming: .* at most 16777216"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=f"^rabbet.bits.{message}"):
        call()
