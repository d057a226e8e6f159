import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from machine import Machine
from rabbet import mhc
from timing import L2_BYTES, Result, Timing, in_graph


def eager_sinkhorn(logits: Tensor, eps: float = 1e-6) -> Tensor:
    p = logits.float().softmax(-1) + eps
    p = p / (p.sum(-2, keepdim=True) + eps)
    for _ in range(19):
        p = p / (p.sum(-1, keepdim=True) + eps)
        p = p / (p.sum(-2, keepdim=True) + eps)
    return p.to(logits.dtype)


def measure_sinkhorn(machine: Machine, count: int, n: int) -> Result:
    dtype = torch.bfloat16 if machine.on_gpu else torch.float32
    logits = torch.randn(count, n, n, dtype=dtype, device=machine.device)
    torch.testing.assert_close(mhc.sinkhorn(logits), eager_sinkhorn(logits))
    return Result(
        f"`sinkhorn`, {count:,} of {n} x {n}, {str(dtype).removeprefix('torch.')}",
        machine.time(lambda: mhc.sinkhorn(logits)),
        machine.time_pytorch(eager_sinkhorn, logits),
        machine.floor(2 * logits.nbytes),
    )


def eager_pre(x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor) -> tuple[Tensor, ...]:
    n = x.shape[-2]
    flat = x.flatten(-2).float()
    mixes = flat @ weight.T * (flat.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    pre = (scale[0] * mixes[:, :n] + bias[:n]).sigmoid() + 1e-6
    post = 2 * (scale[1] * mixes[:, n : 2 * n] + bias[n : 2 * n]).sigmoid()
    mix = eager_sinkhorn((scale[2] * mixes[:, 2 * n :] + bias[2 * n :]).unflatten(-1, (n, n)))
    return (pre[..., None] * x).sum(-2).to(x.dtype), post, mix


def eager_post(f: Tensor, x: Tensor, post: Tensor, mix: Tensor) -> Tensor:
    return post.to(x.dtype)[..., None] * f[:, None] + mix.to(x.dtype).mT @ x


def fusable_post(f: Tensor, x: Tensor, post: Tensor, mix: Tensor) -> Tensor:
    """Without a matrix product, so that the compiler can make one kernel of it."""
    mixed = sum(mix[:, j, :, None] * x[:, j, None] for j in range(x.shape[-2]))
    return (post[..., None] * f[:, None] + mixed).to(x.dtype)


@dataclasses.dataclass(frozen=True)
class Layer:
    pre: Callable[..., tuple[Tensor, ...]]
    post: Callable[..., Tensor]
    post_pre: Callable[..., tuple[Tensor, ...]]

    @staticmethod
    def of(pre: Callable[..., tuple[Tensor, ...]], post: Callable[..., Tensor]) -> "Layer":
        def post_pre(*arrays: Tensor) -> tuple[Tensor, ...]:
            x = post(*arrays[:4])
            return x, *pre(x, *arrays[4:])

        return Layer(pre, post, post_pre)

    def compiled(self) -> "Layer":
        """Compiles each step apart, since in a model a sublayer lies between `pre` and `post`."""
        torch.compiler.reset()
        steps: list[Callable[..., Any]] = [self.pre, self.post, self.post_pre]
        return Layer(*(torch.compile(step, dynamic=False) for step in steps))

    def forward(self, x: Tensor, *parameters: Tensor) -> Tensor:
        u, post, mix = self.pre(x, *parameters)
        return self.post(u, x, post, mix)

    def train(self, grad: Tensor, *arrays: Tensor) -> Tensor:
        leaves = [array.detach().requires_grad_() for array in arrays]
        return torch.autograd.grad(self.forward(*leaves), leaves, grad)[0]


def random_layer(tokens: int, n: int, width: int) -> tuple[Tensor, ...]:
    """Streams in bfloat16 on the GPU, and a weight, a bias and a scale for them."""
    rows = 2 * n + n * n
    return (
        torch.randn(tokens, n, width, dtype=torch.bfloat16, device="cuda"),
        torch.randn(rows, n * width, device="cuda") / 50,
        torch.zeros(rows, device="cuda"),
        torch.ones(3, device="cuda"),
    )


def assert_near(actual: Tensor, expected: Tensor) -> None:
    assert (actual - expected.float()).norm() < 0.02 * expected.float().norm()


def measure_layer(
    machine: Machine, tokens: int, width: int, *, trains: bool = True
) -> Iterator[Result]:
    dtype = torch.bfloat16 if machine.on_gpu else torch.float32
    x, grad = torch.randn(2, tokens, 4, width, dtype=dtype, device=machine.device)
    weight, bias = (
        torch.randn(24, 4 * width, device=x.device) / 50,
        torch.zeros(24, device=x.device),
    )
    scale = torch.ones(3, device=x.device)
    # With few tokens the weight is most of what is read, and a model would find it cold.
    copies = 2 * L2_BYTES // weight.nbytes if machine.on_gpu and tokens <= 512 else 1
    weights = [weight.clone() for _ in range(copies)]
    f, post, mix = mhc.pre(x, weight, bias, scale)

    ours = Layer(mhc.pre, mhc.post, mhc.post_pre)
    peers = {"eager": Layer.of(eager_pre, eager_post)}
    if machine.on_gpu:
        peers["`torch.compile`"] = Layer.of(eager_pre, fusable_post).compiled()

    def measure(name: str, passes: float, work: Callable[[Layer, Tensor], Tensor]) -> Result:
        def timing(layer: Layer) -> Timing:
            works = [functools.partial(work, layer, copy) for copy in weights]
            return in_graph(works) if machine.on_gpu else machine.time(works[0])

        assert_near(work(ours, weight), work(peers["eager"], weight))
        return Result(
            f"{name}, T = {tokens:,}, C = {width:,}, {str(dtype).removeprefix('torch.')}",
            timing(ours),
            {peer: timing(layer) for peer, layer in peers.items()},
            machine.floor(passes * x.nbytes + weight.nbytes),
        )

    # `passes` is the memory traffic in multiples of x's size, if each operator reads or writes each
    # of its arrays once. f and u are a quarter of that size.
    yield measure("`pre` + `post`", 3.5, lambda layer, w: layer.forward(x, w, bias, scale))
    yield measure(
        "`post_pre`", 2.5, lambda layer, w: layer.post_pre(f, x, post, mix, w, bias, scale)[1]
    )
    if trains:
        # To the forward 3.5, the two backward passes add 3.5 and 2.25, and summing their gradients
        # of x adds 1.
        yield measure(
            "`pre` + `post`, forward and backward",
            10.25,
            lambda layer, w: layer.train(grad, x, w, bias, scale),
        )


def measure_alone(machine: Machine, tokens: int, width: int) -> Iterator[Result]:
    """Times each operator with its backward, and sets its peak memory against what it must hold."""
    x, weight, bias, scale = random_layer(tokens, 4, width)
    f, post, mix = mhc.pre(x, weight, bias, scale)

    def measure(name: str, passes: float, *arrays: Tensor) -> Result:
        def forward(*inputs: Tensor) -> tuple[Tensor, ...]:
            outputs = getattr(mhc, name)(*inputs)
            return outputs if isinstance(outputs, tuple) else (outputs,)

        def train() -> None:
            leaves = [array.detach().requires_grad_() for array in arrays]
            torch.autograd.grad(forward(*leaves), leaves, grads)

        grads = [torch.randn_like(output) for output in forward(*arrays)]
        given = sum(array.nbytes for array in (*arrays, *grads))
        torch.cuda.reset_peak_memory_stats()
        others = torch.cuda.memory_allocated() - given
        train()
        peak = (torch.cuda.max_memory_allocated() - others) / (2 * given)
        return Result(
            f"`{name}`, forward and backward, T = {tokens:,}, C = {width:,}, bfloat16; "
            f"peak memory {peak:.2f} of its arrays",
            in_graph(train),
            floor=machine.floor(passes * x.nbytes),
        )

    yield measure("pre", 3.5, x, weight, bias, scale)
    yield measure("post", 5.75, f, x, post, mix)
    yield measure("post_pre", 7.25, f, x, post, mix, weight, bias, scale)
    yield measure("head", 3.5, x, weight[:4], bias[:4], scale[:1])


def measure_other_shape(machine: Machine, n: int, width: int, usual: Timing) -> Result:
    """Trains streams of as many bytes as four of 4,096 have, which took the `usual` time."""
    x, weight, *others = random_layer(8192, n, width)
    arrays = torch.randn_like(x), x, weight, *others
    ours, eager = Layer(mhc.pre, mhc.post, mhc.post_pre), Layer.of(eager_pre, eager_post)
    assert_near(ours.train(*arrays), eager.train(*arrays))
    timing = in_graph(lambda: ours.train(*arrays))
    return Result(
        f"`pre` + `post`, forward and backward, T = 8,192, n = {n}, C = {width:,}, bfloat16; "
        f"{timing.microseconds / usual.microseconds:.2f} of the time at n = 4, C = 4,096",
        timing,
        floor=machine.floor((9 + 5 / n) * x.nbytes + weight.nbytes),
    )


def measure_one_token(machine: Machine, n: int, width: int) -> Result:
    x, weight, bias, scale = random_layer(1, n, width)
    weights = [weight.clone() for _ in range(2 * L2_BYTES // weight.nbytes)]

    def timing(pre: Callable[..., tuple[Tensor, ...]]) -> Timing:
        return in_graph([functools.partial(pre, x, copy, bias, scale) for copy in weights])

    assert_near(mhc.pre(x, weight, bias, scale)[2], eager_pre(x, weight, bias, scale)[2])
    return Result(
        f"`pre`, T = 1, n = {n}, C = {width:,}, bfloat16",
        timing(mhc.pre),
        {"eager": timing(eager_pre)},
        machine.floor(weight.nbytes),
    )


def measure_sinkhorn_training(machine: Machine, n: int) -> Result:
    logits, grad = torch.randn(2, 2**22 // n**2, n, n, dtype=torch.bfloat16, device="cuda")

    def train(sinkhorn: Callable[[Tensor], Tensor]) -> Tensor:
        leaf = logits.detach().requires_grad_()
        gradient: Tensor = torch.autograd.grad(sinkhorn(leaf), leaf, grad)[0]
        return gradient

    assert_near(train(mhc.sinkhorn), train(eager_sinkhorn))
    return Result(
        f"`sinkhorn`, forward and backward, {len(logits):,} of {n} x {n}, bfloat16",
        in_graph(lambda: train(mhc.sinkhorn)),
        {"eager": in_graph(lambda: train(eager_sinkhorn))},
        machine.floor(5 * logits.nbytes),
    )


def results(machine: Machine) -> Iterator[Result]:
    yield measure_sinkhorn(machine, 12_800, 4)
    if machine.on_gpu:
        yield measure_sinkhorn(machine, 2**22, 4)
    yield measure_sinkhorn(machine, 12_800, 8)
    yield measure_sinkhorn(machine, 1024, 64)
    if machine.on_gpu:
        # These have the same number of elements. At 17 and 33 a matrix has the most padding.
        yield from (measure_sinkhorn_training(machine, n) for n in (16, 17, 33, 64))
        tuned = list(measure_layer(machine, 8192, 4096))
        yield from tuned
        for usual, wide in zip(tuned, measure_layer(machine, 8192, 7168), strict=True):
            share = 7168 / 4096 * usual.ours.microseconds / wide.ours.microseconds
            yield dataclasses.replace(
                wide, work=f"{wide.work}; {share:.2f} of the bandwidth at 4,096"
            )
        for n, width in (8, 2048), (6, 2728), (2, 8192), (4, 4100), (4, 4097):
            yield measure_other_shape(machine, n, width, tuned[-1].ours)
        yield from measure_alone(machine, 8192, 4096)
        yield from measure_layer(machine, 16, 4096, trains=False)
        yield measure_one_token(machine, 8, 4096)
    else:
        yield from measure_layer(machine, 512, 4096)
