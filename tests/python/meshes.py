"""Finite element systems on boxes of trilinear hexahedra, held on the face x = 0."""

import itertools

import numpy as np

from rabbet import sparse

CORNERS = np.array(list(itertools.product([0, 1], repeat=3)))


def box(counts, sizes=(1, 1, 1)):
    """The nodes' coordinates, and each cell's nodes."""
    shape = np.add(counts, 1)
    node = np.arange(shape.prod()).reshape(shape)
    steps = CORNERS @ [node[1, 0, 0], node[0, 1, 0], 1]
    points = np.indices(shape, float).reshape(3, -1).T * sizes
    return points, node[:-1, :-1, :-1].reshape(-1, 1) + steps


def gradient_products(sizes):
    """[8, 8, 3, 3]: over a cell, the integral of each product of two shape functions' slopes."""
    gauss = 0.5 + (CORNERS - 0.5) / np.sqrt(3)
    factors = np.where(CORNERS, gauss[:, None], 1 - gauss[:, None])
    slopes = factors.prod(2, keepdims=True) / factors * (2 * CORNERS - 1) / sizes
    return np.einsum("gai,gbj->abij", slopes, slopes) * np.prod(sizes) / 8


def elastic(products, poisson=0.3):
    traces = np.einsum("...ii", products)[..., None, None] * np.eye(3)
    return 2 * poisson / (1 - 2 * poisson) * products + products.swapaxes(-1, -2) + traces


def assembled(backend, cells, nodes, elements, dtype="float64"):
    return sparse.plan_elements(backend.put(cells), nodes).assemble(backend.put(elements, dtype))


def poisson(backend, counts, sizes=(1, 1, 1), coefficients=1, dtype="float64"):
    """The matrix, and which unknowns are fixed."""
    points, cells = box(counts, sizes)
    element = np.einsum("abii->ab", gradient_products(sizes))
    elements = np.broadcast_to(coefficients, counts).reshape(-1, 1, 1) * element
    return assembled(backend, cells, len(points), elements, dtype), points[:, 0] == 0


def elasticity(backend, counts, sizes=(1, 1, 1), dtype="float64"):
    """The matrix, which unknowns are fixed, and the nodes' coordinates."""
    points, cells = box(counts, sizes)
    elements = np.broadcast_to(elastic(gradient_products(sizes)), (len(cells), 8, 8, 3, 3))
    matrix = assembled(backend, cells, len(points), np.ascontiguousarray(elements), dtype)
    return matrix, np.repeat(points[:, 0] == 0, 3), points
