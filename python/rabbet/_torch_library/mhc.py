"""The operators behind rabbet.mhc, and their backward passes.

`mhc_pre`, `mhc_post_pre` and `mhc_head` return one more tensor than their functions: the mixes and
the norm's factor, which are all that the backward pass keeps beside the streams.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rabbet import _C
from rabbet._torch_library.registry import define, ops


class Operator(NamedTuple):
    inputs: list[str]
    kernel: Callable[..., Any]
    setup_context: Callable[..., None]
    backward: Callable[..., Any]


OPERATORS: dict[str, Operator] = {}


def _listed(names: list[str]) -> str:
    return ", ".join(f"Tensor {name}" for name in names)


def _returned(names: list[str]) -> str:
    return "Tensor" if len(names) == 1 else f"({', '.join('Tensor' for _ in names)})"


def _define_with_backward(
    name: str,
    inputs: list[str],
    options: str,
    results: list[str],
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    backward_options: str = "",
    backward_kernel: Callable[..., Any] | None = None,
) -> None:
    """Define `name`, and `name_backward(gradients, kept results, inputs, options)`."""
    kept = [result for result in results if result in ("new_x", "saved")]
    grads = [f"grad_{result}" for result in results if result != "saved"]
    tensors = grads + kept + inputs

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.options = inputs[count:]
        ctx.save_for_backward(*(output[results.index(result)] for result in kept), *inputs[:count])
        if kept:
            ctx.mark_non_differentiable(output[-1])

    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        operator = getattr(ops, f"{name}_backward")
        outgoing = operator(*incoming[: len(grads)], *ctx.saved_tensors, *ctx.options)
        unused = [None] * (len(ctx.needs_input_grad) - count)
        return *([outgoing] if count == 1 else outgoing), *unused

    def fake_backward(*arguments: Any) -> Any:
        outgoing = tuple(x.new_empty(x.shape) for x in arguments[len(tensors) - count :][:count])
        return outgoing[0] if count == 1 else outgoing

    def second_derivative(*_: Any) -> None:
        function = name.removeprefix("mhc_")
        raise NotImplementedError(f"rabbet.mhc.{function}: there is no second derivative.")

    count = len(inputs)
    OPERATORS[name] = Operator(inputs, kernel, setup_context, backward)
    required = ", ".join(option.partition("=")[0] for option in options.split(", "))
    define(
        f"{name}({_listed(inputs)}{options}) -> {_returned(results)}",
        kernel,
        fake,
        backward,
        setup_context,
    )
    define(
        f"{name}_backward({_listed(tensors)}{required}{backward_options}) -> {_returned(inputs)}",
        backward_kernel or getattr(_C, f"{name}_backward"),
        fake_backward,
        second_derivative,
    )


def _sums(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.promote_types(like.dtype, torch.float32))


def _fake_split(mixes: Tensor, _scale: Tensor, _bias: Tensor, n: int = 4, *_: Any) -> Any:
    batch = mixes.shape[:-1]
    return _sums(mixes, *batch, n), _sums(mixes, *batch, n), _sums(mixes, *batch, n, n)


def _fake_head(x: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    *batch, _n, width = x.shape
    return x.new_empty((*batch, width)), _sums(x, *batch, weight.shape[0] + 1)


def _fake_pre(x: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, ...]:
    *batch, n, _width = x.shape
    u, saved = _fake_head(x, weight)
    return u, _sums(x, *batch, n), _sums(x, *batch, n, n), saved


_UPDATE = ["f", "x", "post", "mix"]
_PARAMETERS = ["weight", "bias", "scale"]
_READING = ["u", "post", "mix", "saved"]
_OPTIONS = ", int iters, float eps, float norm_eps"

_define_with_backward(
    "sinkhorn",
    ["logits"],
    ", int iters=20, float eps=1e-06, float? floor=None",
    ["out"],
    lambda logits, iters=20, eps=1e-6, floor=None: _C.sinkhorn(logits, iters, eps, floor, None),
    lambda logits, *_: logits.new_empty(logits.shape),
)
_define_with_backward(
    "split_sinkhorn",
    ["mixes", "scale", "bias"],
    ", int n, int iters, float eps",
    ["pre", "post", "mix"],
    _C.split_sinkhorn,
    _fake_split,
)
_define_with_backward(
    "mhc_pre",
    ["x", *_PARAMETERS],
    _OPTIONS,
    _READING,
    lambda *arguments: _C.mhc_pre(*arguments, True),
    _fake_pre,
    ", Tensor? other_grad_x=None",
    # The dispatcher leaves out a last argument that has its default.
    lambda *arguments: _C.mhc_pre_backward(*(*arguments, None)[:12]),
)
_define_with_backward(
    "mhc_post", _UPDATE, "", ["out"], _C.mhc_post, lambda _f, x, *_: x.new_empty(x.shape)
)
_define_with_backward(
    "mhc_post_pre",
    _UPDATE + _PARAMETERS,
    _OPTIONS,
    ["new_x", *_READING],
    lambda *arguments: _C.mhc_post_pre(*arguments, True),
    lambda _f, x, _post, _mix, weight, *_: (x.new_empty(x.shape), *_fake_pre(x, weight)),
)
_define_with_backward(
    "mhc_head",
    ["x", *_PARAMETERS],
    ", float eps, float norm_eps",
    ["out", "saved"],
    lambda *arguments: _C.mhc_head(*arguments, True),
    _fake_head,
)
