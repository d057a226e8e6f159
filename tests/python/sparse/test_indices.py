"""No index that a user can edit, or that a pickle holds, reaches a kernel unchecked."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch

from rabbet import sparse

ROWS, COLS, DENSE = [0, 0, 2, 0, -1], [1, 0, 2, 1, 0], [[2, 5, 0], [0, 0, 0], [0, 0, 3]]


def make(backend, **options):
    plan = sparse.plan(backend.put(ROWS), backend.put(COLS), (3, 3), **options)
    return plan, plan.assemble(backend.put(np.arange(1.0, 6)))


def restored(kind, state):
    made = kind.__new__(kind)
    made.__setstate__(state)
    return made


def test_editing_an_index_array_leaves_the_matrix_alone(framework):
    plan, matrix = make(framework)
    given = [matrix.offsets, matrix.columns, plan.source_offsets, plan.sources]
    for state in (plan.__getstate__(), matrix.__getstate__()):
        given += [value for value in state.values() if "int32" in str(getattr(value, "dtype", ""))]
    for array in given:
        array[1] = 10**9
    matrix.to_torch().col_indices()[1] = 10**9
    for each in (matrix, plan.assemble(framework.put(np.arange(1.0, 6)))):
        assert each.to_dense().tolist() == DENSE
    matrix.values[0] = 7
    assert (matrix @ framework.put(np.ones(3))).tolist() == [12, 0, 3]


def test_editing_the_source_of_a_transpose_leaves_its_gradient_alone(torch_device):
    plan, _ = make(torch_device)
    values = torch_device.put(np.ones(5)).requires_grad_()
    transposed, source = plan.assemble(values).transpose(return_source=True)
    source.data.fill_(10**9)
    transposed.values.sum().backward()
    assert values.grad.tolist() == [1, 1, 1, 1, 0]


def with_element(index, value):
    def spoil(array):
        array[index] = value
        return array

    return spoil


ARRAY_FAULTS = [
    with_element(1, 10**9),
    with_element(1, -1),
    with_element(0, 3),
    with_element(-1, 0),
    lambda array: array[:-1],
    lambda array: array[:0],
    lambda array: array[None],
    lambda array: array + 0.0,
    lambda array: array.tolist(),
]
FAULTS = [
    *((name, f) for name in ("offsets", "source_offsets", "sources") for f in ARRAY_FAULTS),
    *(("columns", f) for f in [*ARRAY_FAULTS[:3], with_element(1, 0), *ARRAY_FAULTS[4:]]),
    *(("values", f) for f in [*ARRAY_FAULTS[4:7], lambda array: array[:, :0]]),
    *(("grid", lambda _, g=g: g) for g in [(2, 3), (3, 2), (3, -1), (3,), (3, 2**40), None]),
    *(("triplets", lambda _, n=n: n) for n in [3, -1, 2**31, None]),
    ("element_nodes", lambda _: 2),
    ("version", lambda _: None),
]


def test_a_damaged_pickle_is_refused(framework):
    for whole in make(framework):
        for name, spoil in FAULTS:
            state = whole.__getstate__()
            if name not in state:
                continue
            for damaged in (state | {name: spoil(state[name])}, state | {name: "missing"}):
                with pytest.raises(ValueError, match=r"^rabbet.sparse.\w+: this pickle is damaged"):
                    restored(type(whole), damaged)


def test_a_plan_pickles_only_what_is_real(framework):
    plan, _ = make(framework, count=2)
    assert plan.__getstate__()["sources"].tolist() == [1, 0]
    for again in (pickle.loads(pickle.dumps(plan)), copy.deepcopy(plan)):
        dense = again.assemble(framework.put(np.arange(1.0, 6))).to_dense()
        assert dense.tolist() == [[2, 1, 0], [0, 0, 0], [0, 0, 0]]


def test_a_matrix_that_kept_its_room_pickles_without_it(torch_device):
    _, matrix = make(torch_device)
    matrix._values.pinned = True
    values = matrix.__getstate__()["values"]
    assert values.untyped_storage().nbytes() == values.nbytes


@pytest.mark.parametrize("damaged", [False, True])
def test_pytorchs_old_file_format_is_checked_at_the_first_use(torch_device, damaged):
    plan, matrix = make(torch_device)
    assert matrix.nnzb == 3
    matrix._structure.columns.array[1] += 10**9 * damaged
    torch.save((plan, matrix), file := io.BytesIO(), _use_new_zipfile_serialization=False)
    plan, matrix = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    values = torch_device.put(np.arange(1.0, 6))
    for use in (matrix.to_dense, lambda: plan.assemble(values).to_dense()):
        if damaged:
            with pytest.raises(ValueError, match="damaged"):
                use()
        else:
            assert use().tolist() == DENSE
