from calls.call import FLOAT, Call
from calls.contract import Contract
from rabbet import bits

CODES = ((6, 16), "uint8"), ((7, 16), "uint8")

CALLS = [
    Call("pack", lambda x: bits.pack(x, bitorder="little"), (FLOAT,)),
    Call("unpack", lambda x: bits.unpack(x, 125, "float32"), CODES[:1]),
    Call("matmul", bits.matmul, (FLOAT, ((40, 5), "float32"))),
    Call("matmul_packed", lambda a, b: bits.matmul_packed(a, b, 128, out_dtype="int16"), CODES),
    Call(
        "scaled_bits",
        lambda a, b, scale, bias: bits.matmul_packed(
            a, b, 128, out_dtype="float16", scale=scale, bias=bias
        ),
        (*CODES, ((7,), "float32"), ((7,), "float32")),
    ),
    Call(
        "threshold",
        lambda a, b, threshold: bits.matmul_packed(a, b, 128, threshold=threshold),
        (*CODES, ((7,), "int32")),
    ),
    Call("hamming", bits.hamming, CODES),
]

ZERO, BITORDER = "-1 | 1", "'big' | 'little'"

CONTRACTS = {
    "pack": Contract(x="bool/integer/float[..., K]", zero=ZERO, bitorder=BITORDER),
    "unpack": Contract(
        k="int 0..", packed="uint8[..., (k + 7) // 8]", dtype="dtype", bitorder=BITORDER
    ),
    "matmul": Contract(a="float[..., M, K]", b="float[K, N]", zero=ZERO),
    "matmul_packed": Contract(
        k="int 0..2**24",
        a="uint8[..., M, (k + 7) // 8]",
        b="uint8[N, (k + 7) // 8]",
        out_dtype="dtype",
        scale="None | float[N]",
        bias="None | float[N]",
        threshold="None | int32[N]",
        flip="None | bool[N]",
        out="None",
    ),
    "hamming": Contract(a="uint8[..., M, B]", b="uint8[N, B]"),
}
