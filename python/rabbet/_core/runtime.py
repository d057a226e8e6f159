"""What the library uses on this machine."""

from typing import Any

from rabbet import _C


def info() -> dict[str, Any]:
    """Describe the build and the machine. CUDA is not started, so it is safe to fork afterwards.

    Returns:
        `version`; `cpu_isa`, the CPU path in use; `threads`; `cuda_built`; `devices`, a list with a
        dict of `device` (such as "cuda:0"), `name` and `path` for the CPU and each GPU; and
        `gpu_problem`, which says why there is no GPU or an unsupported one, and is otherwise None.
    """
    return {
        "version": _C.version(),
        "cpu_isa": _C.cpu_isa(),
        "threads": _C.num_threads(),
        "cuda_built": _C.cuda_built(),
        "devices": [
            {"device": device, "name": name, "path": path} for device, name, path in _C.devices()
        ],
        "gpu_problem": _C.gpu_problem() or None,
    }


def set_num_threads(n: int) -> None:
    """Use `n` threads, 1 to 1024, in every CPU operator. Until then OpenMP's number applies."""
    _C.set_num_threads(n)
