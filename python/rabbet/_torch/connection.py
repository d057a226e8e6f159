"""Plugs PyTorch into rabbet's core and its C++ module."""

import torch

from rabbet import _C
from rabbet._core import declaration, torch_link
from rabbet._torch import gradients, library, routes, tensors


def connect() -> None:
    for operator in declaration.OPERATORS:
        library.register(operator)
    _C.register_torch(torch, tensors)
    torch_link.register = library.register
    torch_link.call, torch_link.trace = routes.call, routes.trace
    torch_link.needs_gradient = gradients.needs_gradient
    torch_link.is_compiling = torch.compiler.is_dynamo_compiling
