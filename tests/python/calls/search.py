from calls.call import FLOAT, Call
from calls.contract import Contract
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

CONTRACTS = {
    "search": Contract(
        "len(batch) <= 1",
        queries="uint8/int8[..., B]",
        codes="queries[N, B]",
        k="int 1..2048",
        mask="None | bool[N]",
    ),
    "rescore": Contract(
        "len(batch) <= 1",
        queries="float[..., D]",
        vectors="float/int8[N, D]",
        ids="int64[..., c]",
        k="int 1..",
    ),
}
