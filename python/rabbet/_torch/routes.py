"""The one way from a public function into PyTorch, for the calls that PyTorch must see.

| the call | its route |
|---|---|
| is compiled or traced, or has a tensor subclass or a meta tensor | `torch.ops.rabbet` |
| needs a gradient | `autograd.record`, around the direct call |
| is inside torch.func | `autograd.record_transformed`, around `torch.ops.rabbet` |
| would lose a gradient | as without one, and a warning |

Dynamo steps through `trace` for every call in a model, so what that reaches is kept short.
"""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rabbet import _C
from rabbet._core.declaration import Operator
from rabbet._core.parameters import OVERLOADS
from rabbet._torch import autograd, gradients, library, private

Values = tuple[Any, ...]

_NUMBERS = (int, float, complex, np.number)


def trace(operator: Operator, values: Values, out: Any) -> Any:
    tensors, stranger = _find_tensors(operator, values, out)
    in_func_grad = private.in_func_transform() and private.in_func_grad()
    if (
        stranger is not None
        or len(tensors) == 0
        or not operator.traceable
        # Only the eager routes can give torch.func a gradient, or see that a write would spoil one.
        or (in_func_grad and (operator.is_differentiable or operator.mutates))
    ):
        return torch.compiler.disable(_call_eagerly)(operator, values, out)
    if operator.is_differentiable:
        gradients.refuse_tangents(operator.label, *tensors)
    elif torch.is_grad_enabled() or private.may_have_tangents():
        return _call_losing_gradients(operator, values, out, tensors, _call_torch_operator)
    return _deliver(operator, _call_torch_operator(operator, values), out)


def _call_eagerly(operator: Operator, values: Values, out: Any) -> Any:
    needs = _C.torch_needs(*values, out)
    return call(operator, needs, values, out) if needs else operator.run(values, out)


def call(operator: Operator, needs: int, values: Values, out: Any) -> Any:
    """`needs` is what `_C.torch_needs` says of the arguments."""
    tensors, stranger = _find_tensors(operator, values, out)
    dispatched = needs & _C.NEEDS_DISPATCHER and operator.traceable
    # torch.ops takes tensors alone, while C++ takes arrays of several kinds in one call.
    if dispatched and stranger is not None:
        _refuse_if_traced(operator, stranger)
        dispatched = False
    # An `out` of another kind cannot carry a gradient.
    if not operator.is_differentiable or not isinstance(out, Tensor | None):
        run = _dispatch if dispatched else None
        return _call_losing_gradients(operator, values, out, tensors, run)

    if needs & _C.NEEDS_TANGENTS:
        gradients.refuse_tangents(operator.label, *tensors)
    if not dispatched and not needs & (_C.NEEDS_GRADIENT | _C.NEEDS_TRANSFORM):
        return operator.run(values, out)
    if stranger is not None and operator.gradient and not operator.gradient.allows_constants:
        raise _not_a_tensor(operator, stranger)

    if needs & _C.NEEDS_TRANSFORM:
        inner = functools.partial(_dispatch, operator) if dispatched else None
        result = autograd.record_transformed(operator, inner, values)
    elif dispatched:
        result = _dispatch(operator, values)
    else:
        result = autograd.record(operator, values)
    if stranger is not None and not library.tensors_in([result]):
        # The results took the kind of another argument, which autograd cannot follow.
        gradients.warn_if_needed(f"{operator.label} on arrays that are not all tensors", *tensors)
    return _deliver(operator, result, out)


def _call_losing_gradients(
    operator: Operator, values: Values, out: Any, tensors: list[Tensor], dispatch: Any
) -> Any:
    """For a call that can have no gradient. Without `dispatch`, the call is direct."""
    is_tracked = gradients.is_tracked(tensors)
    if is_tracked and operator.mutates:
        gradients.refuse_writes(operator.label, operator.names[0], library.tensors_in(values[:1]))
    if dispatch is None:
        result = operator.run(values, out)
    else:
        result = _deliver(operator, dispatch(operator, values), out)
    if is_tracked and (operator.mutates or library.has_floats(result)):
        gradients.warn_of_no_gradient(operator.label)
    return result


def _find_tensors(operator: Operator, values: Values, out: Any) -> tuple[list[Tensor], str | None]:
    """The call's tensors, and a description of an array of another kind if there is one."""
    tensors, stranger = [], None
    for place in operator.array_places:
        value = values[place]
        if isinstance(value, Tensor):
            tensors.append(value)
        elif value is not None:
            for item in value if isinstance(value, list | tuple) else [value]:
                if isinstance(item, Tensor):
                    tensors.append(item)
                elif not isinstance(item, _NUMBERS) and hasattr(item, "__dlpack__"):
                    stranger = f"{operator.names[place]} is of type {type(item).__name__}"
    if isinstance(out, Tensor):
        tensors.append(out)
    elif out is not None:
        stranger = f"out is of type {type(out).__name__}"
    return tensors, stranger


def _not_a_tensor(operator: Operator, stranger: str) -> TypeError:
    return TypeError(
        f"{operator.label}: {stranger}; expected a tensor, since PyTorch records this call."
    )


def _refuse_if_traced(operator: Operator, stranger: str) -> None:
    """These tracers would not see a direct call, and would take its result for a constant."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    if private.in_jit_trace() or get_proxy_mode() is not None:
        raise _not_a_tensor(operator, stranger)


def _dispatch(operator: Operator, values: Values) -> Any:
    try:
        return _call_torch_operator(operator, values)
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        refusal = error
    # The dispatcher refuses a wrong option in terms of the schema. C++ says what was expected.
    library.check(operator, values)
    raise refusal


def _call_torch_operator(operator: Operator, values: Values) -> Any:
    converted = list(values)
    for place in operator.dtype_places:
        if not isinstance(values[place], torch.dtype):
            converted[place] = library.as_dtype(values[place])
    for place in operator.number_places:
        if values[place] is not None and not isinstance(values[place], Tensor):
            dtype = library.as_dtype(operator.parameters[place].number_dtype)
            converted[place] = library.tensors_in(values)[0].new_full(
                (), values[place], dtype=dtype
            )
    overloads = getattr(torch.ops.rabbet, operator.name)
    if operator.overloaded is None:
        return overloads.default(*converted)
    value = values[operator.names.index(operator.overloaded.name)]
    return getattr(overloads, OVERLOADS[_schema_type(value)])(*converted)


def _schema_type(value: Any) -> str:
    if not isinstance(value, list | tuple):
        return "Tensor" if isinstance(value, Tensor) else "Scalar"
    return "Tensor[]" if value and isinstance(value[0], Tensor) else "Scalar[]"


def _deliver(operator: Operator, result: Any, out: Any) -> Any:
    """What the public function returns, from what the PyTorch operator did."""
    if operator.gradient is not None and operator.gradient.keeps:
        count = len(operator.results)
        result = result[0] if count == 1 else result[:count]
    if out is None:
        return result
    if not isinstance(result, Tensor):
        raise _not_a_tensor(operator, f"{operator.names[0]} is of type {type(result).__name__}")
    if out.dtype != result.dtype:
        raise TypeError(f"{operator.label}: out has dtype {out.dtype}; expected {result.dtype}.")
    if out.shape != result.shape or out.device != result.device:
        raise ValueError(
            f"{operator.label}: out has shape {tuple(out.shape)} on {out.device}; "
            f"expected {tuple(result.shape)} on {result.device}."
        )
    return out.copy_(result)
