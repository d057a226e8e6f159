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
        "search_tanimoto",
        lambda queries, codes, tags: bits.search(
            queries, codes, 5, mask=tags > 5, metric="tanimoto"
        ),
        (((6, 16), "uint8"), ((700, 16), "uint8"), ((6, 700), "int32")),
    ),
    Call(
        "rescore",
        lambda queries, vectors, ids: bits.rescore(queries, vectors, ids, 4),
        (FLOAT, ((18, 40), "float16"), ((6, 9), "int64")),
    ),
]

RADIUS = Call(
    "search_radius",
    lambda queries, codes, tags: bits.search_radius(queries, codes, 30, mask=tags > 5),
    (((6, 16), "uint8"), ((700, 16), "uint8"), ((700,), "int32")),
)
"""It waits for the number of its results."""

_CODES = {
    "queries": "uint8/int8[..., B]",
    "codes": "queries[N, B]",
    "mask": "None | bool[N] | bool[..., N]",
    "metric": "'hamming' | 'tanimoto'",
}
_SUITS_METRIC = "len(batch) <= 1 and (metric == 'hamming' or codes.dtype == 'uint8')"

CONTRACTS = {
    "search": Contract(_SUITS_METRIC, **_CODES, k="int 1..2048"),
    "search_radius": Contract(
        f"{_SUITS_METRIC} and radius == radius", **_CODES, radius="real", limit="int 4200..2**63-1"
    ),
    "rescore": Contract(
        "len(batch) <= 1",
        queries="float[..., D]",
        vectors="float/int8[N, D]",
        ids="int64[..., c]",
        k="int 1..",
    ),
}
