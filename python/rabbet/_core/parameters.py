"""What the annotation of an operator's parameter means.

Annotations are read as text, so a file of operators starts with `from __future__ import
annotations`, and spells them with the names below, `int`, `float`, `bool`, `str` and `None`.
"""

import dataclasses
import inspect
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from rabbet._core.arrays import Array, DTypeLike

__all__ = ["Array", "Arrays", "DTypeLike", "Number", "Numbers", "Real", "Reals", "Size", "Sizes"]

Arrays: TypeAlias = Iterable[Array]
Size: TypeAlias = int
"""An integer that may follow from a shape, and so be symbolic under `torch.compile`."""
Sizes: TypeAlias = Sequence[int]
Number: TypeAlias = complex
Numbers: TypeAlias = Sequence[complex]
Real: TypeAlias = float
Reals: TypeAlias = Sequence[float]

_SCHEMA_TYPES = {
    "Array": "Tensor",
    "Arrays": "Tensor[]",
    "DTypeLike": "ScalarType",
    "Size": "SymInt",
    "Sizes": "SymInt[]",
    "Number": "Scalar",
    "Real": "Scalar",
    "Numbers": "Scalar[]",
    "Reals": "Scalar[]",
    **{name: name for name in ("int", "float", "bool", "str")},
    "Any": "Any",  # Only for an operator that is not traceable, and so has no schema.
}

# For `Array | float` and the like: a schema has one type, so the number becomes such a tensor.
_NUMBER_DTYPES = {"float": "float32", "int": "int32", "Size": "int64"}

OVERLOADS = {"Tensor[]": "List", "Tensor": "Tensor", "Scalar": "Scalar", "Scalar[]": "ScalarList"}
"""Any other union gives an overload for each member, named as those of `torch._foreach_*` are.

A one-element tensor also converts to a Scalar, so the overloads for tensors must come first.
"""


@dataclasses.dataclass(frozen=True)
class Parameter:
    name: str
    types: tuple[str, ...]
    """As a schema spells them; one for each overload."""
    optional: bool
    number_dtype: str | None
    default: Any

    @classmethod
    def read(cls, parameter: inspect.Parameter) -> "Parameter":
        members = parameter.annotation.split(" | ")
        kinds = [member for member in members if member != "None"]
        number_dtype = _NUMBER_DTYPES.get(kinds[-1]) if kinds[0] == "Array" else None
        types = [_SCHEMA_TYPES[kind] for kind in (kinds[:1] if number_dtype else kinds)]
        if len(types) > 1:
            types.sort(key=list(OVERLOADS).index)
        return cls(
            parameter.name,
            tuple(types),
            "None" in members,
            number_dtype,
            parameter.default,
        )

    def in_schema(self, schema_type: str, *, with_default: bool) -> str:
        text = f"{schema_type}{'?' * self.optional} {self.name}"
        if self.default is inspect.Parameter.empty or not with_default:
            return text
        if self.default is not None and schema_type == "float":
            return f"{text}={float(self.default)}"
        return f'{text}="{self.default}"' if schema_type == "str" else f"{text}={self.default}"
