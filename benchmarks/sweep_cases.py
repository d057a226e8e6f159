"""The calls that bench_sweep.py times: each operator away from the shapes that it was tuned for."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import rabbet
from bench_mhc import Layer, eager_post, eager_pre, eager_sinkhorn
from rabbet import bits, foreach, mhc, quant, sparse
from timing import Work

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
FLOAT8 = torch.float8_e4m3fn
LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "transposed": lambda x: x.mT.contiguous().mT,
    "a slice of columns": lambda x: torch.cat([x, x[..., :3]], -1)[..., : x.shape[-1]],
    "unaligned": lambda x: torch.cat([x.flatten()[:1], x.flatten()])[1:].view(x.shape),
}


@dataclasses.dataclass(frozen=True)
class Case:
    work: str
    ours: Work
    plain: Work | None
    """The same in plain PyTorch, where it has a way that fits in memory."""
    moved_bytes: float
    int8_operations: float = 0
    in_graph: bool = True


def call(
    work: str, ours: Callable[..., Any], plain: Callable[..., Any] | None, *arrays: Tensor
) -> Case:
    """A case that must read each array once, and write each result once."""
    result = ours(*arrays)
    results = [r for r in (result if isinstance(result, tuple) else [result]) if r is not None]
    moved = sum(array.nbytes for array in [*arrays, *results])
    return Case(work, lambda: ours(*arrays), plain and (lambda: plain(*arrays)), moved)


def variants(*shape: int, dtypes: tuple[torch.dtype, ...] = FLOATS) -> Iterator[tuple[str, Tensor]]:
    """Random values in each dtype, and in the first dtype in each layout."""
    x = torch.randn(shape)
    yield from (named(x.to(dtype)) for dtype in dtypes)
    for layout, arrange in LAYOUTS.items():
        yield f"{named(x.to(dtypes[0]))[0]}, {layout}", arrange(x.to(dtypes[0]))


def named(x: Tensor) -> tuple[str, Tensor]:
    sizes = " x ".join(f"{size:,}" for size in x.shape)
    return f"{sizes} {str(x.dtype).removeprefix('torch.')}", x


def halves(*shape: int) -> tuple[str, Tensor]:
    return named(torch.randn(shape, dtype=torch.bfloat16))


def codes(rows: int, width: int) -> Tensor:
    return torch.randint(256, (rows, width), dtype=torch.uint8)


def with_backward(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    def gradient(x: Tensor) -> Tensor:
        leaf = x.detach().requires_grad_()
        return torch.autograd.grad(function(leaf), leaf, x)[0]

    return gradient


def sinkhorn_cases() -> Iterator[Case]:
    sizes = [halves(2**22 // n**2, n, n) for n in (2, 3, 5, 8, 12, 16, 17, 24, 33, 64)]
    for name, logits in [*sizes, *variants(2**18, 4, 4)]:
        yield call(f"`sinkhorn`, {name}", mhc.sinkhorn, eager_sinkhorn, logits)
    for name, logits in sizes:
        yield call(f"`sinkhorn` with backward, {name}", with_backward(mhc.sinkhorn), None, logits)
    for n in (2, 4, 8):
        name, mixes = halves(2**17, n * (n + 2))
        split = functools.partial(mhc.split_sinkhorn, n=n)
        yield call(f"`split_sinkhorn`, {name}", split, None, mixes, torch.ones(3), mixes[0].float())


def layer_cases() -> Iterator[Case]:
    shapes = [(2048, 2, 4096), (2048, 3, 2048), (2048, 8, 2048), (2048, 4, 4100), (2048, 4, 1001)]
    shapes += [(2**16, 4, 64), (1, 8, 4096), (4, 4, 16384), (128, 4, 4096)]
    ours = Layer(mhc.pre, mhc.post, mhc.post_pre)
    for name, x in [*(halves(*shape) for shape in shapes), *variants(2048, 4, 2048)]:
        n, width = x.shape[1:]
        wide = torch.promote_types(x.dtype, torch.float32)
        weight = torch.randn(n * (n + 2), n * width, dtype=wide) / 50
        parameters = weight, torch.zeros(len(weight), dtype=wide), torch.ones(3, dtype=wide)
        f, post, mix = mhc.pre(x, *parameters)
        plain_pre = eager_pre if wide == torch.float32 else None
        yield call(f"`pre`, {name}", mhc.pre, plain_pre, x, *parameters)
        yield call(f"`post`, {name}", mhc.post, eager_post, f, x, post, mix)
        yield call(f"`post_pre`, {name}", mhc.post_pre, None, f, x, post, mix, *parameters)
        gates = weight[:n], parameters[1][:n], parameters[2][:1]
        yield call(f"`head`, {name}", mhc.head, None, x, *gates)
        train = functools.partial(ours.train, x, x, *parameters)
        moved = (8 + 5 / n) * x.nbytes + 3 * weight.nbytes
        yield Case(f"`pre` + `post` with backward, {name}", train, None, moved)


def plain_quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.abs().amax(-1, keepdim=True).float() / 127
    return (x / scale).round().to(torch.int8), scale


def quantizer_cases() -> Iterator[Case]:
    shapes = [(2**24 // length, length) for length in (1, 3, 8, 100, 1001, 2**16, 2**20 + 1, 2**24)]
    forms: dict[str, dict[str, Any]] = {
        "": {},
        ", asymmetric": {"symmetric": False},
        " with a given scale": {"scale": torch.tensor([0.1])},
        " to float8": {"dtype": FLOAT8},
        " by 1 x 128": {"dtype": FLOAT8, "block": (1, 128)},
        " by 128 x 128": {"dtype": FLOAT8, "block": (128, 128)},
    }
    for name, x in [*(halves(*shape) for shape in shapes), *variants(4096, 4096)]:
        for form, options in forms.items():
            ours = functools.partial(quant.quantize, **options)
            yield call(f"`quantize`{form}, {name}", ours, None if form else plain_quantize, x)
        yield call(f"`rms_norm_quantize`, {name}", quant.rms_norm_quantize, None, x, x[0].clone())
        yield call(f"`gated_quantize`, {name}", quant.gated_quantize, None, x, x.clone())


def product_case(work: str, a: Tensor, b: Tensor, *scales: Tensor, **options: Any) -> Case:
    (m, k), n = a.shape, b.shape[1]
    scale_a, scale_b = scales or (torch.rand(m), torch.rand(n))
    floats = a.bfloat16(), b.bfloat16()
    return Case(
        f"{work}, {m:,} x {n:,} x {k:,}",
        lambda: quant.scaled_mm(a, b, scale_a, scale_b, torch.bfloat16, **options),
        lambda: torch.mm(*floats),
        a.nbytes + b.nbytes + 2 * m * n,
        2 * m * n * k,
    )


def product_cases() -> Iterator[Case]:
    shapes = [
        (2**20, 16, 64),
        (16, 2**20, 64),
        (2**16, 1, 1024),
        (8192, 8192, 16),
        (64, 64, 131_056),
    ]
    shapes += [(512, 512, 2**16), (1, 50_257, 768), (4095, 4097, 1001), (48, 4096, 14336)]
    for m, n, k in [*shapes, (2, 4096, 4096), (2048, 4096, 4096)]:
        a, weight = (torch.randint(-127, 128, (rows, k), dtype=torch.int8) for rows in (m, n))
        yield product_case("int8", a, weight.T)
        a_float8, b_float8 = a.to(FLOAT8), weight.to(FLOAT8).T
        yield product_case("float8", a_float8, b_float8)
        blocks = torch.rand(m, -(-k // 128)), torch.rand(-(-n // 128), -(-k // 128)).T
        yield product_case("block float8", a_float8, b_float8, *blocks)
        integers = call(f"`int_mm`, {m:,} x {n:,} x {k:,}", quant.int_mm, None, a, weight.T)
        yield dataclasses.replace(integers, int8_operations=2 * m * n * k)
        if (m, n, k) not in shapes:
            zero_point = torch.ones(m, dtype=torch.int32)
            yield product_case("int8 with a zero point", a, weight.T, zero_point=zero_point)
            for layout, arrange in LAYOUTS.items():
                yield product_case(f"int8, `a` {layout}", arrange(a), weight.T)
                yield product_case(f"int8, the weight {layout}", a, arrange(weight).T)


def grouped_cases() -> Iterator[Case]:
    for groups, m, n, k in [(4096, 8192, 64, 256), (2, 2**16, 256, 128), (64, 4096, 1001, 1008)]:
        a = torch.randint(-127, 128, (m, k), dtype=torch.int8)
        b = torch.randint(-127, 128, (groups, n, k), dtype=torch.int8).mT
        others = torch.rand(m), torch.rand(groups, n), torch.arange(1, groups + 1) * (m // groups)
        ours = functools.partial(quant.grouped_scaled_mm, out_dtype=torch.bfloat16)
        yield call(
            f"grouped int8, {groups:,} of {n:,} x {k:,}, {m:,} rows", ours, None, a, b, *others
        )


def bit_cases() -> Iterator[Case]:
    shapes = [(2**24 // length, length) for length in (3, 8, 100, 1001, 2**24)]
    for name, x in [*(halves(*shape) for shape in shapes), *variants(4096, 4096)]:
        yield call(f"`pack`, {name}", bits.pack, None, x)
        if x.is_contiguous():
            unpack = functools.partial(bits.unpack, k=x.shape[1], dtype=x.dtype)
            yield call(f"`unpack`, {name}", unpack, None, bits.pack(x))
    for m, n, width in [
        (1, 2**22, 8),
        (2**22, 1, 97),
        (4096, 4096, 8),
        (4095, 4097, 97),
        (64, 64, 2**18),
    ]:
        a, b, name = codes(m, width), codes(n, width), f"{m:,} x {n:,} x {8 * width:,} bits"
        yield call(f"`hamming`, {name}", bits.hamming, None, a, b)
        packed = functools.partial(bits.matmul_packed, k=8 * width - 1)
        yield call(f"`matmul_packed`, {name}", packed, None, a, b)
    for m, n, k in [(1, 4096, 4096), (2**16, 64, 100), (2047, 2049, 1001)]:
        a, b = torch.randn(m, k), torch.randn(k, n)
        plain = lambda a, b: a.sign().half() @ b.sign().half()  # noqa: E731
        yield call(f"`matmul`, {m:,} x {n:,} x {k:,}", bits.matmul, plain, a, b)


def search_cases() -> Iterator[Case]:
    shapes = [(1, 10**7, 8, 10), (64, 10**7, 8, 10), (10**6, 16, 32, 1), (10**5, 1024, 32, 1)]
    shapes += [
        (10**5, 1024, 32, 10),
        (4096, 4096, 128, 1000),
        (8, 10**5, 2048, 10),
        (8, 10**6, 97, 10),
    ]
    for count, rows, width, k in shapes:
        name = f"{count:,} x {rows:,} x {8 * width:,} bits, k = {k:,}"
        for metric in ("hamming", "tanimoto"):
            ours = functools.partial(bits.search, k=k, metric=metric)
            case = call(
                f"`search`, {metric}, {name}", ours, None, codes(count, width), codes(rows, width)
            )
            yield dataclasses.replace(case, int8_operations=2 * count * rows * width)
    for count, candidates, width in [(1, 2048, 4096), (10**4, 100, 16), (1024, 100, 1001)]:
        queries, vectors = torch.randn(count, width), torch.randn(10**5, width)
        ids = torch.randint(len(vectors), (count, candidates))
        yield Case(
            f"`rescore`, {count:,} x {candidates:,} candidates x {width:,}",
            functools.partial(bits.rescore, queries, vectors, ids, 10),
            functools.partial(plain_rescore, queries, vectors, ids),
            4 * ids.numel() * width + ids.nbytes,
        )


def plain_rescore(queries: Tensor, vectors: Tensor, ids: Tensor) -> object:
    return (functional.embedding(ids, vectors) @ queries[..., None]).squeeze(-1).topk(10)


def sparse_cases() -> Iterator[Case]:
    forms = [(2**18, (1, 1)), (2**22, (1, 1)), (2**16, (2, 3)), (2**14, (5, 5)), (2**10, (16, 16))]
    for rows, block in forms:
        for dtype in (torch.float32, torch.bfloat16):
            count = min(16 * rows, 2**22)
            row = torch.randint(rows, (count,))
            column = (row + torch.randint(1024, (count,))) % rows
            values = torch.randn(count, *block, dtype=dtype)
            name = f"{rows:,} rows, {named(values)[0]}"
            build = functools.partial(sparse.from_triplets, row, column, values, (rows, rows))
            matrix, plan = build(), sparse.plan(row, column, (rows, rows))
            assert matrix.values is not None
            stored = matrix.values.nbytes + matrix.columns.nbytes + matrix.offsets.nbytes
            yield Case(f"`from_triplets`, {name}", build, None, values.nbytes + 16 * count + stored)
            assemble = functools.partial(plan.assemble, values)
            yield Case(f"`assemble`, {name}", assemble, None, values.nbytes + stored)
            yield Case(f"`transpose`, {name}", matrix.transpose, None, 2 * stored)
            for columns in (1, 3, 33):
                x = torch.randn(matrix.shape[1], columns, dtype=dtype)
                case = call(f"`A @ X`, {columns} columns, {name}", matrix.matvec, None, x)
                yield dataclasses.replace(case, moved_bytes=case.moved_bytes + stored)


def list_cases() -> Iterator[Case]:
    shapes = [(1, 2**24), (2**12, 1001), (2**10, 2, 2), (2**9, 33, 31)]
    for name, stack in [*(named(torch.randn(shape)) for shape in shapes), *variants(64, 512, 1024)]:
        name = name.replace(" x ", " of ", 1)
        xs, ys = list(stack), list(torch.randn_like(stack))
        calls: dict[str, tuple[Any, ...]] = {"add_": (xs, ys), "copy_": (xs, ys), "norm": (xs,)}
        for (operator, lists), passes in zip(calls.items(), (3, 2, 1), strict=True):
            ours, plain = getattr(foreach, operator), getattr(torch, f"_foreach_{operator}")
            works = functools.partial(ours, *lists), functools.partial(plain, *lists)
            yield Case(f"`{operator}`, {name}", *works, passes * stack.nbytes, in_graph=False)
        params = [torch.nn.Parameter(x) for x in xs]
        for param in params:
            param.grad = torch.randn_like(param)
        steps = rabbet.optim.AdamW(params).step, torch.optim.AdamW(params, foreach=True).step
        yield Case(f"`AdamW`, {name}", *steps, 7 * stack.nbytes, in_graph=False)


CASES = (
    sinkhorn_cases,
    layer_cases,
    quantizer_cases,
    product_cases,
    grouped_cases,
    bit_cases,
    search_cases,
    sparse_cases,
    list_cases,
)
