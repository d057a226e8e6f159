from calls.call import FLOAT, Call
from rabbet import bits

CALLS = [
    Call(
        "search",
        lambda queries, codes, tags: bits.search(queries, codes, 5, mask=tags > 5),
        (((6, 16), "uint8"), ((700, 16), "uint8"), ((700,), "int32")),
    ),
    Call(
        "rescore",
        lambda queries, vectors, ids: bits.rescore(queries, vectors, ids, 4),
        (FLOAT, ((18, 40), "float16"), ((6, 9), "int64")),
    ),
]
