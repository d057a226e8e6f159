from calls.call import FLOAT, Call
from calls.contract import Contract
from rabbet import foreach


def in_place(name, update, count):
    """`update` takes `count` lists of two tensors."""

    def function(*arrays):
        update(*[list(arrays[i : i + 2]) for i in range(0, len(arrays), 2)])
        return arrays[:2]

    return Call(name, function, (((6, 5), "float32"), ((9,), "float64")) * count, mutates=True)


CALLS = [
    Call("norm", lambda a, b: foreach.norm([a, b], 1), (FLOAT, FLOAT)),
    Call("total_norm", lambda a, b: foreach.total_norm([a, b]), (FLOAT, FLOAT)),
    in_place("add_", lambda x, a: foreach.add_(x, a, alpha=2), 2),
    in_place("sub_", lambda x: foreach.sub_(x, [1.5, 2.5]), 1),
    in_place("mul_", lambda x, a: foreach.mul_(x, a[1][0, ...]), 2),
    in_place("div_", lambda x: foreach.div_(x, 4), 1),
    in_place("lerp_", lambda x, a: foreach.lerp_(x, a, 0.25), 2),
    in_place("addcmul_", foreach.addcmul_, 3),
    in_place("addcdiv_", lambda x, a, b: foreach.addcdiv_(x, a, b, [0.5, 2.0]), 3),
    in_place("copy_", foreach.copy_, 2),
    in_place("zero_", foreach.zero_, 1),
    in_place("sqrt_", foreach.sqrt_, 1),
    in_place("clamp_", lambda x: foreach.clamp_(x, max=1.0), 1),
]

REAL, ANY, PARTNERS = "list of float[...]", "list of float/complex[...]", "list of tensors[...]"
# A number may be complex if every tensor is, but no call has such a list.
NUMBERS = "real | list of real"
OTHER = f"{NUMBERS} | float[one] | {PARTNERS}"

CONTRACTS = {
    **dict.fromkeys(["norm", "total_norm"], Contract(tensors=ANY, ord="1 | 2 | inf")),
    **dict.fromkeys(["add_", "sub_"], Contract(tensors=ANY, other=OTHER, alpha="real")),
    "mul_": Contract(tensors=ANY, other=OTHER),
    "div_": Contract(tensors=REAL, other=OTHER),
    "lerp_": Contract(tensors=REAL, ends=PARTNERS, weight=NUMBERS),
    **dict.fromkeys(
        ["addcmul_", "addcdiv_"], Contract(tensors=REAL, a=PARTNERS, b=PARTNERS, value=NUMBERS)
    ),
    "copy_": Contract("tensors[0].dtype.kind == sources[0].dtype.kind", tensors=ANY, sources=ANY),
    "zero_": Contract(tensors=ANY),
    "sqrt_": Contract(tensors=REAL),
    "clamp_": Contract(
        "(min, max) != (None, None)", tensors=REAL, min="None | real", max="None | real"
    ),
}
