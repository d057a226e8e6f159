"""Writes src/ops/foreach/series.h, the polynomials behind the elementary functions.

Each interpolates its function at Chebyshev points, which is nearly the best that a polynomial of
its degree can do. It needs mpmath, which comes with PyTorch.
"""

import dataclasses
import pathlib
import subprocess
from collections.abc import Callable
from typing import Any

import mpmath as mp  # type: ignore[import-untyped, unused-ignore]
import numpy as np

HEADER = pathlib.Path(__file__).resolve().parent.parent / "src" / "ops" / "foreach" / "series.h"
OPENING = """\
// The polynomials behind the elementary functions. tools/fit_series.py writes this file.
#pragma once

#include "ops/foreach/lanes.h"

namespace rabbet::detail::RABBET_TARGET::elementary {
"""


@dataclasses.dataclass(frozen=True)
class Series:
    name: str
    meaning: str
    function: Callable[[Any], Any]
    interval: tuple[float, float]
    slack: float
    """The error allowed, in units of the type's rounding error. It can be large for a series that
    is a small part of its result."""


def odd_tail(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z


def scaled_erfc(t: Any) -> Any:
    x = 3 * (1 + t) / (1 - t)
    return (1 + 2 * x) * mp.exp(x * x) * mp.erfc(x)


def stirling_tail(z: Any) -> Any:
    x = 1 / mp.sqrt(z)
    return x * (mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2)


SERIES = [
    Series("exp", "(e^t - 1 - t) / t^2", lambda t: (mp.expm1(t) - t) / t**2, (-0.35, 0.35), 0.5),
    Series("atanh", "(atanh(x) - x) / x^3 with t = x^2", odd_tail(mp.atanh), (0, 0.0295), 6),
    Series(
        "precise_atanh",
        "(atanh(x) - x - x^3 / 3) / x^5 with t = x^2",
        lambda t: (odd_tail(mp.atanh)(t) - mp.mpf(1) / 3) / t,
        (0, 0.0295),
        0.5,
    ),
    Series("sin", "(sin(x) - x) / x^3 with t = x^2", odd_tail(mp.sin), (0, 0.62), 0.4),
    Series(
        "cos", "(cos(x) - 1) / t with t = x^2", lambda t: (mp.cos(t**0.5) - 1) / t, (0, 0.62), 0.3
    ),
    Series("sinh", "(sinh(x) - x) / x^3 with t = x^2", odd_tail(mp.sinh), (0, 1), 0.3),
    Series("asin", "(asin(x) - x) / x^3 with t = x^2", odd_tail(mp.asin), (0, 0.25), 0.5),
    Series("atan", "(atan(x) - x) / x^3 with t = x^2", odd_tail(mp.atan), (0, 1), 0.3),
    Series(
        "erf", "erf(x) / x - 1 with t = x^2", lambda t: mp.erf(t**0.5) / t**0.5 - 1, (0, 1), 0.3
    ),
    Series(
        "erfc", "(1 + 2x) e^(x^2) erfc(x) with t = (x - 3) / (x + 3)", scaled_erfc, (-1, 0.82), 0.5
    ),
    Series(
        "erf_tail",
        "e^(x^2) erfc(x) with t = 1 / x - 1/2",
        lambda t: mp.exp((t + 0.5) ** -2) * mp.erfc(1 / (t + 0.5)),
        (-0.334, 0.5),
        1,
    ),
    Series("lgamma", "lgamma(2 + t) / t", lambda t: mp.loggamma(2 + t) / t, (-0.5, 0.5), 0.2),
    Series(
        "stirling",
        "x (lgamma(x) - (x - 1/2) ln(x) + x - ln(2 pi) / 2) with t = 1 / x^2",
        stirling_tail,
        (0, 0.024),
        8,
    ),
]


def coefficients(series: Series, dtype: Any) -> str:
    """Those of the lowest degree that is accurate enough, with the constant first."""
    # The functions divide by t, so no point may fall on 0 itself.
    low, high = series.interval[0] + mp.mpf(1e-20), mp.mpf(series.interval[1])
    for count in range(2, 40):
        found, error = mp.chebyfit(series.function, [low, high], count, error=True)
        if error < series.slack * float(np.finfo(dtype).eps) / 2:
            return ", ".join(str(dtype(float(each))) for each in reversed(found))
    raise ValueError(f"no polynomial fits {series.name}")


def definition(series: Series) -> str:
    return f"""
/// {series.meaning}, for t in [{series.interval[0]}, {series.interval[1]}].
template <class V>
RABBET_HOST_DEVICE V {series.name}_series(V t) {{
  if constexpr (kIsSingle<V>) {{
    return polynomial(t, {coefficients(series, np.float32)});
  }} else {{
    return polynomial(t, {coefficients(series, np.float64)});
  }}
}}
"""


if __name__ == "__main__":
    mp.mp.dps = 100
    closing = "\n}  // namespace rabbet::detail::RABBET_TARGET::elementary\n"
    HEADER.write_text(OPENING + "".join(map(definition, SERIES)) + closing)
    subprocess.run(["clang-format", "-i", HEADER], check=True)
