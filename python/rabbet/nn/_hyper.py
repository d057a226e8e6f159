"""The learned parts of manifold-constrained hyper-connections."""

import numbers

import torch
from torch import Tensor, nn

from rabbet import mhc

_MAX_STREAMS = 8


def _check_sizes(module: nn.Module, hidden_size: int, n: int) -> None:
    name = f"rabbet.nn.{type(module).__name__}"
    for argument, size in (("hidden_size", hidden_size), ("n", n)):
        if not isinstance(size, numbers.Integral):
            raise TypeError(f"{name}: {argument} is {size!r}; expected an int.")
    if not 1 <= n <= _MAX_STREAMS:
        raise ValueError(f"{name}: n is {n}; expected 1 to {_MAX_STREAMS}.")
    if hidden_size < 0:
        raise ValueError(f"{name}: hidden_size is {hidden_size}; expected 0 or more.")


def _check_streams(module: "HyperConnection | HyperHead", x: Tensor) -> None:
    """Name x in the error. The operator takes its sizes from x, and would blame the weight."""
    name = f"rabbet.nn.{type(module).__name__}"
    if not isinstance(x, Tensor):
        raise TypeError(f"{name}: x is of type {type(x).__name__}; expected a tensor.")
    if x.shape[-2:] != (module.n, module.hidden_size):
        raise ValueError(
            f"{name}: x has shape {tuple(x.shape)}; "
            f"expected (..., {module.n}, {module.hidden_size})."
        )


def _initialise(weight: Tensor, bias: Tensor, scale: Tensor) -> None:
    nn.init.normal_(weight, std=0.02)
    nn.init.zeros_(bias)
    nn.init.ones_(scale)


def _suited_to(x: Tensor, *parameters: Tensor) -> list[Tensor]:
    """The parameters in a dtype that the operators take beside x: its own, or float32."""
    return [p if p.dtype in (torch.float32, x.dtype) else p.float() for p in parameters]


class HyperConnection(nn.Module):
    """`rabbet.mhc.pre` with its parameters, named and initialised as in transformers.

    ```
    post, mix, u = connection(x)
    x = rabbet.mhc.post(sublayer(u), x, post, mix)
    ```

    Attributes:
        fn: The weight, [2n + n*n, n * hidden_size].
        base: The bias, [2n + n*n].
        scale: [3].
    """

    def __init__(
        self,
        hidden_size: int,
        n: int = 4,
        *,
        iters: int = 20,
        eps: float = 1e-6,
        norm_eps: float = 1e-6,
    ) -> None:
        super().__init__()
        _check_sizes(self, hidden_size, n)
        self.hidden_size = hidden_size
        self.n = n
        self.iters = iters
        self.eps = eps
        self.norm_eps = norm_eps
        rows = 2 * n + n * n
        self.fn = nn.Parameter(torch.empty(rows, n * hidden_size))
        self.base = nn.Parameter(torch.empty(rows))
        self.scale = nn.Parameter(torch.empty(3))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        _initialise(self.fn, self.base, self.scale)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From streams [..., n, hidden_size] to `post`, `mix` and the sublayer's input."""
        _check_streams(self, x)
        parameters = _suited_to(x, self.fn, self.base, self.scale)
        u, post, mix = mhc.pre(
            x, *parameters, iters=self.iters, eps=self.eps, norm_eps=self.norm_eps
        )
        return post, mix, u

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, n={self.n}, iters={self.iters}"


class HyperHead(nn.Module):
    """`rabbet.mhc.head` with its parameters, named and initialised as in transformers.

    Attributes:
        hc_fn: The weight, [n, n * hidden_size].
        hc_base: The bias, [n].
        hc_scale: [1].
    """

    def __init__(
        self, hidden_size: int, n: int = 4, *, eps: float = 1e-6, norm_eps: float = 1e-6
    ) -> None:
        super().__init__()
        _check_sizes(self, hidden_size, n)
        self.hidden_size = hidden_size
        self.n = n
        self.eps = eps
        self.norm_eps = norm_eps
        self.hc_fn = nn.Parameter(torch.empty(n, n * hidden_size))
        self.hc_base = nn.Parameter(torch.empty(n))
        self.hc_scale = nn.Parameter(torch.empty(1))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        _initialise(self.hc_fn, self.hc_base, self.hc_scale)

    def forward(self, x: Tensor) -> Tensor:
        """From streams [..., n, hidden_size] to [..., hidden_size]."""
        _check_streams(self, x)
        parameters = _suited_to(x, self.hc_fn, self.hc_base, self.hc_scale)
        folded: Tensor = mhc.head(x, *parameters, eps=self.eps, norm_eps=self.norm_eps)
        return folded

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, n={self.n}"
