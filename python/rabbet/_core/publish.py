"""Makes a family's `__init__.py` its API, with no second list of names to keep up."""

from typing import Any


def publish(namespace: dict[str, Any]) -> None:
    """Set a package's `__all__` to what it has imported from its own files with `*`.

    These functions and classes also take the package as their `__module__`. Pickles and `help` then
    name the package, which leaves the private files free to move.
    """
    namespace["__all__"] = sorted(name for name in namespace if not name.startswith("_"))
    for name in namespace["__all__"]:
        namespace[name].__module__ = namespace["__name__"]
