"""The sizes that a linear layer accepts."""

import numbers


def check_features(op: str, in_features: int, out_features: int, max_in_features: int) -> None:
    for name, size in (("in_features", in_features), ("out_features", out_features)):
        if not isinstance(size, numbers.Integral):
            raise TypeError(f"{op}: {name} is {size!r}; expected an int.")
        if size < 0:
            raise ValueError(f"{op}: {name} is {size}; expected 0 or more.")
    if in_features > max_in_features:
        raise ValueError(f"{op}: in_features is {in_features}; expected at most {max_in_features}.")
