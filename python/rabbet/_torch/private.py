"""All that rabbet's Python code knows of PyTorch's private names.

Any release of PyTorch may drop one, so each has a stand-in that is right, if slower.
src/python/torch_private.h is the counterpart in C++.
"""

import functools
import gc
import importlib
import inspect
import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _find(module: str, path: str, stand_in: Any) -> Any:
    try:
        return functools.reduce(getattr, path.split("."), importlib.import_module(module))
    except (AttributeError, ImportError):
        return stand_in


def constant_when_traced(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without its import of the whole compiler.

    A PyTorch that ignores the mark breaks the graph at the function, and then runs it.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function


def _perhaps() -> bool:
    """When rabbet cannot tell whether PyTorch is watching a call, it lets PyTorch see them all."""
    return True


def _no_answer(*_values: Any, **_options: Any) -> None:
    return None


dispatch_modes = _find("torch._C", "_len_torch_dispatch_stack", _perhaps)
jit_tracing = _find("torch._C", "_is_tracing", _perhaps)
in_jit_trace = _find("torch.jit", "is_tracing", lambda: False)
"""Unlike `jit_tracing`, Dynamo traces this one. It may go with the rest of TorchScript."""
functorch_transform = _find("torch._C", "_functorch.peek_interpreter_stack", _perhaps)
"""Gives None outside torch.func's transforms. C++ asks this."""
in_func_transform = _find("torch._C", "_are_functorch_transforms_active", _perhaps)
"""Unlike `functorch_transform`, Dynamo traces this one."""
_func_transforms = _find("torch._C", "_functorch.get_interpreter_stack", None)
_attention_kernel = _find("torch", "_fused_sdp_choice", _no_answer)

# What Inductor's generated code allocates with, in a third of torch.empty's time. Without them C++
# calls `tensors.empty`.
empty_on_cpu = _find("torch._C", "_dynamo.guards._empty_strided_cpu", None)
current_gpu = _find("torch._C", "_cuda_getDevice", None)
empty_on_gpu = current_gpu and _find("torch._C", "_dynamo.guards._empty_strided_cuda", None)

forward_mode = vars(torch.autograd.forward_ad), "_current_level"
"""Where C++ finds a number that is negative unless forward-mode differentiation is on."""


def samples() -> dict[str, Tensor] | None:
    """Tensors on which C++ checks its idea of their fields. With None it does not read those."""
    if dispatch_modes() or functorch_transform() is not None:
        return None
    try:
        with torch.inference_mode(False):
            view, other_dtype, with_grad = (
                torch.empty(5, 9, dtype=dtype, device="cpu")[2:, 5:]
                for dtype in (torch.float32, torch.int32, torch.float32)
            )
            with_grad.grad = view
            return {
                "view": view,
                "other_dtype": other_dtype,
                "with_grad": with_grad,
                "negated": torch._neg_view(view),
                "lazy_clone": torch._lazy_clone(torch.empty(1, device="cpu")),
            }
    except (AttributeError, RuntimeError):
        return None


def may_have_tangents() -> bool:
    return getattr(torch.autograd.forward_ad, "_current_level", 0) >= 0


def _transforms() -> list[str]:
    """The kinds of torch.func's transforms around the caller, from the outermost."""
    if _func_transforms is None:
        return ["Functionalize", "Grad", "Vmap"]
    return [transform.key().name for transform in _func_transforms() or ()]


def is_functionalizing() -> bool:
    return "Functionalize" in _transforms()


@constant_when_traced
def in_func_grad() -> bool:
    """Whether the caller is inside torch.func's grad, vjp or their like."""
    return "Grad" in _transforms()


@constant_when_traced
def in_vmap_inside_grad() -> bool:
    """There no tensor says that it requires grad, since vmap has wrapped those that do."""
    return "Vmap" in itertools.dropwhile(lambda kind: kind != "Grad", _transforms())


@constant_when_traced
def attends_with_cudnn(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """Whether PyTorch chooses cuDNN for one token's attention, with a bias and shared keys."""
    if device.type != "cuda" or dispatch_modes():
        return False
    query, key, bias = (
        torch.empty(shape, dtype=dtype, device=device)
        for shape in ((1, 2, 1, head_size), (1, 1, 8, head_size), (1, 1, 1, 8))
    )
    cuda = torch.backends.cuda
    # Asking for the choice raises if the user has turned off every kernel that would do.
    if not cuda.can_use_cudnn_attention(cuda.SDPAParams(query, key, key, bias, 0.0, False, True)):
        return False
    choice = _attention_kernel(query, key, key, bias, enable_gqa=True)
    return bool(choice == torch.nn.attention.SDPBackend.CUDNN_ATTENTION.value)


def version_of(tensor: Tensor) -> object:
    """Changes whenever the tensor is written. The stand-in is never equal to an earlier one."""
    return getattr(tensor, "_version", object())


def example_value(number: Any) -> Any:
    """What a symbolic number is in the call being traced, without a guard; None if not known."""
    return getattr(getattr(number, "node", None), "hint", None)


def is_loading_old_format() -> bool:
    """Whether torch.load is unpickling a file that is not a zip archive.

    In that format the tensors are filled only after every object has been made.
    """
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "_legacy_load":
        frame = frame.f_back
    return frame is not None


def fsdp2_modules() -> list[Any]:
    """Every module in this process that `fully_shard` has been applied to."""
    from torch.distributed.fsdp import FSDPModule

    registered = _find("torch.distributed._composable_state", "_module_state_mapping", None)
    candidates = gc.get_objects() if registered is None else list(registered)
    return [each for each in candidates if issubclass(type(each), FSDPModule)]


def is_managed_by_fsdp1(param: Tensor) -> bool:
    """FullyShardedDataParallel marks its parameters. No public name tells the same."""
    return getattr(param, "_fsdp_flattened", False)


def whole_size_in_fsdp1(param: Tensor) -> torch.Size | None:
    """The size before sharding of FullyShardedDataParallel's flat parameter; None for any other."""
    return getattr(param, "_unpadded_unsharded_size", None)


def local_shard(tensor: Any) -> Tensor:
    """A DTensor's `to_local()`, at a fraction of its cost."""
    shard: Tensor | None = getattr(tensor, "_local_tensor", None)
    return tensor.detach().to_local() if shard is None else shard


def after_its_collective(tensor: Tensor) -> Tensor:
    """Waits for the collective that a tensor is the result of, if it is still running.

    Without the name such a tensor stays as it is, and is refused for having no memory of its own.
    """
    is_running = isinstance(tensor, _async_result_type())
    return tensor.wait() if is_running else tensor  # type: ignore[attr-defined]


@functools.cache
def _async_result_type() -> Any:
    return _find("torch.distributed._functional_collectives", "AsyncCollectiveTensor", ())
