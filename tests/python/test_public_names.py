"""public_names.txt lists what programs may rely on. A line may gain defaults, and never goes.

Running this file writes the list anew.
"""

import importlib
import inspect
import pathlib
import pkgutil

import torch

import rabbet

LIST = pathlib.Path(__file__).with_name("public_names.txt")


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([p.replace(annotation=p.empty) for p in parameters])


def describe(name, value):
    if inspect.isroutine(value):
        yield f"{name}{signature(value)}"
    elif inspect.isclass(value):
        yield f"{name}{signature(value)}"
        ours = [base for base in value.__mro__ if base.__module__.startswith("rabbet")]
        for member in sorted({member for base in ours for member in vars(base)}):
            if not member.startswith("_") or member == "__matmul__":
                yield from describe(f"{name}.{member}", getattr(value, member))
    else:
        yield name


def modules():
    names = [each.name for each in pkgutil.iter_modules(rabbet.__path__) if each.name[0] != "_"]
    return [rabbet, *(importlib.import_module(f"rabbet.{name}") for name in sorted(names))]


def listing():
    for module in modules():
        for name in sorted(module.__all__):
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    schemas = map(str, torch._C._jit_get_all_schemas())
    yield from sorted(s for s in schemas if s.startswith("rabbet::") and s[8] != "_")


def test_the_names_and_signatures_are_the_listed_ones():
    assert list(listing()) == LIST.read_text().splitlines()


def test_public_functions_are_annotated_and_documented():
    for module in modules():
        for name in module.__all__:
            value = getattr(module, name)
            assert value.__doc__, name
            if inspect.isfunction(value):
                assert {*inspect.signature(value).parameters, "return"} == {*value.__annotations__}


if __name__ == "__main__":
    LIST.write_text("".join(f"{line}\n" for line in listing()))
