"""One framework on one device and path, so that a test body runs on all that are present."""

import contextlib
import dataclasses
import functools
import importlib.util
import os

import numpy as np
import pytest
import torch

import rabbet

ISAS = rabbet._C.ISA_NAMES
FLOATS = ("float16", "bfloat16", "float32", "float64")
# The indices of kPortableTiles. A product that has no use for a forced tile plans its own.
PORTABLE_TILES = range(6)
GUARD_BYTES = 64
POISON = 0xA5


def round_to(values, dtype):
    """A NumPy array of the values that `dtype` can hold; bfloat16 ones are kept as float32."""
    if dtype == "bfloat16":
        return torch.from_numpy(np.array(values, np.float32)).bfloat16().float().numpy()
    with np.errstate(over="ignore"):
        return np.array(values, dtype)


def unit_roundoff(dtype):
    return {"float16": 2.0**-11, "bfloat16": 2.0**-8, "float32": 2.0**-24, "float64": 2.0**-53}[
        dtype
    ]


def assert_same_bits(actual, expected):
    """Equal shape, dtype and values, with -0.0 apart from 0.0 and every NaN alike."""
    np.testing.assert_array_equal(actual, expected, strict=True)
    if actual.dtype.kind == "f":
        numbers = ~np.isnan(expected)
        np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(expected[numbers]))


def dtype_name(array):
    return str(array.dtype).removeprefix("torch.")


@dataclasses.dataclass(frozen=True)
class Backend:
    framework: str
    device: str
    path: str

    def __str__(self):
        return f"{self.framework}-{self.path}"

    @property
    def on_gpu(self):
        return self.device == "cuda"

    def select_path(self):
        rabbet._C.limit_paths(*(("", self.path) if self.on_gpu else (self.path, "")))

    @contextlib.contextmanager
    def on_the_baseline(self):
        rabbet._C.limit_paths("baseline", "")
        try:
            yield
        finally:
            self.select_path()

    def holds(self, dtype):
        return dtype != "bfloat16" or self.framework == "torch"

    def put(self, values, dtype=None):
        """A copy of `values`, with the same order of axes in memory."""
        array = np.array(values) if dtype is None else round_to(values, dtype)
        if self.framework == "torch":
            tensor = torch.from_numpy(array).to(self.device)
            return tensor.bfloat16() if dtype == "bfloat16" else tensor
        return array if self.framework == "numpy" else importlib.import_module("cupy").array(array)

    def get(self, array):
        """A NumPy copy of an array, which must be of this framework and on this device."""
        assert type(array).__module__.partition(".")[0] == self.framework
        if self.framework == "torch":
            assert array.device.type == self.device
            tensor = array.detach().cpu().resolve_conj().resolve_neg()
            return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy().copy()
        return array.copy() if self.framework == "numpy" else array.get()

    def lay_out(self, values, layout, dtype=None):
        """`values` as a view with awkward strides or alignment."""
        values = np.asarray(values)
        if layout == "dense" or values.ndim == 0:
            return self.put(np.array(values, order="C"), dtype)
        if layout == "transposed":
            return self.put(np.array(values, order="F"), dtype)
        if layout == "offset":
            flat = np.concatenate([np.zeros(1, values.dtype), values.ravel()])
            return self.put(flat, dtype)[1:].reshape(values.shape)
        if layout == "padded":
            padded = np.concatenate([values, np.ones((*values.shape[:-1], 3), values.dtype)], -1)
            return self.put(np.ascontiguousarray(padded), dtype)[..., : values.shape[-1]]
        if layout == "reversed" and self.framework != "torch":
            backwards = (slice(None, None, -1),) * values.ndim
            return self.put(np.ascontiguousarray(values[backwards]), dtype)[backwards]
        axis = 0 if layout == "reversed" else -1
        doubled = self.put(np.ascontiguousarray(np.repeat(values, 2, axis)), dtype)
        return doubled[::2] if axis == 0 else doubled[..., ::2]

    def guarded(self, shape, dtype):
        """A poisoned output, and a function that checks the bytes on both sides of it."""
        kind = getattr(torch, dtype)
        size = int(np.prod(shape)) * kind.itemsize
        memory = self.put(np.full(size + 2 * GUARD_BYTES, POISON, np.uint8))
        inside = memory[GUARD_BYTES : GUARD_BYTES + size]
        out = inside.view(kind if self.framework == "torch" else dtype).reshape(shape)

        def check():
            after = self.get(memory)
            assert (after[:GUARD_BYTES] == POISON).all(), "wrote before the output"
            assert (after[GUARD_BYTES + size :] == POISON).all(), "wrote past the output"

        return out, check


LAYOUTS = ("dense", "transposed", "offset", "padded", "sliced", "reversed")


@functools.cache
def gpu_path():
    # PyTorch is asked first: once it has started CUDA, info() needs no child process.
    gpus = rabbet.info()["devices"][1:] if torch.cuda.is_available() else []
    paths = [device["path"] for device in gpus]
    usable = paths and paths[0] != "unsupported"
    assert usable or "RABBET_TEST_GPU" not in os.environ, "PyTorch or rabbet finds no GPU"
    return paths[0] if usable else None


def use_the_default_paths():
    limits = (os.environ.get(name, "") for name in ("RABBET_CPU_ISA", "RABBET_CUDA_PATH"))
    rabbet._C.limit_paths(*limits)


@functools.cache
def runs(isa):
    rabbet._C.limit_paths(isa, "")
    chosen = rabbet.info()["cpu_isa"]
    use_the_default_paths()
    return chosen == isa


def _param(backend, missing):
    marks = [pytest.mark.gpu] if backend.on_gpu else []
    if missing:
        marks.append(pytest.mark.skip(reason=missing))
    return pytest.param(backend, id=str(backend), marks=marks)


def params(
    *,
    frameworks=("numpy", "torch", "cupy"),
    devices=("cpu", "cuda"),
    every_path=True,
    isas=rabbet._C.MAIN_ISA_NAMES,
):
    """The backends as pytest parameters; those that this machine lacks are marked as skipped."""
    best = rabbet.info()["cpu_isa"]
    no_gpu = None if gpu_path() else "no GPU"
    no_cupy = no_gpu or (None if importlib.util.find_spec("cupy") else "no CuPy")
    found = [
        (Backend("numpy", "cpu", best), None),
        (Backend("torch", "cpu", best), None),
        (Backend("torch", "cuda", gpu_path() or "hopper"), no_gpu),
        (Backend("cupy", "cuda", gpu_path() or "hopper"), no_cupy),
    ]
    if every_path:
        for isa in isas:
            if isa != best:
                found.append((Backend("torch", "cpu", isa), None if runs(isa) else f"no {isa}"))
        if gpu_path() != "portable":
            found.append((Backend("torch", "cuda", "portable"), no_gpu))
    return [
        _param(backend, missing)
        for backend, missing in found
        if backend.framework in frameworks and backend.device in devices
    ]
