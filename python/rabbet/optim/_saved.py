"""State dicts and pickles: their format's number, and fitting saved state to its parameter."""

import dataclasses
import numbers
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rabbet._core import arrays as _arrays
from rabbet.optim._wrappers import local

State = dict[str, Any]

_FORMAT_KEY = "rabbet_format"
FORMAT = {_FORMAT_KEY: 1}
"""Part of a pickle's state. What lacks it, as all of torch's do, has format 1."""


def with_format(state_dict: dict[str, Any]) -> dict[str, Any]:
    """The number is an attribute, as in a module's state dict, so that the keys stay torch's."""
    marked = OrderedDict(state_dict)
    vars(marked)["_metadata"] = dict(FORMAT)
    return marked


def check_format(op: str, marks: Mapping[str, Any]) -> None:
    found, newest = marks.get(_FORMAT_KEY, 1), FORMAT[_FORMAT_KEY]
    if found not in range(1, newest + 1):
        raise ValueError(
            f"{op}: the saved optimizer has format {found!r}, from a later rabbet; "
            f"expected at most {newest}."
        )


@dataclasses.dataclass(frozen=True)
class Hidden:
    """Hides a parameter's state from `load_state_dict`, which would cast it to its dtype."""

    state: State


def hide_state(_optimizer: object, state_dict: dict[str, Any]) -> dict[str, Any]:
    ids = {index for group in state_dict["param_groups"] for index in group["params"]}
    state = {key: Hidden(own) if key in ids else own for key, own in state_dict["state"].items()}
    return state_dict | {"state": state}


def copy_like(param: Tensor, values: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy of `values` with the parameter's device, layout and placement."""
    if _arrays.is_dtensor(param) or _arrays.is_dtensor(values):
        from rabbet.foreach import _shards

        values = _shards.placed_like(values, param)
    copy = torch.empty_like(param, dtype=dtype)
    local(copy).copy_(local(values))
    return copy


@torch.no_grad()
def fit(
    op: str,
    index: int,
    param: Tensor,
    saved: State,
    dtypes: dict[str, torch.dtype],
    together: tuple[str, ...],
) -> State:
    """A copy of one parameter's saved state, on its device and in its layout.

    `dtypes` names the tensors of the parameter's shape that are kept. The state must have all the
    keys of `together`, or none.
    """

    def refuse(name: str, found: str, expected: object) -> ValueError:
        return ValueError(f"{op}: {name} of parameter {index} {found}; expected {expected}.")

    if not isinstance(saved, dict):
        raise refuse("the state", f"is of type {type(saved).__name__}", "a dict")
    own: State = {}
    for name, value in saved.items():
        if name == "step":
            # torch may keep it on the host or as a number; ours counts on the device.
            if not isinstance(value, Tensor | numbers.Real):
                raise refuse(name, f"is {value!r}", "a number")
            step = torch.as_tensor(value, device=param.device)
            if step.numel() != 1:
                raise refuse(name, f"has shape {tuple(step.shape)}", "one element")
            own[name] = step.to(torch.float32, copy=True).reshape(())
        elif name in dtypes and value is not None:
            if not isinstance(value, Tensor):
                raise refuse(name, f"is of type {type(value).__name__}", "a tensor")
            if value.shape != param.shape:
                raise refuse(name, f"has shape {tuple(value.shape)}", tuple(param.shape))
            dtype = dtypes[name]
            if (value.is_complex(), value.is_floating_point()) != (
                dtype.is_complex,
                dtype.is_floating_point,
            ):
                raise refuse(name, f"has dtype {value.dtype}", dtype)
            own[name] = copy_like(param, value, dtype)
        elif name not in (*dtypes, "ema", "master"):
            own[name] = value
    missing = [name for name in together if name not in own]
    if 0 < len(missing) < len(together):
        raise refuse(missing[0], "is missing", "it beside the rest of the state")
    return own
