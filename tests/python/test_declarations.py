"""What follows from an operator's declaration: its paths, its fake's errors and its reference."""

import ast
import graphlib
import pathlib
import runpy

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

import calls
import rabbet
from calls.invocations import invocations
from pages import ROOT
from rabbet import _C, bits, quant, sparse
from rabbet._core.declaration import operator

plain_calls = pytest.mark.parametrize("call", calls.PLAIN, ids=lambda call: call.name)
PACKAGE = ROOT / "python" / "rabbet"


class Wrapper(torch.Tensor):
    """A subclass with no memory of its own, as a DTensor or a quantised tensor is."""

    @staticmethod
    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner):
        self.wrapped = inner

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        args, kwargs = pytree.tree_map_only(cls, lambda x: x.wrapped, (args, kwargs or {}))
        return function(*args, **kwargs)


@pytest.mark.parametrize("call", calls.NEVER_WAITING, ids=lambda call: call.name)
def test_any_array_may_be_the_subclass(call):
    expected = call(*map(torch.tensor, call.arrays()))
    for place in range(len(call.inputs)):
        tensors = [*map(torch.tensor, call.arrays())]
        tensors[place] = Wrapper(tensors[place])
        actual = [getattr(result, "wrapped", result) for result in call(*tensors)]
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def test_out_may_be_the_subclass():
    a, out = torch.ones(2, 3, dtype=torch.int8), Wrapper(torch.zeros(2, 2, dtype=torch.int32))
    quant.int_mm(a, a.T, out=out)
    assert out.wrapped.tolist() == [[3, 3], [3, 3]]


SPOILS = [
    lambda x: x,
    lambda x: x[0] if x.ndim else x,
    lambda x: x[None],
    lambda x: x[1:] if x.ndim else x,
    lambda x: x[..., 1:] if x.ndim else x,
    lambda x: x.ravel()[0],
    lambda x: x.ravel()[:0],
    *(lambda x, d=d: x.to(d) for d in (torch.bool, torch.int8, torch.int64, torch.float64)),
    lambda x: x.to(torch.float8_e5m2),
]


def outcome(invocation, convert):
    arguments = pytree.tree_map_only(torch.Tensor, convert, invocation.arguments)
    try:
        result = invocation.function(**arguments)
    except (TypeError, ValueError) as error:
        return type(error), str(error)
    return pytree.tree_map_only(torch.Tensor, lambda x: (x.shape, x.dtype), result)


@plain_calls
def test_tensors_without_memory_get_the_real_calls_errors_and_shapes(call):
    (clean,) = invocations(call, torch.tensor)
    refused = 0
    for name, array in clean.arrays().items():
        for spoil in SPOILS:
            spoiled = clean.replacing(**{name: spoil(array)})
            expected = outcome(spoiled, torch.clone)
            refused += isinstance(expected, tuple) and isinstance(expected[0], type)
            assert outcome(spoiled, lambda x: x.to("meta")) == expected
            assert outcome(spoiled, FakeTensorMode().from_tensor) == expected
    assert refused


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (
            lambda x: quant.int_mm(x, x[1:].T[1:]),
            ValueError,
            r"b has shape \(15, 3\), but a has 16",
        ),
        (lambda x: bits.pack(x, bitorder="middle"), ValueError, "bitorder is 'middle'"),
        (lambda x: bits.pack(x, zero=0.5), TypeError, "zero is of type float"),
        (lambda x: quant.scaled_mm(x, x.T, "one", 1, "float32"), TypeError, "scale_a is of type"),
        (lambda x: quant.scaled_mm(x, x.T, 1, 1, "wide"), TypeError, "out_dtype is 'wide'"),
    ],
    ids=range(5),
)
def test_wrong_options_on_meta(function, error, message):
    with pytest.raises(error, match=f"^rabbet.*{message}"):
        function(torch.empty(4, 16, dtype=torch.int8, device="meta"))


def test_a_real_result_never_comes_of_a_meta_tensor():
    real = torch.ones(2, 2, dtype=torch.int8)
    for function in (quant.int_mm, torch.ops.rabbet.int_mm):
        with pytest.raises(ValueError, match="an argument is on meta, but a is on cpu"):
            function(real, real.to("meta"))
    with pytest.raises(ValueError, match="on meta, but tensors is on cpu"):
        rabbet.foreach.add_([real.float()], [real.float().to("meta")])


def test_the_checks_of_a_fake_leave_sizes_symbolic():
    def function(a, b):
        return quant.int_mm(a[a[:, 0] > 0], b), quant.int_mm(a, b)

    a, b = torch.ones(3, 4, dtype=torch.int8), torch.ones(4, 5, dtype=torch.int8)
    graph = make_fx(function, tracing_mode="symbolic")(a, b)
    sizes = [node.meta["val"].shape[0] for node in graph.graph.output_node().args[0]]
    assert not any(size.node.expr.is_number for size in sizes)
    assert [x.shape for x in graph(a.repeat(2, 1), b)] == [(6, 5), (6, 5)]


def test_a_tracer_never_takes_a_result_for_a_constant():
    b = np.ones((2, 2), np.int8)
    with pytest.raises(TypeError, match="b is of type ndarray; expected a tensor"):
        make_fx(lambda a: quant.int_mm(a, b))(torch.tensor(b))
    compiled = torch.compile(lambda a: quant.int_mm(a, b) + 1, backend="eager")
    assert compiled(torch.tensor(b)).tolist() == [[3, 3], [3, 3]]


def test_each_operator_can_be_compiled_by_itself():
    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=1):
        for call in (call for call in calls.PLAIN if call.name in ("hamming", "matmul", "int_mm")):
            compiled = torch.compile(call.function, fullgraph=True, backend="eager")
            tensors = [*map(torch.tensor, call.arrays())]
            assert torch.equal(compiled(*tensors), call.function(*tensors))


def test_sparse_calls_give_shapes_and_errors_on_meta():
    tensors = [*map(torch.tensor, calls.SPARSE.arrays())]
    expected = [(x.shape, x.dtype) for x in calls.SPARSE(*tensors)]
    rows, cols, values, x = (x.to("meta") for x in tensors)
    assert [(x.shape, x.dtype) for x in calls.SPARSE(rows, cols, values, x)] == expected
    with pytest.raises(ValueError, match=r"__matmul__: x has shape \(39,\)"):
        sparse.from_triplets(rows, cols, values, (20, 20)) @ x[1:]


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_the_sparse_product_traces_with_its_gradients(torch_device, backend):
    rows, cols, values, x = map(torch_device.put, calls.SPARSE.arrays())
    matrix = sparse.from_triplets(rows, cols, values, (20, 20))
    inputs = matrix.values.requires_grad_(), x.requires_grad_()

    def function(matrix, x):
        return matrix.__matmul__(matrix.__matmul__(x))

    results = [
        f(matrix, x) for f in (torch.compile(function, fullgraph=True, backend=backend), function)
    ]
    grads = [torch.autograd.grad(y.square().sum(), inputs) for y in results]
    torch.testing.assert_close((results[0], grads[0]), (results[1], grads[1]), rtol=0, atol=0)


def test_a_whole_assembly_traces(torch_device):
    rows, cols, values, x = map(torch_device.put, calls.SPARSE.arrays())
    plan = sparse.plan(rows, cols, (20, 20))

    def function(values):
        return plan.assemble(values).transpose().__matmul__(x).sum()

    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    values.requires_grad_()
    torch.testing.assert_close(
        *(torch.autograd.grad(f(values), values) for f in (compiled, function))
    )


def test_one_function_is_a_whole_operator():
    @operator({"out": lambda call: rabbet._core.results.with_last(call.x, 1, "uint8")})
    def _first_byte(x: "Array", *, zero: "int" = -1) -> "Array":  # noqa: F821
        return _C.pack(x, zero, "big")

    x = torch.tensor([[0.0, 1.0]])
    assert _first_byte(x.numpy(), zero=1).tolist() == [[192]]
    assert torch.compile(_first_byte, fullgraph=True, backend="eager")(x).tolist() == [[64]]
    assert set(torch.library.opcheck(torch.ops.rabbet._first_byte, (x,)).values()) == {"SUCCESS"}


def test_the_reference_page_is_that_of_the_declarations():
    tool = runpy.run_path(str(ROOT / "tools" / "reference.py"))
    assert tool["PAGE"].read_text() == tool["render"](), "run `make reference`"


LAYERS = [
    ["_C"],
    ["_core"],
    ["_torch"],
    ["bits", "foreach", "mhc", "quant", "sparse"],
    ["distributed", "nn", "optim"],
    ["hf"],
    [""],
    ["_demo"],
    ["__main__"],
]


def module_of(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )


def imports():
    """What each of the package's modules imports of the others, in any place but type checking."""
    paths = {module_of(path): path for path in [*PACKAGE.rglob("*.py"), PACKAGE / "_C.pyi"]}
    found = {}
    for module, path in paths.items():
        names = set()
        for node in ast.walk(ast.parse(pathlib.Path(path).read_text())):
            if isinstance(node, ast.ImportFrom):
                within = {f"{node.module}.{alias.name}" for alias in node.names}
                names |= {name if name in paths else node.module for name in within}
            elif isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
        found[module] = names & paths.keys()
    return found


def test_the_imports_have_no_cycle_and_lead_only_to_lower_layers():
    graph = imports()
    graphlib.TopologicalSorter(graph).prepare()
    height = {part: index for index, layer in enumerate(LAYERS) for part in layer}
    for module, names in graph.items():
        own = (*module.split("."), "")[1]
        for other in {(*name.split("."), "")[1] for name in names} - {own}:
            assert height[other] < height[own], f"{module} imports rabbet.{other}"
