import numpy as np

from calls.call import FLOAT, Call
from calls.contract import Contract
from rabbet import quant

INT8S = ((6, 48), "int8"), ((48, 8), "int8")

CALLS = [
    Call(
        "scaled_mm",
        lambda a, b, scale, bias: quant.scaled_mm(a, b, scale, 0.5, "float16", bias),
        (*INT8S, ((6, 1), "float32"), ((8,), "float32")),
    ),
    Call("zero_point", lambda a, b: quant.scaled_mm(a, b, 1, 2, np.float32, zero_point=3), INT8S),
    Call(
        "grouped_scaled_mm",
        lambda a, b, scale_a, scale_b, offsets: quant.grouped_scaled_mm(
            a, b, scale_a, scale_b, offsets, "float32"
        ),
        (
            ((24, 48), "int8"),
            ((3, 48, 8), "int8"),
            ((24, 1), "float32"),
            ((3, 8), "float32"),
            ((3,), "int32"),
        ),
    ),
    Call("int_mm", quant.int_mm, INT8S),
    Call("quantize", lambda x: quant.quantize(x)[:2], (FLOAT,)),
    Call("asymmetric", lambda x: quant.quantize(x, symmetric=False), (FLOAT,)),
    Call("static", lambda x: quant.quantize(x, 0.1)[0], (FLOAT,)),
    Call(
        "rms_norm_quantize",
        lambda x, weight, residual: quant.rms_norm_quantize(x, weight, residual=residual),
        (FLOAT, ((40,), "float32"), FLOAT),
    ),
    Call("gated_quantize", quant.gated_quantize, (FLOAT, FLOAT)),
]

FACTORS = {"a": "int8[..., M, K]", "b": "a[K, N]", "out": "None"}

CONTRACTS = {
    "scaled_mm": Contract(
        **FACTORS,
        scale_a="real | float[one] | float[..., M] | float[..., M, 1] | float[a.size // K, 1]",
        scale_b="real | float[one] | float[N] | float[1, N] | float[N, 1]",
        out_dtype="dtype",
        bias="None | float[N]",
        zero_point="None | int -128..127",
        b_colsum="None | int32[N]",
    ),
    "grouped_scaled_mm": Contract(
        "1 <= G <= 4096",
        a="int8[M, K]",
        b="a[G, K, N]",
        scale_a="float[one] | float[M] | float[M, 1]",
        scale_b="float[G, N] | float[G, 1, N] | float[G, N, 1]",
        offsets="int32/int64[G]",
        out_dtype="dtype",
        bias="None | float[G, N]",
        out="None",
    ),
    "int_mm": Contract(**FACTORS),
    "quantize": Contract(
        "(zero_point is not None) == (scale is not None and not symmetric)",
        x="float[..., K]",
        scale="None | real",
        zero_point="None | int -128..127",
        symmetric="any",
        dtype="dtype",
        block="None",
    ),
    "rms_norm_quantize": Contract(
        x="float[..., K]",
        weight="float[K]",
        eps="real 0..",
        residual="None | x[..., K]",
        dtype="dtype",
        block="None",
    ),
    "gated_quantize": Contract(
        gate="float[..., K]",
        up="gate[..., K]",
        activation="'silu' | 'gelu' | 'gelu_tanh'",
        dtype="dtype",
        block="None",
    ),
}
