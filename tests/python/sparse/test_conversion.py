import numpy as np
import pytest
import scipy.io
import scipy.sparse
import torch

from backends import FLOATS, assert_same_bits
from rabbet import sparse

pytestmark = pytest.mark.filterwarnings("ignore:Sparse BSR tensor support is in beta")


def assert_equals_csr(backend, matrix, expected):
    expected = scipy.sparse.csr_array(expected)
    expected.sort_indices()
    np.testing.assert_array_equal(backend.get(matrix.offsets), expected.indptr)
    np.testing.assert_array_equal(backend.get(matrix.columns), expected.indices)
    assert_same_bits(backend.get(matrix.values).ravel(), expected.data)


@pytest.mark.parametrize("form", ["coo", "csr", "csc", "bsr", "lil", "dok", "dia"])
@pytest.mark.parametrize("block_shape", [None, (1, 1), (2, 3)])
def test_from_scipy_takes_any_format(rng, form, block_shape):
    dense = rng.integers(1, 9, (8, 12)) * (rng.random((8, 12)) < 0.2)
    matrix = sparse.from_scipy(scipy.sparse.coo_array(dense).asformat(form), block_shape)
    assert_same_bits(matrix.to_dense(), dense)
    assert_same_bits(matrix.to_scipy().toarray(), dense)


def test_from_scipy_blocks_repeats_and_stored_zeros():
    entries = scipy.sparse.coo_matrix(([1.0, 0.0, 2.0], ([0, 1, 0], [4, 0, 4])), shape=(2, 6))
    matrix = sparse.from_scipy(entries, (2, 2))
    assert matrix.columns.tolist() == [0, 2]
    assert matrix.values.tolist() == [[[0, 0], [0, 0]], [[3, 0], [0, 0]]]
    assert sparse.from_scipy(matrix.to_scipy()).block_shape == (2, 2)
    assert sparse.from_scipy(scipy.sparse.csr_array((4, 6)), (2, 2)).to_scipy().shape == (4, 6)


@pytest.mark.parametrize(
    ("matrix", "block_shape", "error", "message"),
    [
        (np.eye(2), None, TypeError, "matrix is of type ndarray"),
        (scipy.sparse.eye_array(2, dtype=complex), None, TypeError, "matrix has dtype complex128"),
        (scipy.sparse.eye_array(4), (3, 2), ValueError, r"block_shape is \(3, 2\)"),
        (scipy.sparse.eye_array(4), (0, 2), ValueError, r"block_shape is \(0, 2\)"),
        (scipy.sparse.eye_array(4), 2, ValueError, "block_shape is 2"),
    ],
)
def test_from_scipy_bad_input(matrix, block_shape, error, message):
    with pytest.raises(error, match=f"^rabbet.sparse.from_scipy: {message}"):
        sparse.from_scipy(matrix, block_shape)


def test_to_scipy_and_to_torch(framework, rng):
    indices = framework.put([2, 0, 2]), framework.put([1, 1, 1])
    for dtype in filter(framework.holds, FLOATS):
        values = framework.put(rng.integers(-9, 9, (3, 2, 3)), dtype)
        matrix = sparse.from_triplets(*indices, values, (3, 2))
        dense = framework.get(matrix.to_dense())

        as_scipy = matrix.to_scipy()
        assert isinstance(as_scipy, scipy.sparse.bsr_array)
        assert_same_bits(as_scipy.toarray(), dense.astype("f8" if dtype == "float64" else "f4"))
        as_torch = matrix.to_torch()
        assert (as_torch.layout, as_torch.device.type) == (torch.sparse_bsr, framework.device)
        assert as_torch.dtype == getattr(torch, dtype)
        assert (as_torch.cpu().to_dense().double().numpy() == dense).all()


@pytest.mark.parametrize(
    "name", ["1138_bus", "Erdos971", "bcsstk13", "lp_afiro", "west0067", "west0479"]
)
def test_public_matrices_equal_scipy(framework, data_folder, name):
    entries = scipy.io.mmread(data_folder / f"{name}.mtx", spmatrix=False)
    triplets = map(framework.put, (entries.row, entries.col, entries.data))
    matrix = sparse.from_triplets(*triplets, entries.shape)
    assert_equals_csr(framework, matrix, entries)
    assert_equals_csr(framework, matrix.T, entries.T)
    stored_zeros = (sparse.from_scipy(entries).values == 0).sum()
    assert stored_zeros == (22 if name == "west0479" else 0)


def mfem_tetrahedra(path):
    words = path.read_text().partition("\nelements\n")[2].split()
    return np.array(words[1 : 1 + 6 * int(words[0])], np.int64).reshape(-1, 6)[:, 2:]


@pytest.mark.parametrize(
    ("name", "triplets", "blocks"), [("ball.msh", 112_896, 20_621), ("beam-tet.mesh", 768, 270)]
)
def test_public_meshes(framework, data_folder, name, triplets, blocks):
    if name.endswith(".msh"):
        cells = pytest.importorskip("meshio").read(data_folder / name, "gmsh").cells_dict["tetra"]
    else:
        cells = mfem_tetrahedra(data_folder / name)
    rows, cols = np.repeat(cells, 4, 1).ravel(), np.tile(cells, 4).ravel()
    values, grid = np.ones(len(rows)), (cells.max() + 1,) * 2
    matrix = sparse.from_triplets(*map(framework.put, (rows, cols, values)), grid)
    assert (len(rows), matrix.nnzb) == (triplets, blocks)
    assert_equals_csr(framework, matrix, scipy.sparse.coo_array((values, (rows, cols)), grid))


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", ["coo", "csr", "bsr"])
def test_from_torch(torch_device, layout):
    entries = torch_device.put([[0, 0, 1, 2], [0, 0, 3, 4], [0, 0, 0, 0], [0, 0, 0, 0.0]])
    blocks = (2, 2) if layout == "bsr" else None
    tensor = entries.requires_grad_().to_sparse(
        layout=getattr(torch, f"sparse_{layout}"), blocksize=blocks
    )
    matrix = sparse.from_torch(tensor)
    assert matrix.block_shape == (blocks or (1, 1))
    assert torch.equal(matrix.to_dense(), entries)
    matrix.to_dense().square().sum().backward()
    assert torch.equal(entries.grad, 2 * entries)


def test_from_torch_refuses_the_rest():
    for wrong in (torch.eye(2), np.eye(2), torch.eye(2).bool().to_sparse()):
        with pytest.raises(TypeError, match="from_torch: tensor"):
            sparse.from_torch(wrong)
    for wrong in (torch.ones(2, 2, 2).to_sparse(), torch.eye(2).to_sparse(1)):
        with pytest.raises(ValueError, match="expected two axes, both sparse"):
            sparse.from_torch(wrong)


@pytest.mark.parametrize("block_shape", [None, (2, 3)])
def test_a_cupyx_matrix_stays_on_its_gpu(gpu, rng, block_shape):
    cupyx = pytest.importorskip("cupyx.scipy.sparse")
    entries = rng.normal(size=(8, 9)) * (rng.random((8, 9)) < 0.3)
    matrix = sparse.from_scipy(cupyx.csr_matrix(scipy.sparse.csr_matrix(entries)), block_shape)
    np.testing.assert_array_equal(matrix.to_dense().get(), entries)


@pytest.mark.parametrize("dtype", ["int8", "int16", "uint8", "uint16", "uint32", "uint64"])
def test_indices_of_any_integer_dtype(framework, dtype):
    index = framework.put(np.array([1, 0, 1, -1]).astype(dtype))
    values = framework.put([1.0, 2, 3, 4])
    for matrix in (
        sparse.from_triplets(index, index, values, (2, 2)),
        sparse.plan(index, index, (2, 2)).assemble(values),
        sparse.plan_elements(index[:, None], 2).assemble(values),
    ):
        assert framework.get(matrix.to_dense()).tolist() == [[2, 0], [0, 4]]
    if dtype.startswith("u"):
        with pytest.raises(IndexError, match="triplet 3"):
            sparse.plan(index, index, (2, 2), strict=True)
