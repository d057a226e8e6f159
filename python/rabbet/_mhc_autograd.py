"""How a call of rabbet.mhc that is traced, or needs a gradient, reaches its kernel.

Plain eager training does without the dispatcher in the forward pass. That is quicker, and lets a
wrong option reach the checks in C++.
"""

from typing import Any

import torch
from torch import Tensor

from rabbet import _C, _torch_ops
from rabbet._torch_library import ops
from rabbet._torch_library.mhc import OPERATORS


def _check_tensors(name: str, arrays: tuple[Any, ...]) -> None:
    op = f"rabbet.mhc.{name.removeprefix('mhc_')}"
    for index, array in enumerate(arrays):
        if not isinstance(array, Tensor):
            raise TypeError(
                f"{op}: {OPERATORS[name].inputs[index]} is of type {type(array).__name__}; "
                "expected a tensor, since PyTorch records this call."
            )
    _torch_ops.refuse_tangents(op, arrays)


def call(name: str, arrays: tuple[Any, ...], *options: Any) -> Any:
    """The results of `torch.ops.rabbet.NAME`, for a call that is traced or needs a gradient."""
    _check_tensors(name, arrays)
    if torch.compiler.is_dynamo_compiling() or any(_C.needs_dispatcher(a, False) for a in arrays):
        return getattr(ops, name)(*arrays, *options)
    if name == "mhc_pre" and arrays[0].requires_grad:
        return _pre_lending_streams(*arrays, *options)
    if name in ("mhc_post", "mhc_post_pre"):
        f, x, post, mix, *parameters = arrays
        arrays = f, _borrow_streams(x, mix), post, mix, *parameters
    apply: Any = _Eager.apply
    return apply(*arrays, *options, OPERATORS[name])


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        *inputs, ctx.operator = arguments
        output = ctx.operator.kernel(*inputs)
        ctx.operator.setup_context(ctx, inputs, output)
        return output

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> Any:
        return ctx.operator.backward(ctx, *incoming)


# `pre` and `post` both read x, and for autograd to add their two gradients would take a quarter of
# the layer's memory traffic. So `pre` also returns a view of x, and leaves it on `mix`. A `post`
# that gets this `mix` and the same x reads the view, which makes its gradient of x an input of
# `pre`'s backward kernel. That kernel has to wait for the gradient of `mix` in any case.


class _Pre(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        x, weight, bias, scale, *ctx.options = inputs
        u, post, mix, saved = _C.mhc_pre(*inputs, True)
        ctx.save_for_backward(saved, x, weight, bias, scale)
        ctx.shapes = u.shape, post.shape, mix.shape
        # Zeros for a view that nobody read would be as large as x.
        ctx.set_materialize_grads(False)
        return u, post, mix, x.view_as(x)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, x, *parameters = ctx.saved_tensors
        grads = [
            like.new_zeros(shape) if grad is None else grad
            for grad, like, shape in zip(incoming[:3], (x, saved, saved), ctx.shapes, strict=True)
        ]
        outgoing = ops.mhc_pre_backward(*grads, saved, x, *parameters, *ctx.options, incoming[3])
        return *outgoing, *[None] * len(ctx.options)


def _pre_lending_streams(x: Tensor, *others: Any) -> tuple[Tensor, Tensor, Tensor, None]:
    apply: Any = _Pre.apply
    u, post, mix, view = apply(x, *others)
    mix._rabbet_streams = x, x._version, view
    return u, post, mix, None


def _borrow_streams(x: Tensor, mix: Tensor) -> Tensor:
    """`pre`'s view of `x` if it still stands for `x`, and otherwise `x`."""
    lender, version, view = vars(mix).pop("_rabbet_streams", (None, None, x))
    unchanged = lender is x and version == x._version and x.requires_grad and view.is_set_to(x)
    return view if unchanged and view.grad_fn is mix.grad_fn else x
