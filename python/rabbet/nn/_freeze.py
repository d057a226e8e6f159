"""From a trained binary network to one that keeps only bits."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn import BatchNorm1d, Module, Sequential

from rabbet.nn import _swap
from rabbet.nn._binary import BinaryLinear, FrozenBinaryLinear, add_bias
from rabbet.nn._readers import read_directly

_OP = "rabbet.nn.freeze_binary"


def freeze_binary(model: Module) -> Module:
    """A copy of `model` for inference, which gives the outputs of `model.eval()`.

    Every `BinaryLinear` becomes a `FrozenBinaryLinear`, with one bit a weight. Inside an
    `nn.Sequential`, a `BatchNorm1d` between two of them is folded into integer thresholds and
    becomes an `nn.Identity`; bits then pass from one layer to the next, and the input must be 2-D.
    The thresholds are exact for the model's present device and dtype.

    A norm without running statistics is not folded, nor one with forward hooks or a `forward` of
    its own. A layer stays a `BinaryLinear`, with a warning, if other code may use its float weight:
    forward hooks, a `forward` of its own, a module around it, or accelerate's offloading.
    """
    if not isinstance(model, Module):
        raise TypeError(
            f"{_OP}: model is of type {type(model).__name__}; expected a torch.nn.Module."
        )
    with torch.no_grad():
        # The holder lets the model itself be replaced, like any child.
        holder = Sequential(copy.deepcopy(model)).eval()
        kept = _layers_to_keep(holder[0])
        for module in list(holder.modules()):
            _freeze_children(module, set(kept.values()))
    _swap.warn_left_alone(
        _OP,
        kept,
        "a layer keeps its float weight if it has forward hooks or a forward of its own, if a "
        "module around it reads that weight, or if it is offloaded. The outputs are still right",
    )
    return holder[0].eval().requires_grad_(False)


def _layers_to_keep(model: Module) -> dict[str, Module]:
    modules = dict(model.named_modules(remove_duplicate=False))
    layers = {name: m for name, m in modules.items() if isinstance(m, BinaryLinear)}
    read = read_directly(model, filter(None, layers), unchanged=("device",))
    dispatched = any(map(_swap.is_dispatched, modules.values()))
    return {
        name: layer
        for name, layer in layers.items()
        if name in read
        or not _is_plain(layer, BinaryLinear)
        or (dispatched and layer.weight.is_meta)
    }


def _runs_as(module: Any, kind: type[Module]) -> bool:
    return (
        isinstance(module, kind)
        and type(module).forward is kind.forward
        and not _swap.has_own_forward(module)
    )


def _is_plain(module: Any, kind: type[Module]) -> bool:
    return _runs_as(module, kind) and not _swap.has_forward_hooks(module)


def _freeze_children(parent: Module, kept: set[Module]) -> None:
    # named_children() would skip a module's second use. Each use is frozen separately, since a norm
    # may be folded into only one of them.
    children: dict[str, Any] = parent._modules
    for name, child in children.items():
        if isinstance(child, BinaryLinear) and child not in kept:
            children[name] = FrozenBinaryLinear(child)
            _swap.hand_over(child, children[name])
    if not _runs_as(parent, Sequential):
        return
    names = list(children)
    for triple in zip(names, names[1:], names[2:], strict=False):
        layer, norm, following = (children[name] for name in triple)
        if _can_fold(layer, norm, following):
            # A layer that was frozen before may be in use elsewhere too.
            layer, following = copy.deepcopy(layer), copy.deepcopy(following)
            layer.threshold, layer.flip = _find_thresholds(layer, norm)
            layer.bias = None
            following.takes_bits = True
            children.update(zip(triple, (layer, torch.nn.Identity(), following), strict=True))


def _can_fold(layer: Any, norm: Any, following: Any) -> bool:
    return (
        _is_plain(layer, FrozenBinaryLinear)
        and _is_plain(norm, BatchNorm1d)
        and _is_plain(following, FrozenBinaryLinear)
        and not _swap.is_dispatched(norm)
        and norm.running_mean is not None
        and layer.out_features == norm.num_features == following.in_features > 0
    )


def _find_thresholds(layer: FrozenBinaryLinear, norm: BatchNorm1d) -> tuple[Tensor, Tensor]:
    """For each output, the sum at which the norm's sign changes, and whether it is + below that.

    A closed formula would round differently from the norm near 0, so the norm itself is run. Each
    of its steps is monotonic, roundings included, so the sign changes at most once and bisection
    finds the place.
    """
    k = layer.in_features

    def is_positive(sums: Tensor) -> Tensor:
        # A batch of one row can take another of PyTorch's kernels than real batches do.
        y: Tensor = norm(add_bias(sums.to(layer._like.dtype).repeat(2, 1), layer.bias))
        return y[0] > 0

    same = torch.full((layer.out_features,), -k, dtype=torch.int32, device=layer.weight.device)
    changed = torch.full_like(same, k + 1)
    flip = is_positive(same)
    for _ in range((2 * k).bit_length()):
        middle = (same + changed) // 2
        differs = is_positive(middle) != flip
        same, changed = torch.where(differs, same, middle), torch.where(differs, middle, changed)
    return changed, flip
