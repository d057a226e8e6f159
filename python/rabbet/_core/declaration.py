"""`@operator`, the one declaration of an operator.

The decorated function hands its arguments to C++, and that is all that a plain call runs. From its
signature and the decorator's options follow the schema and the fake of `torch.ops.rabbet`, the
choice of path, `out=`, the gradient and the reference page. `rabbet._torch` does that work.
"""

import dataclasses
import functools
import inspect
import linecache
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar, cast

from rabbet import _C  # noqa: F401 - for _ENTRY
from rabbet._core import torch_link
from rabbet._core.parameters import OVERLOADS, Parameter
from rabbet._core.results import Describe

_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True)
class Gradient:
    """How an operator is differentiated, in reverse mode.

    `backward` returns a gradient, or None, for each argument in `of`. Its parameters are filled by
    name, and only what they name is kept for it:

    | name | value |
    |---|---|
    | `grad_R` | the gradient of the result R |
    | `A`, or else `R` | the argument A, or the result R |
    | `A_shape` | the argument's shape, without keeping the argument |
    | `for_A` | whether the argument's gradient is wanted |
    | `other_grad_A` | a gradient to add to the argument's (see `lends`), or None |
    """

    backward: Callable[..., Any]
    of: tuple[str, ...]

    keeps: Mapping[str, Describe] = dataclasses.field(default_factory=dict)
    """Further results that only `backward` reads. The PyTorch operator returns them last."""
    forward: Callable[..., Any] | None = None
    """With `keeps`: takes the arguments by position, and returns those results too."""

    lends: tuple[str, str] | None = None
    """An argument and a result. A later call that `borrows` with both hands its gradient of the
    argument to this one's `backward`, which spares autograd a pass to add the two."""
    borrows: tuple[str, str] | None = None
    """The two arguments that another operator `lends`."""

    allows_constants: bool = False
    """Whether a call that autograd records may also have arrays that are not tensors."""
    allows_create_graph: bool = True
    """If so, a second derivative is refused only once it is taken."""


@dataclasses.dataclass(eq=False)
class Operator:
    function: Callable[..., Any]
    name: str
    """In `torch.ops.rabbet`."""
    label: str
    """In messages."""
    results: Mapping[str, Describe]
    gradient: Gradient | None
    is_backward: bool
    schema_defaults: bool
    traceable: bool

    def __post_init__(self) -> None:
        self.signature = inspect.signature(self.function)
        self.has_out = "out" in self.signature.parameters
        self.parameters = tuple(
            Parameter.read(p) for name, p in self.signature.parameters.items() if name != "out"
        )
        """Those of the schema. Below, `values` are the arguments for these, in their order."""
        self.names = tuple(p.name for p in self.parameters)
        self.overloaded = next((p for p in self.parameters if len(p.types) > 1), None)
        self.mutates = self.name.endswith("_")
        self.all_results = {**self.results, **(self.gradient.keeps if self.gradient else {})}
        self.is_differentiable = self.gradient is not None or self.is_backward

        # A call looks only at these places, which keeps it quick to run and for Dynamo to trace.
        places = [*enumerate(self.parameters)]
        self.array_places = tuple(i for i, p in places if p.types[0].startswith("Tensor"))
        self.number_places = tuple(i for i, p in places if p.number_dtype)
        self.dtype_places = tuple(i for i, p in places if p.types[0] == "ScalarType")

    def schemas(self) -> list[str]:
        """One for each overload."""
        kinds = self.signature.return_annotation.split(", ")
        optional = {name for name, kind in zip(self.results, kinds, strict=False) if "None" in kind}
        results = [f"Tensor{'?' * (name in optional)}" for name in self.all_results]
        returned = results[0] if len(results) == 1 else f"({', '.join(results)})"
        schemas = []
        for choice in self.overloaded.types if self.overloaded else [""]:
            types = [choice if p is self.overloaded else p.types[0] for p in self.parameters]
            if self.mutates:
                types[0] = types[0].replace("Tensor", "Tensor(a!)")
            listed = ", ".join(
                p.in_schema(kind, with_default=self.schema_defaults)
                for p, kind in zip(self.parameters, types, strict=True)
            )
            overload = choice and f".{OVERLOADS[choice]}"
            schemas.append(f"{self.name}{overload}({listed}) -> {returned}")
        return schemas

    def run(self, values: Sequence[Any], out: Any = None) -> Any:
        """The direct call."""
        arguments = dict(zip(self.names, values, strict=True))
        return self.function(**arguments) if out is None else self.function(**arguments, out=out)

    def run_keeping(self, *values: Any) -> Any:
        """The same with the results of `Gradient.keeps`, as the PyTorch operator returns them."""
        forward = self.gradient and self.gradient.forward
        return forward(*values) if forward else self.run(values)


OPERATORS: list[Operator] = []


def operator(
    results: Mapping[str, Describe] | None = None,
    *,
    name: str = "{}",
    label: str | None = None,
    gradient: Gradient | None = None,
    is_backward: bool = False,
    schema_defaults: bool = True,
    traceable: bool = True,
) -> Callable[[_Function], _Function]:
    """Declare a function as an operator. `rabbet._core.parameters` lists its annotations.

    A function whose name ends in an underscore writes to its first argument. A parameter `out` is
    left out of the schema, and filled afterwards on every path but the direct one.

    Args:
        results: A name and a description for each.
        name: In `torch.ops.rabbet`, where `{}` is the function's. It is private if it starts with
            an underscore; otherwise its schema can never change.
        label: The name in messages, within the family; the function's by default.
        gradient: Without one, a call that would lose a gradient gives a warning.
        is_backward: It is another's `Gradient.backward`, so its own derivative is an error.
        schema_defaults: False for the schemas that were released without their defaults.
        traceable: False for an operator that waits for the device and returns numbers too. It is
            not in `torch.ops.rabbet`, and breaks a compiled graph.
    """

    def declare(function: _Function) -> _Function:
        family = ".".join(function.__module__.split(".")[:2])
        declared = Operator(
            function,
            name.format(function.__name__),
            f"{family}.{label or function.__name__}",
            results or {},
            gradient,
            is_backward,
            schema_defaults,
            traceable,
        )
        OPERATORS.append(declared)
        torch_link.register(declared)
        return cast(_Function, _choosing_the_path(declared))

    return declare


# What a caller gets in place of the declared function. It is written out for each signature, as
# dataclasses writes an __init__. Going through *args and **kwargs instead would add a twentieth to
# the host's time for a call, and make Dynamo many times slower to trace it.
_ENTRY = """\
def make(_declared, _function):
    def {name}{signature}:
        {listing}
        if torch_link.is_compiling():
            return torch_link.trace(_declared, ({values}), {out})
        if _needs := _C.torch_needs({arrays}, {out}):
            return torch_link.call(_declared, _needs, ({values}), {out})
        return _function({arguments})
    return {name}
"""


def _choosing_the_path(declared: Operator) -> Callable[..., Any]:
    function, every = declared.function, declared.signature.parameters.values()
    lists = [p.name for p in declared.parameters if "Tensor[]" in p.types]
    source = _ENTRY.format(
        name=function.__name__,
        signature=inspect.Signature([inspect.Parameter(p.name, p.kind) for p in every]),
        listing="; ".join(f"{name} = _listed({name})" for name in lists),
        values="".join(f"{name}, " for name in declared.names),
        arrays=", ".join(declared.names[place] for place in declared.array_places),
        out="out" if declared.has_out else None,
        arguments=", ".join(
            f"{p.name}={p.name}" if p.kind is p.KEYWORD_ONLY else p.name for p in every
        ),
    )
    # Tracebacks and debuggers find the source under this name.
    file = f"<rabbet entry of {declared.name}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    made: dict[str, Any] = {}
    exec(compile(source, file, "exec"), globals(), made)
    entry = functools.wraps(function)(made["make"](declared, function))
    vars(entry)["_operator"] = declared
    for defaults in ("__defaults__", "__kwdefaults__"):
        setattr(entry, defaults, getattr(function, defaults))
    return entry


def declaration_of(function: Callable[..., Any]) -> Operator | None:
    return cast(Operator | None, getattr(function, "_operator", None))


_AS_THEY_ARE = (list, tuple, float, int)


def _listed(arrays: Any) -> Any:
    """An iterable of arrays as a list. Anything else stays, for C++ to accept or refuse."""
    if isinstance(arrays, _AS_THEY_ARE) or hasattr(arrays, "__dlpack__"):
        return arrays
    return list(arrays) if isinstance(arrays, Iterable) else arrays
