import pytest
import torch


@pytest.fixture(scope="module")
def torch_inputs():
    """What PyTorch's own tests of its optimizers are driven by."""
    # Importing them freezes the flags of torch.backends, unless this is put back.
    allowed = torch.backends.__allow_nonbracketed_mutation_flag
    common = pytest.importorskip("torch.testing._internal.common_optimizers")
    torch.backends.__allow_nonbracketed_mutation_flag = allowed
    return {info.optim_cls.__name__: info for info in common.optim_db}
