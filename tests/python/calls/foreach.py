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
    in_place("pow_", lambda x: foreach.pow_(x, [2, 5]), 1),
    in_place("maximum_", foreach.maximum_, 2),
    in_place("lerp_ by arrays", foreach.lerp_, 3),
]

# These differ from sqrt_ and maximum_ only in the function that their kernel chooses. So the tests
# that hold for every function leave them out, and foreach/test_functions.py makes their calls.
UNARY = """
    abs_ acos_ asin_ atan_ ceil_ cos_ cosh_ erf_ erfc_ exp_ expm1_ floor_ frac_ lgamma_ log_ log10_
    log1p_ log2_ neg_ reciprocal_ round_ rsqrt_ sigmoid_ sign_ sin_ sinh_ tan_ tanh_ trunc_
""".split()  # noqa: SIM905
EXTREMES = ["minimum_", "clamp_min_", "clamp_max_"]
ALIKE = [
    *(in_place(name, getattr(foreach, name), 1) for name in UNARY),
    *(in_place(name, getattr(foreach, name), 2) for name in EXTREMES),
]

REAL, ANY, PARTNERS = "list of float[...]", "list of float/complex[...]", "list of tensors[...]"
# A number may be complex if every tensor is, but no call has such a list.
NUMBERS = "real | list of real"
OTHER = f"{NUMBERS} | float[one] | {PARTNERS}"

CONTRACTS = {
    **dict.fromkeys(["norm", "total_norm"], Contract(tensors=ANY, ord="1 | 2 | inf")),
    **dict.fromkeys(["add_", "sub_"], Contract(tensors=ANY, other=OTHER, alpha="real")),
    "mul_": Contract(tensors=ANY, other=OTHER),
    **dict.fromkeys(["div_", "maximum_", *EXTREMES], Contract(tensors=REAL, other=OTHER)),
    "pow_": Contract(tensors=REAL, exponent=OTHER),
    "lerp_": Contract(tensors=REAL, ends=PARTNERS, weight=f"{NUMBERS} | {PARTNERS}"),
    **dict.fromkeys(
        ["addcmul_", "addcdiv_"], Contract(tensors=REAL, a=PARTNERS, b=PARTNERS, value=NUMBERS)
    ),
    "copy_": Contract("tensors[0].dtype.kind == sources[0].dtype.kind", tensors=ANY, sources=ANY),
    "zero_": Contract(tensors=ANY),
    **dict.fromkeys(["sqrt_", *UNARY], Contract(tensors=REAL)),
    "clamp_": Contract(
        "(min, max) != (None, None)", tensors=REAL, min="None | real", max="None | real"
    ),
}
