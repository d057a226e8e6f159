"""What each family defines its operators with."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

ops = torch.ops.rabbet
_library: Any = torch.library.Library("rabbet", "DEF")


def define(
    schema: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    backward: Callable[..., Any] | None = None,
    setup_context: Callable[..., None] | None = None,
) -> None:
    _library.define(schema, tags=torch.Tag.pt2_compliant_tag)
    name = schema[: schema.index("(")]
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"rabbet::{name}", fake, lib=_library)
    if backward is None:
        # The result is made outside autograd, and so does not require grad.
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    else:
        torch.library.register_autograd(
            f"rabbet::{name}", backward, setup_context=setup_context, lib=_library
        )


def with_last(like: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    return like.new_empty((*like.shape[:-1], size), dtype=dtype)
