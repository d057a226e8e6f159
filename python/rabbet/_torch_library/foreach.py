"""The operators behind rabbet.foreach."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rabbet import _C
from rabbet._torch_library.registry import define
from rabbet.foreach import _norm as _norms


def _define_in_place(name: str, overload: str, arguments: str, kernel: Callable[..., Any]) -> None:
    schema = f"foreach_{name}{overload and '.'}{overload}(Tensor(a!)[] tensors{arguments}) -> ()"
    define(schema, kernel, lambda *_: None)


def _with_defaults(function: Callable[..., Any], count: int, *defaults: Any) -> Callable[..., Any]:
    """The dispatcher leaves out trailing arguments that equal their defaults."""
    return lambda *given: function(*given, *defaults[len(given) - count :])


def _define_list_operators() -> None:
    numbers = {"Scalar": "Scalar", "ScalarList": "Scalar[]"}
    # A one-element tensor also converts to a Scalar, so the overloads for tensors come first.
    for overload, kind in {"List": "Tensor[]", "Tensor": "Tensor", **numbers}.items():
        for name in ("add_", "sub_"):
            kernel = _with_defaults(getattr(_C, f"foreach_{name}"), 2, 1)
            _define_in_place(name, overload, f", {kind} other, Scalar alpha=1", kernel)
        for name in ("mul_", "div_"):
            _define_in_place(name, overload, f", {kind} other", getattr(_C, f"foreach_{name}"))
    for overload, kind in numbers.items():
        _define_in_place("lerp_", overload, f", Tensor[] ends, {kind} weight", _C.foreach_lerp_)
        for name in ("addcmul_", "addcdiv_"):
            arguments = f", Tensor[] a, Tensor[] b, {kind} value"
            _define_in_place(name, overload, arguments, getattr(_C, f"foreach_{name}"))
    _define_in_place("copy_", "", ", Tensor[] sources", _C.foreach_copy_)
    _define_in_place("zero_", "", "", _C.foreach_zero_)
    _define_in_place("sqrt_", "", "", _C.foreach_sqrt_)
    _define_in_place(
        "clamp_",
        "",
        ", Scalar? min=None, Scalar? max=None",
        _with_defaults(_C.foreach_clamp_, 1, None, None),
    )
    _define_in_place("clip_", "", ", Tensor total_norm, float max_norm", _norms.clip)

    def fake_norm(tensors: list[Tensor], shape: tuple[int, ...]) -> Tensor:
        wide = any(tensor.dtype in (torch.float64, torch.complex128) for tensor in tensors)
        return tensors[0].new_empty(shape, dtype=torch.float64 if wide else torch.float32)

    define(
        "foreach_norm(Tensor[] tensors, float ord=2.) -> Tensor",
        lambda tensors, ord=2.0: _norms.norm(tensors, ord, total=False),
        lambda tensors, *_: fake_norm(tensors, (len(tensors),)),
    )
    define(
        "foreach_total_norm(Tensor[] tensors, float ord=2.) -> Tensor",
        lambda tensors, ord=2.0: _norms.norm(tensors, ord, total=True),
        lambda tensors, *_: fake_norm(tensors, ()),
    )


_define_list_operators()
