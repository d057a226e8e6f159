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

CALLS = [ROUND_TRIP]
