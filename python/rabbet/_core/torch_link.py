"""The places where `rabbet._torch` plugs in once PyTorch has been imported.

Until then no argument can be a tensor, so the defaults here are all that a call needs.
"""

from collections.abc import Callable
from typing import Any

is_compiling: Callable[[], bool] = bool
"""Whether Dynamo is tracing the caller."""

needs_gradient: Callable[[object], bool] = lambda _array: False  # noqa: E731
"""Whether autograd would record a call on this array."""

register: Callable[[Any], None] = lambda _operator: None  # noqa: E731
"""Defines a declared operator in `torch.ops.rabbet`."""

call: Callable[..., Any]
"""Runs an eager call that PyTorch must see."""

trace: Callable[..., Any]
"""Does the same while Dynamo is tracing."""
