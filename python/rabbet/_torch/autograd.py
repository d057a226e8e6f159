"""The one autograd path: what a call keeps, and how its `Gradient.backward` is called.

PyTorch enters it by three doors. An operator's registration calls `keep` and `backward` itself.
Plain eager training goes through `record`, which is quicker than the dispatcher and lets a wrong
option reach the checks in C++. torch.func needs a Function of another form, `record_transformed`.
"""

import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rabbet import _C
from rabbet._core import torch_link
from rabbet._core.declaration import Gradient, Operator, declaration_of
from rabbet._torch import private


class _Needs:
    """What the parameters of an operator's `Gradient.backward` name, by place."""

    def __init__(self, operator: Operator, gradient: Gradient) -> None:
        self.gradient = gradient
        self.names = tuple(inspect.signature(gradient.backward).parameters)
        results = [*operator.all_results]
        # Places count on from the arguments through the results. An argument hides a result.
        places = {name: len(operator.names) + i for i, name in enumerate(results)}
        places |= {name: i for i, name in enumerate(operator.names)}
        self.kept = {name: places[name] for name in self.names if name in places}
        self.inputs = {name: places[name] for name in gradient.of}
        self.grads = {f"grad_{r}": i for i, r in enumerate(results) if f"grad_{r}" in self.names}


_NEEDS: dict[Operator, _Needs] = {}


def _needs_of(operator: Operator) -> _Needs:
    """Dynamo may trace a backward pass, and would warn the user of a functools.cache here."""
    if operator not in _NEEDS:
        assert operator.gradient is not None
        _NEEDS[operator] = _Needs(operator, operator.gradient)
    return _NEEDS[operator]


def keep(operator: Operator, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    if operator.is_backward:
        return
    needs = _needs_of(operator)
    outputs = output if isinstance(output, tuple) else (output,)
    values = (*inputs, *outputs)
    kept = [values[place] for place in needs.kept.values()]
    ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in kept))
    ctx.others = [None if isinstance(value, Tensor) else value for value in kept]
    ctx.shapes = {name: getattr(inputs[i], "shape", None) for name, i in needs.inputs.items()}
    # Zeros for the gradient of every result, read or not, could be as large as the inputs.
    ctx.set_materialize_grads(False)
    ctx.zeros, constant = {}, []
    for place, result in enumerate(outputs[: len(operator.all_results)]):
        if isinstance(result, Tensor) and place in needs.grads.values():
            ctx.zeros[place] = result.shape, result.dtype, result.device
        elif isinstance(result, Tensor):
            constant.append(result)
    ctx.mark_non_differentiable(*constant)


def backward(operator: Operator, ctx: Any, *grads: Any, first: int = 0) -> tuple[Any, ...]:
    """A gradient or None for each input, of which `first` stand before the operator's own."""
    if operator.is_backward:
        raise NotImplementedError(f"{operator.label}: there is no second derivative.")
    needs = _needs_of(operator)
    wanted = ctx.needs_input_grad[first:]
    pairs = zip(needs.kept, ctx.saved_tensors, ctx.others, strict=True)
    given = {name: other if tensor is None else tensor for name, tensor, other in pairs}
    for name, place in needs.grads.items():
        given[name] = grads[place]
        if grads[place] is None and place in ctx.zeros:
            shape, dtype, device = ctx.zeros[place]
            given[name] = torch.zeros(shape, dtype=dtype, device=device)
    for name, place in needs.inputs.items():
        # The dispatcher leaves out last arguments that have their defaults.
        given[f"for_{name}"] = place < len(wanted) and wanted[place]
        given[f"{name}_shape"] = ctx.shapes[name]
    if lends := needs.gradient.lends:
        given[f"other_grad_{lends[0]}"] = (
            grads[-1] if len(grads) > len(operator.all_results) else None
        )

    computed = _call_backward(needs.gradient.backward, tuple(given[name] for name in needs.names))
    outgoing: list[Any] = [None] * len(wanted)
    for name, grad in zip(
        needs.inputs, computed if len(needs.inputs) > 1 else [computed], strict=True
    ):
        if given[f"for_{name}"]:
            shape = ctx.shapes[name]
            outgoing[needs.inputs[name]] = grad if grad.shape == shape else grad.reshape(shape)
    return (None,) * first + tuple(outgoing)


def _call_backward(function: Callable[..., Any], values: tuple[Any, ...]) -> Any:
    """An operator goes through the dispatcher, so that a profile shows it by name."""
    if (declared := declaration_of(function)) is None:
        return function(*values)
    if torch_link.is_compiling():
        return torch_link.trace(declared, values, None)
    return torch_link.call(declared, _C.torch_needs(*values) | _C.NEEDS_DISPATCHER, values, None)


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operator: Operator, lent: Tensor | None, *values: Any) -> Any:
        ctx.operator = operator
        output = operator.run_keeping(*values)
        keep(operator, ctx, values, output)
        return output if lent is None else (*output, lent.view_as(lent))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        gradient = ctx.operator.gradient
        if torch.is_grad_enabled() and gradient and not gradient.allows_create_graph:
            raise NotImplementedError(
                f"{ctx.operator.label}: there are no second derivatives; "
                "expected create_graph=False."
            )
        return backward(ctx.operator, ctx, *grads, first=2)


# In an mHC layer `pre` and `post` both read x, and for autograd to add their two gradients would
# take a quarter of the layer's memory traffic. So a lender also returns a view of x, which is noted
# here under one of its results. A borrower that gets this result and the same x reads the view, and
# its gradient of x thus becomes an input of the lender's backward kernel. That kernel has to wait
# for the gradient of the result in any case.
_LOANS: dict[int, tuple[Any, ...]] = {}


def _lend(x: Tensor, view: Tensor, result: Tensor) -> None:
    """The note is not kept on the result itself, where pickling that would take x along."""
    key = id(result)
    forget = weakref.ref(result, lambda _: _LOANS.pop(key, None))
    _LOANS[key] = x, private.version_of(x), view, forget


def _borrow(x: Tensor, result: Tensor) -> Tensor:
    """The lender's view of `x` if it still stands for `x`, and otherwise `x`."""
    lent, version, view, _ = _LOANS.pop(id(result), (None, None, x, None))
    unchanged = lent is x and version == private.version_of(x) and view.is_set_to(x)
    return view if unchanged and x.requires_grad and view.grad_fn is result.grad_fn else x


def record(operator: Operator, values: tuple[Any, ...]) -> Any:
    """Run an eager call on plain tensors, as a node of the autograd graph."""
    apply: Any = _Recorded.apply
    gradient = operator.gradient
    if gradient and gradient.borrows:
        place, other = map(operator.names.index, gradient.borrows)
        values = *values[:place], _borrow(values[place], values[other]), *values[place + 1 :]
    if gradient and gradient.lends:
        x = values[operator.names.index(gradient.lends[0])]
        if isinstance(x, Tensor) and x.requires_grad:
            *output, view = apply(operator, x, *values)
            _lend(x, view, output[[*operator.results].index(gradient.lends[1])])
            return tuple(output)
    return apply(operator, None, *values)


class _Transformed(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(operator: Operator, dispatch: Callable[..., Any] | None, *values: Any) -> Any:
        return dispatch(values) if dispatch else operator.run_keeping(*values)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.operator = inputs[0]
        keep(ctx.operator, ctx, inputs[2:], output)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return backward(ctx.operator, ctx, *grads, first=2)


def record_transformed(
    operator: Operator, dispatch: Callable[..., Any] | None, values: tuple[Any, ...]
) -> Any:
    """The same under torch.func. Without `dispatch`, the call is direct."""
    apply: Any = _Transformed.apply
    return apply(operator, dispatch, *values)
