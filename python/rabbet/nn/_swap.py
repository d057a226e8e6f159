"""Gives a module another implementation, and keeps what users and libraries attached to it.

`change_class` does it in place, for a module whose tensors stay. `hand_over` prepares a new module
to take an old one's place. Neither can see into a `forward` that was set on the instance, so
callers first ask `has_own_forward`, and report what they leave alone with `warn_left_alone`.
"""

import copy
import functools
import types
from collections.abc import Collection
from typing import Any

from torch import nn

from rabbet._core.warn import warn

# The tables in which a module lists its children, parameters and buffers.
_MEMBER_TABLES = ("_modules", "_parameters", "_buffers")
# Its tables of hooks, and the flag that says which kind its backward hooks are.
_HOOK_TABLES = tuple(name for name in vars(nn.Module()) if "_hook" in name)


def has_own_forward(module: nn.Module) -> bool:
    """Whether the instance overrides its class's `forward`. accelerate's wrapper does not count."""
    forward = module.forward
    if is_dispatched(module) and isinstance(forward, functools.partial):
        if forward.func.__module__ != "accelerate.hooks":
            return True
        forward = vars(module)["_old_forward"]
    return forward != types.MethodType(type(module).forward, module)


def is_dispatched(module: nn.Module) -> bool:
    """Whether accelerate wraps the module's `forward`, to move its inputs or fetch its weights."""
    return "_old_forward" in vars(module)


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def refresh_weights(module: nn.Module) -> None:
    """Recompute a pruned or normalised weight, which is otherwise as old as the last call."""
    for hook in module._forward_pre_hooks.values():
        if _computes_weights(hook):
            hook(module, ())


def change_class(module: nn.Module, kind: type[nn.Module]) -> None:
    module.__class__ = kind
    _rebind_forward(module)


def hand_over(old: nn.Module, new: nn.Module) -> None:
    """Give `new` the hooks, mode, attributes and extra members of `old`, which stays usable.

    `new` already holds the final weight and bias, so what computed them in `old` stays behind.
    """
    for name in _HOOK_TABLES:
        # A handle refers to the table that holds its hook, so it is the table itself that moves.
        hooks = vars(new)[name] = vars(old)[name]
        vars(old)[name] = copy.copy(hooks)
        for key, hook in list(hooks.items()) if isinstance(hooks, dict) else ():
            if _computes_weights(hook):
                del hooks[key]
            elif getattr(hook, "with_module", False):
                # PyTorch binds this kind of hook to its module.
                hooks[key] = type(hook)(hook.hook, new)

    def is_extra(name: str) -> bool:
        makes_weights = name.startswith(("weight_", "bias_")) or name == "parametrizations"
        return not (hasattr(new, name) or makes_weights)

    for table in _MEMBER_TABLES:
        extras = {name: value for name, value in vars(old)[table].items() if is_extra(name)}
        vars(new)[table].update(extras)
        new._non_persistent_buffers_set.update(old._non_persistent_buffers_set & extras.keys())
    vars(new).update({name: value for name, value in vars(old).items() if not hasattr(new, name)})
    new.training = old.training
    if is_dispatched(old):
        vars(new)["forward"] = vars(old)["forward"]
        _rebind_forward(new)


def warn_left_alone(op: str, names: Collection[str], reason: str) -> None:
    if names:
        warn(f"{op} leaves {some(names)} unchanged: {reason}.")


def some(names: Collection[str]) -> str:
    """The first few of `names`, for a message."""
    shown = sorted(name or "the model itself" for name in names)[:4]
    rest = len(names) - len(shown)
    return ", ".join(shown) + (f" and {rest} more" if rest else "")


def _computes_weights(hook: Any) -> bool:
    """Whether the hook belongs to PyTorch's pruning, weight norm or spectral norm."""
    return str(getattr(hook, "__module__", "")).startswith("torch.nn.utils.")


def _rebind_forward(module: nn.Module) -> None:
    """Point at the class's `forward` again, wherever the instance holds a bound one."""
    attributes = vars(module)
    wrapper = attributes.pop("forward", None)
    if is_dispatched(module):
        forward = attributes["_old_forward"] = module.forward
        attributes["forward"] = functools.update_wrapper(
            functools.partial(wrapper.func, module), forward
        )
