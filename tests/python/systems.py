"""Small systems that the tests of the solvers share."""

import numpy as np
import scipy.sparse

from rabbet import sparse


def matrix_of(backend, entries, side=1, dtype="float64"):
    blocks = scipy.sparse.coo_array(entries, dtype=float).tobsr((side, side))
    nodes = len(blocks.indptr) - 1
    rows = np.repeat(np.arange(nodes), np.diff(blocks.indptr))
    indices = backend.put(rows), backend.put(blocks.indices)
    return sparse.from_triplets(*indices, backend.put(blocks.data, dtype), (nodes, nodes))


def tridiagonal(size, diagonal=2.0):
    return scipy.sparse.diags_array([-1.0, diagonal, -1.0], offsets=[-1, 0, 1], shape=(size, size))


def free_sheet(rng, side=30):
    """Springs between the neighbours of a square grid. Nothing holds it, so it is singular."""
    along = scipy.sparse.diags_array([-1.0, 1.0], offsets=[0, 1], shape=(side - 1, side))
    across = scipy.sparse.eye_array(side)
    springs = scipy.sparse.vstack(
        [scipy.sparse.kron(along, across), scipy.sparse.kron(across, along)]
    )
    return springs.T @ scipy.sparse.diags_array(rng.uniform(0.5, 2, springs.shape[0])) @ springs


def held_by_penalties(penalty):
    """51 nodes joined by springs, with the ends held at 0 and 1."""
    matrix, b = tridiagonal(51).tolil(), np.zeros(51)
    matrix[0, 0] = matrix[-1, -1] = 1 + penalty
    b[-1] = penalty
    return matrix, b


def convection(size, skew=0.5):
    diagonals = [-1 - skew, 2.0, -1 + skew]
    return scipy.sparse.diags_array(diagonals, offsets=[-1, 0, 1], shape=(size, size))


def random_system(rng, size):
    """Diagonally dominant, in numbers that float32 holds."""
    dense = rng.integers(-3, 4, (size, size)) * (rng.random((size, size)) < 4 / max(size, 1))
    dense = dense + dense.T
    return dense + np.diag(2 * np.abs(dense).sum(1) + 1.0), rng.integers(1, 9, size) / 4
