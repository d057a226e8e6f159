"""Which arguments a function must accept, as its documentation has it. It must refuse all others.

This is the tests' oracle for wrong input, so it never calls rabbet. Each argument has a rule, which
is one or more of these forms with " | " between them:

    None, 'big', 2, inf    that value
    any                    a flag, which is anything that has a truth value
    int 1..64, real 0..    a number in the range; either end, or the range, may be left out
    dtype, BsrMatrix       a value of that kind
    float32/x[..., n, n]   an array, by its dtypes and shape; `[one]` is any shape of one element
    list of FORM           a list or tuple, as long as the call's other lists

A dtype is a name, a kind from KINDS, or an argument whose dtype it shares. In a shape, `...` and a
new name stand for any sizes, and for the same ones in later rules. Anything else is a Python
expression of those names and the arguments, and so is `where`, which must be true.
"""

import math
import re

import numpy as np

KINDS = {"float": "f", "complex": "c", "signed": "i", "integer": "iu"}


class Contract:
    def __init__(self, where="True", **rules):
        self.where, self.rules = where, rules

    def allows(self, arguments):
        assert set(arguments) - {"self"} == set(self.rules), "each argument needs one rule"
        names = dict(arguments)
        for name, rule in self.rules.items():
            for form in rule.split(" | "):
                # A form that fails half way must not leave its sizes behind.
                if _matches(form, arguments[name], trial := dict(names)):
                    names = trial
                    break
            else:
                return False
        return bool(eval(self.where, names))


def _matches(form, value, names):
    if form.startswith("list of "):
        return _list_matches(form.removeprefix("list of "), value, names)
    if array := re.fullmatch(r"([\w/]+)\[(.*)\]", form):
        return (
            isinstance(value, np.ndarray)
            and any(_has_dtype(value, dtype, names) for dtype in array[1].split("/"))
            and _has_shape(value, array[2].split(", ") if array[2] else [], names)
        )
    if number := re.fullmatch(r"(int|real)(?: (.*)\.\.(.*))?", form):
        kind, least, most = number.groups()
        if type(value) not in ((int,) if kind == "int" else (int, float)):
            return False
        return (not least or value >= eval(least)) and (not most or value <= eval(most))
    if form == "dtype":
        return isinstance(value, type) or (isinstance(value, str) and value in np.sctypeDict)
    if form in ("any", "BsrMatrix"):
        return form in ("any", type(value).__name__)
    return not isinstance(value, np.ndarray) and value == eval(form, {"inf": math.inf})


def _list_matches(form, value, names):
    """The items at one index of all lists are partners, and share their sizes."""
    if not isinstance(value, list | tuple) or names.setdefault("length", len(value)) != len(value):
        return False
    for index, item in enumerate(value):
        partners = {k: v[index] for k, v in names.items() if type(v) is list and len(v) > index}
        names[index] = partners | names.get(index, {})
        if not _matches(form, item, names[index]):
            return False
    return True


def _has_dtype(array, dtype, names):
    if dtype in KINDS:
        return array.dtype.kind in KINDS[dtype]
    return array.dtype == (getattr(names[dtype], "dtype", None) if dtype in names else dtype)


def _has_shape(array, sizes, names):
    if sizes == ["one"]:
        return array.size == 1
    shape = array.shape
    if sizes[:1] == ["..."]:
        sizes = sizes[1:]
        batch = shape[: max(len(shape) - len(sizes), 0)]
        if names.setdefault("batch", batch) != batch:
            return False
        shape = shape[len(batch) :]
    return len(shape) == len(sizes) and all(
        actual == (names.setdefault(size, actual) if size.isidentifier() else eval(size, names))
        for actual, size in zip(shape, sizes, strict=True)
    )
