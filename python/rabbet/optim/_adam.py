"""Adam and AdamW. Their arithmetic is in src/ops/optim/adam.h."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from rabbet.optim._base import Group, Keys, Number, Optimizer, Precision


def check_adam_options(optimizer: Optimizer, group: Group) -> None:
    optimizer._check_number("eps", group["eps"])
    betas = group["betas"]
    expected = f"{optimizer._OP}: betas is {betas}; expected two values in [0, 1)."
    if not hasattr(betas, "__len__") or len(betas) != 2:
        raise ValueError(expected)
    for beta in betas:
        optimizer._check_number("betas", beta, signed=True)
        if not 0 <= beta < 1:
            raise ValueError(expected)


def adam_pitfalls(params: list[Tensor], precision: Precision) -> Iterator[str]:
    trained = (param for param in params if param.requires_grad or param.grad is not None)
    if precision != "master" and any(param.dtype == torch.float16 for param in trained):
        yield (
            f'with precision="{precision}", a float16 parameter has a float16 exp_avg_sq. '
            "That rounds to 0 for gradients below about 0.005, and a step can then be "
            'thousands of times too long. Pass precision="master".'
        )


class Adam(Optimizer):
    """`torch.optim.Adam`, with the extras that `rabbet.optim` describes."""

    __module__ = "rabbet.optim"
    _OP = "rabbet.optim.Adam"
    _RULE = "adam"
    _MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
    _KEYS = Keys(
        required=("lr", "betas", "eps", "weight_decay"),
        optional={
            "amsgrad": False,
            "maximize": False,
            "foreach": None,
            "capturable": False,
            "differentiable": False,
            "fused": None,
            "decoupled_weight_decay": False,
        },
        together=("step", "exp_avg", "exp_avg_sq"),
    )

    def __init__(
        self,
        params: Iterable[Any],
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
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
        precision: Precision = "native",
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

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        check_adam_options(self, group)

    def _pitfalls(self, params: list[Tensor]) -> Iterator[str]:
        yield from super()._pitfalls(params)
        yield from adam_pitfalls(params, self.precision)


class AdamW(Adam):
    """`torch.optim.AdamW`, with the extras that `rabbet.optim` describes."""

    __module__ = "rabbet.optim"
    _OP = "rabbet.optim.AdamW"

    def __init__(
        self,
        params: Iterable[Any],
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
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
        precision: Precision = "native",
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

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # As in torch, the decay stays decoupled after loading a state dict that Adam saved.
        for group in self.param_groups:
            group["decoupled_weight_decay"] = True
