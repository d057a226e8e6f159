import numpy as np

from calls.call import FLOAT, Call
from rabbet import quant

INT8S = ((6, 48), "int8"), ((48, 8), "int8")

CALLS = [
    Call(
        "scaled_mm",
        lambda a, b, scale, bias: quant.scaled_mm(a, b, scale, 0.5, "float16", bias),
        (*INT8S, ((6, 1), "float32"), ((8,), "float32")),
    ),
    Call("zero_point", lambda a, b: quant.scaled_mm(a, b, 1, 2, np.float32, zero_point=3), INT8S),
    Call("int_mm", quant.int_mm, INT8S),
    Call("quantize", lambda x: quant.quantize(x)[:2], (FLOAT,)),
    Call("asymmetric", lambda x: quant.quantize(x, symmetric=False), (FLOAT,)),
    Call("static", lambda x: quant.quantize(x, 0.1)[0], (FLOAT,)),
]
