from calls.call import Call
from calls.contract import Contract
from rabbet import sparse


def sparse_round_trip(rows, cols, values, x):
    matrix = sparse.from_triplets(rows, cols, values, (20, 20))
    planned = sparse.plan(rows, cols, (20, 20), mask=matrix).assemble(values)
    meshed = sparse.plan_elements(rows.reshape(-1, 1), 20).assemble(values)
    return matrix @ x, planned.T.to_dense(), meshed.diagonal_blocks()


ROUND_TRIP = Call(
    "sparse",
    sparse_round_trip,
    (((300,), "int32"), ((300,), "int64"), ((300, 2, 2), "float32"), ((40,), "float32")),
)


def solve(index, values, b, x0, tags):
    matrix = sparse.from_triplets(index, index, values * values, (20, 20))
    return sparse.cg(matrix, b, x0=x0, fixed=tags > 15, rtol=1e-5, preconditioner=None).x


SOLVE = Call(
    "cg",
    solve,
    (((300,), "int32"), ((300,), "float32"), *[((20,), "float32")] * 2, ((20,), "int32")),
)

CALLS = [ROUND_TRIP]

POSITIONS = {
    "rows": "int32/int64[n]",
    "cols": "int32/int64[n]",
    "grid": "list of int 0..2**31 - 1",
    "count": "None | int",
    "mask": "None | BsrMatrix",
    "strict": "any",
}
GRID = "len(grid) == 2 and (mask is None or mask.grid == grid)"
VALUES = "float/signed[n] | float/signed[n, br, bc]"
BLOCKS = "(values is None or 0 not in values.shape[1:])"
VECTOR = "A[A.shape[0]]"

CONTRACTS = {
    "from_triplets": Contract(
        f"{GRID} and {BLOCKS}", **POSITIONS, values=f"None | {VALUES}", prune_zeros="any"
    ),
    "plan": Contract(GRID, **POSITIONS),
    "plan_elements": Contract("k >= 1", cells="int32/int64[E, k]", nodes="int 0..2**31 - 1"),
    # The calls' plans skip no triplet, so they have a source for each.
    "assemble": Contract(f"n == len(self.sources) and {BLOCKS}", values=VALUES, out="None"),
    "__matmul__": Contract(x="self[self.shape[1]] | self[self.shape[1], r]"),
    "cg": Contract(
        A="BsrMatrix",
        b=VECTOR,
        x0=f"None | {VECTOR}",
        rtol="real 0..",
        atol="real 0..",
        maxiter="None | int 0..",
        fixed="None | bool[A.shape[0]]",
        preconditioner="None | 'block_jacobi'",
    ),
}
