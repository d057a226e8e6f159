from calls.call import Call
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
