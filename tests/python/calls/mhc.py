from calls.call import Call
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
