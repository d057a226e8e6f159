from calls.call import FLOAT, Call
from rabbet import bits

CODES = ((6, 16), "uint8"), ((7, 16), "uint8")

CALLS = [
    Call("pack", lambda x: bits.pack(x, bitorder="little"), (FLOAT,)),
    Call("unpack", lambda x: bits.unpack(x, 125, "float32"), CODES[:1]),
    Call("matmul", bits.matmul, (FLOAT, ((40, 5), "float32"))),
    Call("matmul_packed", lambda a, b: bits.matmul_packed(a, b, 128, out_dtype="int16"), CODES),
    Call("hamming", bits.hamming, CODES),
]
