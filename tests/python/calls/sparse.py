from calls.call import Call
from calls.contract import Contract
from rabbet import sparse


def sparse_round_trip(rows, cols, values, x):
    matrix = sparse.from_triplets(rows, cols, values, (20, 20))
    planned = sparse.plan(rows, cols, (20, 20), mask=matrix).assemble(values)
    meshed = sparse.plan_elements(rows.reshape(-1, 1), 20).assemble(values)
    combined = (meshed + meshed * 2) - sparse.from_diagonal(values[:20])
    return matrix @ x, planned.T.to_dense(), combined.diagonal_blocks()


ROUND_TRIP = Call(
    "sparse",
    sparse_round_trip,
    (((300,), "int32"), ((300,), "int64"), ((300, 2, 2), "float32"), ((40,), "float32")),
)


def solve(index, values, b, x0, tags):
    matrix = sparse.from_triplets(index, index, values * values, (20, 20))
    options = {"x0": x0, "fixed": tags > 15, "rtol": 1e-5}
    return (
        sparse.cg(matrix, b, **options, preconditioner=None).x,
        sparse.bicgstab(matrix @ matrix, b, **options).x,
        sparse.gmres(matrix, b, **options, preconditioner="multigrid").x,
        sparse.rigid_modes(x0.reshape(10, 2)),
    )


SOLVE = Call(
    "cg",
    solve,
    (((300,), "int32"), ((300,), "float32"), *[((20,), "float32")] * 2, ((20,), "int32")),
)

CALLS = [ROUND_TRIP]

POSITIONS = {
    "rows": "integer[n]",
    "cols": "integer[n]",
    "grid": "list of int 0..2**31 - 1",
    "count": "None | int",
    "mask": "None | BsrMatrix",
    "strict": "any",
}
GRID = "len(grid) == 2 and (mask is None or mask.grid == grid)"
VALUES = "float/signed[n] | float/signed[n, br, bc]"
BLOCKS = "(values is None or 0 not in values.shape[1:])"
VECTORS = "A[A.shape[0]] | A[A.shape[0], r]"
SYSTEM = {
    "where": "x0 is None or x0.shape == b.shape",
    "A": "BsrMatrix",
    "b": VECTORS,
    "x0": f"None | {VECTORS}",
    "rtol": "real 0..",
    "atol": "real 0..",
    "maxiter": "None | int 0..",
    "fixed": "None | bool[A.shape[0]]",
    "preconditioner": "None | 'block_jacobi' | 'multigrid'",
}

CONTRACTS = {
    "from_triplets": Contract(
        f"{GRID} and {BLOCKS}", **POSITIONS, values=f"None | {VALUES}", prune_zeros="any"
    ),
    "plan": Contract(GRID, **POSITIONS),
    "plan_elements": Contract("k >= 1", cells="integer[E, k]", nodes="int 0..2**31 - 1"),
    # The calls' plans skip no triplet, so they have a source for each.
    "assemble": Contract(f"n == len(self.sources) and {BLOCKS}", values=VALUES, out="None"),
    "__matmul__": Contract(x="BsrMatrix | self[self.shape[1]] | self[self.shape[1], r]"),
    "from_diagonal": Contract("0 not in blocks.shape[1:]", blocks=VALUES),
    "rigid_modes": Contract("axes in (2, 3)", points="float32/float64[n, axes]"),
    "cg": Contract(**SYSTEM),
    "bicgstab": Contract(**SYSTEM),
    "gmres": Contract(**SYSTEM, restart="int 1.."),
}
