"""Muon: its options, and finding the matrices that `_waves.py` steps."""

import math
import numbers
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from rabbet._core import arrays as _arrays
from rabbet.optim import _owners
from rabbet.optim._adam import Adam, adam_pitfalls, check_adam_options
from rabbet.optim._base import (
    Group,
    Keys,
    Number,
    Optimizer,
    Precision,
    ShardRow,
    numbered,
    params_of,
)
from rabbet.optim._newton_schulz import Rounds
from rabbet.optim._waves import Kind, Stack, Waves

if TYPE_CHECKING:
    from rabbet.foreach._shards import Cut

_LR_FACTORS: dict[str, Callable[[int, int], float]] = {
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "spectral_unclamped": lambda rows, columns: math.sqrt(rows / columns),
}
_MOST_ROUNDS = 99
_ADAMW_DEFAULTS = {"betas": (0.9, 0.95), "eps": 1e-8}
_ADAMW_KEYS = Keys(
    Adam._KEYS.required, {"amsgrad": False, "decoupled_weight_decay": True}, Adam._KEYS.together
)


def _uses_muon(group: Group) -> bool:
    return bool(group.get("use_muon", True))


def _rule_of(_optimizer: object, group: Group) -> str:
    return "muon" if _uses_muon(group) else "adam"


class Muon(Optimizer):
    """`torch.optim.Muon`, with the extras that `rabbet.optim` describes.

    A parameter is a matrix, or has three axes and is a stack of matrices, each stepped as if alone.
    A group with `"use_muon": False` may hold any parameters, and takes AdamW's step. Its `lr` and
    `weight_decay` default to the optimizer's, its `betas` to (0.9, 0.95) and its `eps` to 1e-8.

    `adjust_lr_fn` multiplies the update: `"original"` or None by sqrt(max(1, rows / columns)),
    `"match_rms_adamw"` by 0.2 sqrt(max(rows, columns)), and `"spectral_unclamped"` by
    sqrt(rows / columns).

    A step takes at most 1 GiB of scratch memory or, if that is more, three times the largest matrix
    in float32.
    """

    __module__ = "rabbet.optim"
    _OP = "rabbet.optim.Muon"
    _RULE = _rule_of
    _MOMENTS = ("momentum_buffer", *Adam._MOMENTS)
    # A group gets no key that torch's lacks, or torch.distributed.checkpoint would miss it there.
    _KEYS = Keys(
        required=(
            "lr",
            "weight_decay",
            "momentum",
            "nesterov",
            "ns_coefficients",
            "eps",
            "ns_steps",
        ),
        optional={"adjust_lr_fn": None},
    )
    _GROUP_OPTIONS = ("betas",)

    def __init__(
        self,
        params: Iterable[Any],
        lr: Number = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        max_grad_norm: float | None = None,
        ema_decay: float | None = None,
        precision: Precision = "native",
        seed: int = 0,
    ) -> None:
        options = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
        }
        super().__init__(params, options, max_grad_norm, ema_decay, precision, seed)

    def _keys_of(self, group: Group) -> Keys:
        return self._KEYS if _uses_muon(group) else _ADAMW_KEYS

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        if not _uses_muon(group):
            check_adam_options(self, group)
            return
        for name in ("momentum", "eps"):
            self._check_number(name, group[name])
        self._check_rounds(group)

    def _check_rounds(self, group: Group) -> None:
        """Checks the options that C++ does not read, and so does not check at each step."""
        coefficients, steps = group["ns_coefficients"], group["ns_steps"]
        if not hasattr(coefficients, "__len__") or len(coefficients) != 3:
            raise ValueError(
                f"{self._OP}: ns_coefficients is {coefficients!r}; expected three numbers."
            )
        for coefficient in coefficients:
            self._check_number("ns_coefficients", coefficient, signed=True)
        if not isinstance(steps, numbers.Integral):
            raise TypeError(f"{self._OP}: ns_steps is {steps!r}; expected an integer.")
        if not 0 <= int(steps) <= _MOST_ROUNDS:
            raise ValueError(f"{self._OP}: ns_steps is {steps}; expected 0 to {_MOST_ROUNDS}.")
        if group["adjust_lr_fn"] not in (None, *_LR_FACTORS):
            raise ValueError(
                f"{self._OP}: adjust_lr_fn is {group['adjust_lr_fn']!r}; expected None, "
                f"{', '.join(map(repr, _LR_FACTORS))}."
            )

    def _check_params(self, group: Group, first: int) -> None:
        if not _uses_muon(group):
            return
        instead = 'Put it in a group with "use_muon": False, which takes AdamW\'s step.'
        seen = set()
        for index, param in enumerate(group["params"], first):
            if param.ndim not in (2, 3):
                raise ValueError(
                    f"{self._OP}: params[{index}] has shape {tuple(param.shape)}; expected a "
                    f"matrix, or a stack of them with three axes. {instead}"
                )
            if param.is_complex():
                raise TypeError(
                    f"{self._OP}: params[{index}] has dtype {param.dtype}; expected a real one. "
                    f"{instead}"
                )
            # All norms are taken before any momentum moves, so a second turn's would be stale.
            if id(param) in seen:
                raise ValueError(
                    f"{self._OP}: params[{index}] is in its group twice; expected it once."
                )
            seen.add(id(param))

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict) and not _uses_muon(param_group):
            for name, value in (_ADAMW_DEFAULTS | _ADAMW_KEYS.optional).items():
                param_group.setdefault(name, value)
        super().add_param_group(param_group)
        *earlier, group = self.param_groups
        try:
            self._check_params(group, sum(len(each["params"]) for each in earlier))
        except Exception:
            self.param_groups.pop()
            raise

    def _pitfalls(self, params: list[Tensor]) -> Iterator[str]:
        yield from super()._pitfalls(params)
        others = [group for group in self.param_groups if not _uses_muon(group)]
        yield from adam_pitfalls(params_of(others), self.precision)

    def _write(
        self, step: Any, scalars: tuple[Tensor | None, ...], spread: dict[Tensor, ShardRow]
    ) -> None:
        devices: dict[torch.device, dict[Kind, list[Stack]]] = {}
        for first, group in numbered(self.param_groups):
            if _uses_muon(group):
                for kind, stacks in self._stacks_by_kind(group, first, spread):
                    devices.setdefault(kind.device, {}).setdefault(kind, []).extend(stacks)
        prepared = [Waves(self, scalars, device, kinds) for device, kinds in devices.items()]
        # This steps the AdamW groups, and only advances the counters of the others.
        step.run(*scalars)
        for waves in prepared:
            waves.run()

    def _stacks_by_kind(
        self, group: Group, first: int, spread: dict[Tensor, ShardRow]
    ) -> Iterator[tuple[Kind, list[Stack]]]:
        self._check_rounds(group)
        self._check_params(group, first)
        lr_factor = _LR_FACTORS[group["adjust_lr_fn"] or "original"]
        keys = ["momentum_buffer", *["step"] * (self.precision == "stochastic")]
        has_copies = self.ema_decay is not None or self.precision == "master"
        found: dict[tuple[torch.device, _owners.Shape, tuple[Cut, ...]], list[Stack]] = {}
        for index, param in enumerate(group["params"], first):
            rows, columns = param.shape[-2:]
            if (grad := param.grad) is None or rows * columns == 0:
                continue
            if spread and param in spread:
                shard, grad, state, _, position = spread[param]
                if shard.ndim != param.ndim:  # This rank is outside the parameter's mesh.
                    continue
                cuts = self._cuts(index, param, shard)
            else:
                own, copies = self.state[param], self._copies_of(param) if has_copies else []
                shard, state, position, cuts = param, {k: own[k] for k in keys + copies}, 0, ()
            count = shard.shape[0] if shard.ndim == 3 else 1
            found.setdefault((shard.device, (rows, columns), cuts), []).append(
                Stack(index, shard, grad, state, position, lr_factor(rows, columns), group, count)
            )
        options = tuple(map(float, group["ns_coefficients"])), int(group["ns_steps"])
        for (device, shape, cuts), stacks in found.items():
            rounds = Rounds(min(shape), max(shape) >= 2 * min(shape), *options)
            yield Kind(device, shape, cuts, rounds), stacks

    def _cuts(self, index: int, param: Tensor, shard: Tensor) -> tuple["Cut", ...]:
        """The cuts through each matrix. One between the matrices of a stack leaves them whole."""
        if not _arrays.is_dtensor(param):
            return ()
        from rabbet.foreach import _shards

        cuts = tuple(cut for cut in _shards.cuts(param) if cut.axis >= -2 and cut.ranks > 1)
        expected = _owners.pieces((param.shape[-2], param.shape[-1]), cuts)[-1]
        if shard.shape[-2:] != expected:
            raise ValueError(
                f"{self._OP}: this rank's shard of params[{index}] has matrices of shape "
                f"{tuple(shard.shape[-2:])}; expected {expected}, as torch.chunk would cut it."
            )
        return cuts
