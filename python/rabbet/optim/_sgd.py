"""SGD. Its arithmetic is in src/ops/optim/sgd.h."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from rabbet.optim._base import Group, Keys, Number, Optimizer, Precision, new_counter
from rabbet.optim._saved import State


class SGD(Optimizer):
    """`torch.optim.SGD`, with the extras that `rabbet.optim` describes.

    With dampening or stochastic rounding, each parameter's state also has a `step`.
    """

    __module__ = "rabbet.optim"
    _OP = "rabbet.optim.SGD"
    _RULE = "sgd"
    _MOMENTS = ("momentum_buffer",)
    _KEYS = Keys(
        required=("lr", "momentum", "dampening", "weight_decay"),
        optional={
            "nesterov": False,
            "maximize": False,
            "foreach": None,
            "differentiable": False,
            "fused": None,
        },
    )

    def __init__(
        self,
        params: Iterable[Any],
        lr: Number = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: Number = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        ema_decay: float | None = None,
        precision: Precision = "native",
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

    def _check_group(self, group: Group) -> None:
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

    def _complete_state(self, param: Tensor, own: State, keys: list[str]) -> None:
        # The kernel leaves step 1 undampened, so the counter starts again with a new buffer, and
        # starts at 1 beside a buffer that is already running.
        started = own.get("momentum_buffer") is not None
        if "momentum_buffer" in keys and not started:
            own.pop("step", None)
        if "step" in keys and own.get("step") is None:
            own["step"] = new_counter(started, param)
        super()._complete_state(param, own, keys)

    def _tidy_for_saving(self, saved: dict[str, Any]) -> None:
        super()._tidy_for_saving(saved)
        # In torch, a momentum buffer that has seen no step does not exist.
        for index, own in saved["state"].items():
            if isinstance(own, dict) and own.get("step") == 0:
                unstarted = ("step", "momentum_buffer")
                saved["state"][index] = {k: v for k, v in own.items() if k not in unstarted}
