"""Warnings that point at the user's own line."""

import sys
import warnings
from types import FrameType

# contextlib's frames lie between a `with` statement and the generator that it enters.
_NOT_THE_USERS = ("rabbet", "torch", "contextlib")


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """The path from the user's call to here varies, and may lead through PyTorch."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_THE_USERS:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
