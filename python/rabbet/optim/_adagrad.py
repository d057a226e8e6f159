"""Adagrad. Its arithmetic is in src/ops/optim/adagrad.h."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from rabbet._core.warn import warn
from rabbet.optim._base import Group, Keys, Number, Optimizer, Precision, new_counter, params_of
from rabbet.optim._saved import State

_INITIAL = "initial_accumulator_value"


class Adagrad(Optimizer):
    """`torch.optim.Adagrad`, with the extras that `rabbet.optim` describes.

    A state dict has each parameter's `step` and `sum` even before the first step.
    """

    __module__ = "rabbet.optim"
    _OP = "rabbet.optim.Adagrad"
    _RULE = "adagrad"
    _MOMENTS = ("sum",)
    _KEYS = Keys(
        required=("lr", "lr_decay", "eps", "weight_decay", _INITIAL),
        optional={"foreach": None, "maximize": False, "differentiable": False, "fused": None},
        together=("step", "sum"),
    )

    def __init__(
        self,
        params: Iterable[Any],
        lr: Number = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        ema_decay: float | None = None,
        precision: Precision = "native",
        seed: int = 0,
    ) -> None:
        del foreach, fused
        options = {
            "lr": lr,
            "lr_decay": lr_decay,
            "eps": eps,
            "weight_decay": weight_decay,
            _INITIAL: initial_accumulator_value,
            "maximize": maximize,
            "differentiable": differentiable,
        }
        super().__init__(params, options, max_grad_norm, ema_decay, precision, seed)
        # torch makes the state here. An EMA or a master must wait for the first step, as weights
        # may yet be loaded. The rest then waits too: torch.distributed.checkpoint takes any state
        # for all of it, and would leave those two out of what it loads.
        if not any(map(self._copies_of, params_of(self.param_groups))):
            self._start_state()

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        for name in ("lr_decay", _INITIAL, "eps"):
            self._check_number(name, group[name])

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        own, shared = self.param_groups[-1][_INITIAL], self.defaults[_INITIAL]
        if own != shared:
            warn(
                f"{self._OP}: {_INITIAL} is {own} for a group, but as in torch all sums start at "
                f"the optimizer's {shared}. Use an optimizer for each value."
            )

    def _started(self, param: Tensor, own: State) -> State:
        """A parameter's state, with the first `step` and `sum` if it lacks them."""
        first: State = {}
        if own.get("step") is None:
            first["step"] = new_counter(0, param)
        if own.get("sum") is None:
            initial = float(self.defaults[_INITIAL])
            value = complex(initial, initial) if param.is_complex() else initial
            first["sum"] = torch.full_like(param, value, dtype=self._dtype_of("sum", param))
        return own | first

    def _start_state(self) -> None:
        for param in params_of(self.param_groups):
            self.state[param] |= self._started(param, self.state[param])

    def _complete_state(self, param: Tensor, own: State, keys: list[str]) -> None:
        own |= self._started(param, own)
        super()._complete_state(param, own, keys)

    def _tidy_for_saving(self, saved: dict[str, Any]) -> None:
        super()._tidy_for_saving(saved)
        # PyTorch 2.11's Adagrad makes no state in a step, so it needs all of it in what it loads.
        indices = params_of(saved["param_groups"])
        for index, param in zip(indices, params_of(self.param_groups), strict=True):
            own = saved["state"].get(index, {})
            if own.get("step") is None or own.get("sum") is None:
                saved["state"][index] = self._started(param, own)

    def share_memory(self) -> None:
        """Move the sums to shared memory, for processes that train one model without locks."""
        self._start_state()
        for param in params_of(self.param_groups):
            self.state[param]["sum"].share_memory_()
