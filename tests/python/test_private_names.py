"""rabbet works without any of PyTorch's private names, and never breaks PyTorch's import."""

import re

from pages import ROOT
from processes import output_of

PRIVATE = re.compile(r"(?<!`)\btorch(\.[a-z]\w*)*\._[A-Za-z]|\._(version|local_tensor|cdata)\b")


def test_they_stand_in_one_file():
    files = (ROOT / "python").rglob("*.py")
    assert [file.name for file in files if PRIVATE.search(file.read_text())] == ["private.py"]


def test_each_has_a_stand_in(torch_device):
    code = f"""
        import contextlib, unittest.mock, torch

        # The names are hidden only while rabbet looks, since PyTorch itself goes on using them.
        with contextlib.ExitStack() as stack:
            for owner, name in [
                *((torch._C, n) for n in ["_len_torch_dispatch_stack", "_is_tracing", "_dynamo"]),
                *((torch._C, n) for n in ["_functorch", "_cuda_getDevice", "_increment_version"]),
                (torch._C, "_are_functorch_transforms_active"),
            ]:
                stack.enter_context(unittest.mock.patch.object(owner, name, create=True))
                delattr(owner, name)
                stack.callback(setattr, owner, name, None)
            import rabbet
        from rabbet._torch import private
        assert private.empty_on_cpu is private.empty_on_gpu is None
        assert private.dispatch_modes is private.jit_tracing is private.functorch_transform
        rabbet._C.use_torch_internals(0)

        x = torch.rand(3, 4, 4, dtype=torch.float64, device="{torch_device.device}")
        assert torch.autograd.gradcheck(rabbet.mhc.sinkhorn, x.clone().requires_grad_())
        rabbet.foreach.zero_([x])
        index, ones = torch.arange(2, device=x.device), torch.ones(2, device=x.device)
        solved = rabbet.sparse.cg(rabbet.sparse.from_triplets(index, index, 2 * ones, (2, 2)), ones)
        print(x.any().item(), x._version, solved.x.tolist(), solved.x.device == x.device)
    """
    assert output_of(code) == "False 1 [0.5, 0.5] True"


def test_a_pytorch_that_rabbet_cannot_use_still_imports():
    code = """
        import sys, warnings, numpy, rabbet
        sys.modules["rabbet._torch.library"] = None
        with warnings.catch_warnings(record=True) as caught:
            import torch
        print([str(w.message)[:26] for w in caught if "rabbet" in str(w.message)])
        print(rabbet.bits.pack(numpy.ones(3)), rabbet.bits.pack(torch.ones(3)))
        try:
            rabbet.nn
        except ImportError as error:
            print(str(error)[:21])
    """
    expected = ["['rabbet cannot work with Py']", "[224] [224]", "rabbet.nn cannot work"]
    assert output_of(code).splitlines() == expected
