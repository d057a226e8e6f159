from calls.call import Call
from calls.contract import Contract
from rabbet import mhc


def call(name, function, *shapes):
    return Call(name, function, tuple((shape, "float32") for shape in shapes), differentiable=True)


X = (5, 4, 12)
UPDATE = (5, 12), X, (5, 4), (5, 4, 4)
PARAMETERS = (24, 48), (24,), (3,)

CALLS = [
    call("sinkhorn", lambda x: mhc.sinkhorn(x, 5, floor=0), (9, 4, 4)),
    call("split_sinkhorn", mhc.split_sinkhorn, (5, 24), (3,), (24,)),
    call("pre", mhc.pre, X, *PARAMETERS),
    call("post", mhc.post, *UPDATE),
    call("post_pre", mhc.post_pre, *UPDATE, *PARAMETERS),
    call("head", mhc.head, X, (4, 48), (4,), (1,)),
]

ROUNDS = {"iters": "int 1..", "eps": "real 0.."}
STREAMS = {"x": "float[..., n, C]", "where": "1 <= n <= 8"}
PRE = {
    "weight": "float32/x[2*n + n*n, n*C]",
    "bias": "float32/x[2*n + n*n]",
    "scale": "float32/x[3]",
    "norm_eps": "real 0..",
    **ROUNDS,
}
# Beside float64 streams the gates are float64, but no call has those.
POST = {"f": "x[..., C]", "post": "float32[..., n]", "mix": "float32[..., n, n]"}

CONTRACTS = {
    "sinkhorn": Contract(
        "1 <= n <= 64", logits="float[..., n, n]", floor="real 0.. | None", out="None", **ROUNDS
    ),
    "split_sinkhorn": Contract(
        n="int 1..8",
        mixes="float[..., 2*n + n*n]",
        scale="float32/mixes[3]",
        bias="float32/mixes[2*n + n*n]",
        **ROUNDS,
    ),
    "pre": Contract(**STREAMS, **PRE),
    "post": Contract(**STREAMS, **POST),
    "post_pre": Contract(**STREAMS, **POST, **PRE),
    "head": Contract(
        **STREAMS,
        weight="float32/x[n, n*C]",
        bias="float32/x[n]",
        scale="float32/x[1]",
        eps="real 0..",
        norm_eps="real 0..",
    ),
}
