"""Writes docs/reference.md from the public functions' declarations and docstrings."""

import ast
import collections
import importlib
import inspect
import pathlib
import pkgutil
import re
import textwrap
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import rabbet
from rabbet._core.declaration import OPERATORS, Operator, declaration_of

PAGE = pathlib.Path(__file__).resolve().parent.parent / "docs" / "reference.md"
WIDTH = 100
# After an empty line: perhaps a title, and then indented entries with deeper later lines.
SECTION = re.compile(
    r"(?<=\n)\n(?:(?P<title>Args|Attributes|Returns|Raises):\n)?"
    r"(?P<body>(?:    \S.*\n(?:     .*\n)*)+)"
)
INTRODUCTION = """\
# Reference

<!-- `make reference` writes this page from the declarations and docstrings. -->

Every public name of the Python package. [Usage](usage.md) has the rules that hold for all of them,
and the headers in `include/rabbet/` are the reference for C++.

| annotation | accepts |
|---|---|
| `Array` | a NumPy, PyTorch or CuPy array, or another with `__dlpack__` |
| `Arrays` | a list or other iterable of those |
| `DTypeLike` | a PyTorch dtype, a NumPy dtype, or a name such as `"bfloat16"` |
| `Size` | an integer, which may be symbolic under `torch.compile` |
| `Real`, `Reals`; `Number`, `Numbers` | a real number, a list of them; the same, or complex |
"""


def modules() -> list[ModuleType]:
    names = [each.name for each in pkgutil.iter_modules(rabbet.__path__) if each.name[0] != "_"]
    return [rabbet, *(importlib.import_module(f"rabbet.{name}") for name in sorted(names))]


def prose(docstring: str | None) -> str:
    """A docstring as Markdown: its sections become paragraphs, and their entries a list."""

    def section(found: re.Match[str]) -> str:
        title, body = found["title"], textwrap.dedent(found["body"]).strip()
        if title in ("Returns", "Raises"):
            return f"\n{title}: {body}\n"
        entries = re.sub(r"^(\w+): ", r"- `\1`: ", body, flags=re.MULTILINE)
        heading = "Attributes:\n\n" if title == "Attributes" else ""
        return f"\n{heading}{entries.replace(chr(10) + '    ', chr(10) + '  ')}\n"

    parts = re.split(r"(```.*?```)", inspect.cleandoc(docstring or "") + "\n", flags=re.DOTALL)
    parts[::2] = [SECTION.sub(section, part) for part in parts[::2]]
    return "".join(parts).strip()


def signature(name: str, function: Any) -> str:
    """As the source spells it, so that the page does not depend on any package's version."""
    source = textwrap.dedent(inspect.getsource(inspect.unwrap(function)))
    definition = ast.parse(source).body[0]
    assert isinstance(definition, ast.FunctionDef)
    definition.args.args = [a for a in definition.args.args if a.arg not in ("self", "cls")]
    returned = definition.returns and function.__name__ != "__init__"
    text = f"{name}({ast.unparse(definition.args)})"
    text += f" -> {ast.unparse(definition.returns)}" if returned and definition.returns else ""
    # Some modules import the names in their annotations under private ones.
    text = re.sub(r"(?<![\w.])_(?=\w)", "", text)
    lines = [""]
    for part in re.split(r"(?<=, )(?=\*|\w+:)", text):
        if len(lines[-1] + part) > WIDTH:
            lines.append("    ")
        lines[-1] += part
    return "\n".join(line.rstrip() for line in lines)


def in_pytorch(operators: list[Operator]) -> Iterator[str]:
    schemas = [schema for each in operators for schema in each.schemas()]
    yield "In `torch.ops.rabbet`:"
    yield "\n".join(["```text", *schemas, "```"])
    gradient = next((each.gradient for each in operators if each.gradient), None)
    if gradient is None:
        yield "It has no gradient."
        return
    sentences = [f"It has a gradient for {', '.join(f'`{name}`' for name in gradient.of)}."]
    sentences += [
        f"The last result, `{name}`, is for the backward operator." for name in gradient.keeps
    ]
    yield " ".join(sentences)


def describe_function(name: str, function: Any, level: int) -> Iterator[str]:
    yield f"{'#' * level} `{name.removeprefix('rabbet.')}`"
    yield f"```text\n{signature(name.rpartition('.')[2], function)}\n```"
    yield prose(function.__doc__)
    operators = [each for each in OPERATORS if each.label == name and each.name[0] != "_"]
    if operators:
        yield from in_pytorch(sorted(operators, key=lambda each: each.is_backward))


def alike(module: ModuleType) -> list[str]:
    """The names of a module's many operators that differ only in a docstring of one line."""
    groups = collections.defaultdict(list)
    for name in sorted(module.__all__):
        function = getattr(module, name)
        if declaration_of(function) and "\n" not in function.__doc__:
            groups[signature("", function)].append(name)
    return next((names for names in groups.values() if len(names) > 10), [])


def describe_alike(module: ModuleType, names: list[str]) -> Iterator[str]:
    """They share one entry, with a table."""
    first = getattr(module, names[0])
    entry = describe_function(f"{module.__name__}.{names[0]}", first, 3)
    heading, call, _, *rest = (block.replace(names[0], "NAME") for block in entry)
    rows = [f"| `{name}` | {getattr(module, name).__doc__} |" for name in names]
    yield from (heading, call, "\n".join(["| NAME | meaning |", "|---|---|", *rows]), *rest)


def describe_class(name: str, kind: type) -> Iterator[str]:
    ours = [base for base in kind.__mro__ if base.__module__.startswith("rabbet")]
    members = {key: value for base in reversed(ours) for key, value in vars(base).items()}
    yield f"### `{name.removeprefix('rabbet.')}`"
    if hasattr(kind, "_fields"):
        yield f"```text\n{kind.__name__}({', '.join(kind._fields)})\n```"
    elif "__init__" in members and len(inspect.signature(members["__init__"]).parameters) > 1:
        yield f"```text\n{signature(kind.__name__, members['__init__'])}\n```"
    yield prose(kind.__doc__)
    public = {k: v for k, v in sorted(members.items()) if k[0] != "_" or k == "__matmul__"}
    properties = {k: v for k, v in public.items() if isinstance(v, property) and v.__doc__}
    yield "\n".join(f"- `{k}`: {' '.join(prose(v.__doc__).split())}" for k, v in properties.items())
    for key, value in public.items():
        method = getattr(value, "__func__", value)
        if inspect.isfunction(method) and method.__doc__:
            yield from describe_function(f"{name}.{key}", method, 4)


def render() -> str:
    blocks = [INTRODUCTION.strip()]
    for module in modules():
        blocks += [f"## `{module.__name__}`", prose(module.__doc__)]
        in_table = alike(module)
        for name in sorted({*module.__all__} - {*in_table}):
            value, full_name = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(value):
                blocks += describe_class(full_name, value)
            elif inspect.isfunction(value):
                blocks += describe_function(full_name, value, 3)
        if in_table:
            blocks += describe_alike(module, in_table)
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
