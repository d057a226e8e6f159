from calls.call import Call
from rabbet import mhc

CALLS = [
    Call(
        "sinkhorn",
        lambda x: mhc.sinkhorn(x, 5, floor=0),
        (((9, 4, 4), "float32"),),
        differentiable=True,
    ),
]
