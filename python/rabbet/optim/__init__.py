"""Optimizers that replace those of `torch.optim`, with one pass over memory a step.

They take torch's arguments and give its numbers up to rounding, and state dicts cross in both
directions. `foreach`, `fused` and `capturable` are accepted and ignored. `differentiable=True` is a
`ValueError`; a sparse gradient, or one not of its parameter's dtype, is a `TypeError`.

After one plain step has made the state, `step()` can be captured in a CUDA graph, and a replay
reads an `lr` that is a tensor on the GPU anew. `torch.amp.GradScaler` works without a wait.

Each also takes these, for all of its groups together:

    max_grad_norm: Clip by the 2-norm of all gradients, inside the step; `.grad` stays as it is.
        The norm is left in `grad_norm`, and a step whose norm is not finite is skipped.
    ema_decay: Keep a moving average of each parameter in `state[p]["ema"]`. See `ema_weights()`.
    precision: For 16-bit parameters, which are always computed in float32. "native" keeps 16-bit
        state and rounds to nearest; "master" keeps float32 state and master weights; "stochastic"
        keeps 16-bit state, and rounds it and the parameter at random, without bias.
    seed: For "stochastic". PyTorch's generators are not used.
"""

from collections.abc import Iterable as _Iterable
from typing import Any as _Any
from typing import ClassVar as _ClassVar

from rabbet import _C
from rabbet._torch import hook as _torch_hook

_torch_hook.require_torch("rabbet.optim")

import torch as _torch  # noqa: E402

from rabbet.optim import _base as _optimizer  # noqa: E402

__all__ = ["SGD", "Adam", "AdamW"]

_Number = float | _torch.Tensor


def _counter(value: float, param: _torch.Tensor) -> _torch.Tensor:
    return _torch.full((), value, dtype=_torch.float32, device=param.device)


class Adam(_optimizer.Optimizer):
    """`torch.optim.Adam`, with the extras that `rabbet.optim` describes."""

    _OP = "rabbet.optim.Adam"
    _MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
    _REQUIRED = ("lr", "betas", "eps", "weight_decay")
    _OPTIONAL: _ClassVar[_optimizer.Group] = {
        "amsgrad": False,
        "maximize": False,
        "foreach": None,
        "capturable": False,
        "differentiable": False,
        "fused": None,
        "decoupled_weight_decay": False,
    }

    def __init__(
        self,
        params: _Iterable[_Any],
        lr: _Number = 1e-3,
        betas: tuple[_Number, _Number] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        ema_decay: float | None = None,
        precision: _optimizer.Precision = "native",
        seed: int = 0,
    ) -> None:
        del foreach, capturable, fused
        options = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "differentiable": differentiable,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        super().__init__(params, options, max_grad_norm, ema_decay, precision, seed)

    def _check_group(self, group: _optimizer.Group) -> None:
        super()._check_group(group)
        self._check_number("eps", group["eps"])
        betas = group["betas"]
        expected = f"{self._OP}: betas is {betas}; expected two values in [0, 1)."
        if not hasattr(betas, "__len__") or len(betas) != 2:
            raise ValueError(expected)
        for beta in betas:
            self._check_number("betas", beta, signed=True)
            if not 0 <= beta < 1:
                raise ValueError(expected)

    def _start_rule(
        self, param: _torch.Tensor, group: _optimizer.Group, own: _optimizer.State
    ) -> None:
        if own.get("step") is None:
            own["step"] = _counter(0, param)
        for name in self._MOMENTS if group["amsgrad"] else self._MOMENTS[:2]:
            if own.get(name) is None:
                own[name] = self._zeros(name, param)

    def _lacks(self, own: _optimizer.State) -> list[str]:
        needed = ("step", *self._MOMENTS[:2])
        missing = [name for name in needed if name not in own]
        return missing if len(missing) < len(needed) else []

    def _step_in_cpp(self) -> _Any:
        return _C.adam_step(self._OP, self)


class AdamW(Adam):
    """`torch.optim.AdamW`, with the extras that `rabbet.optim` describes."""

    _OP = "rabbet.optim.AdamW"

    def __init__(
        self,
        params: _Iterable[_Any],
        lr: _Number = 1e-3,
        betas: tuple[_Number, _Number] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        ema_decay: float | None = None,
        precision: _optimizer.Precision = "native",
        seed: int = 0,
    ) -> None:
        del foreach, capturable, fused
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            maximize=maximize,
            decoupled_weight_decay=True,
            differentiable=differentiable,
            max_grad_norm=max_grad_norm,
            ema_decay=ema_decay,
            precision=precision,
            seed=seed,
        )

    def __setstate__(self, state: dict[str, _Any]) -> None:
        super().__setstate__(state)
        # As in torch, Adam's state dict does not turn this into Adam.
        for group in self.param_groups:
            group["decoupled_weight_decay"] = True


class SGD(_optimizer.Optimizer):
    """`torch.optim.SGD`, with the extras that `rabbet.optim` describes.

    With dampening or stochastic rounding, each parameter's state also has a `step`.
    """

    _OP = "rabbet.optim.SGD"
    _MOMENTS = ("momentum_buffer",)
    _REQUIRED = ("lr", "momentum", "dampening", "weight_decay")
    _OPTIONAL: _ClassVar[_optimizer.Group] = {
        "nesterov": False,
        "maximize": False,
        "foreach": None,
        "differentiable": False,
        "fused": None,
    }

    def __init__(
        self,
        params: _Iterable[_Any],
        lr: _Number = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: _Number = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        ema_decay: float | None = None,
        precision: _optimizer.Precision = "native",
        seed: int = 0,
    ) -> None:
        del foreach, capturable, fused
        options = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
            "differentiable": differentiable,
        }
        super().__init__(params, options, max_grad_norm, ema_decay, precision, seed)

    def _check_group(self, group: _optimizer.Group) -> None:
        super()._check_group(group)
        momentum, dampening = group["momentum"], group["dampening"]
        self._check_number("momentum", momentum)
        self._check_number("dampening", dampening)
        if dampening > 1:
            raise ValueError(f"{self._OP}: dampening is {dampening}; expected 0 to 1.")
        if group["nesterov"] and (momentum == 0 or dampening != 0):
            raise ValueError(
                f"{self._OP}: nesterov is set, with momentum {momentum} and dampening "
                f"{dampening}; expected momentum above 0 and no dampening."
            )

    def _start_rule(
        self, param: _torch.Tensor, group: _optimizer.Group, own: _optimizer.State
    ) -> None:
        # A buffer's first step is not dampened. Only the device knows whether a step was skipped,
        # so a counter there says which is the first.
        started = own.get("momentum_buffer") is not None
        if group["momentum"] != 0 and not started:
            own["momentum_buffer"] = self._zeros("momentum_buffer", param)
            own.pop("step", None)
        dampens = group["momentum"] != 0 and group["dampening"] != 0
        if (dampens or self.precision == "stochastic") and own.get("step") is None:
            own["step"] = _counter(started, param)

    def state_dict(self) -> dict[str, _Any]:
        """As in torch, where a momentum buffer that has seen no step does not exist."""

        def drop_unstarted(_optimizer: object, saved: dict[str, _Any]) -> None:
            for index, own in saved["state"].items():
                if isinstance(own, dict) and own.get("step") == 0:
                    unstarted = ("step", "momentum_buffer")
                    saved["state"][index] = {k: v for k, v in own.items() if k not in unstarted}

        with self.register_state_dict_post_hook(drop_unstarted, prepend=True):
            return super().state_dict()

    def _step_in_cpp(self) -> _Any:
        return _C.sgd_step(self._OP, self)
