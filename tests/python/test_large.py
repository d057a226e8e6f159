"""Arrays of more than 2^31 elements. Each check is a reduction, which needs no second copy."""

import pytest
import torch

import rabbet

pytestmark = pytest.mark.large

PAST_INT32 = 2**31 + 1


@pytest.fixture
def device(torch_device):
    yield torch_device.device
    torch.cuda.empty_cache()


def gpu_with(gibibytes):
    if torch.cuda.mem_get_info()[0] < gibibytes * 2**30:
        pytest.skip(f"needs {gibibytes} GiB of GPU memory")
    yield "cuda"
    torch.cuda.empty_cache()


@pytest.fixture
def roomy_gpu(gpu):
    yield from gpu_with(24)


@pytest.fixture
def roomier_gpu(gpu):
    yield from gpu_with(34)


def extremes(tensor):
    return [value.item() for value in torch.aminmax(tensor)]


def test_lists_and_pack(device):
    x = torch.ones(PAST_INT32, dtype=torch.bfloat16, device=device)
    rabbet.foreach.mul_([x], 3)
    assert extremes(x) == [3, 3]
    assert rabbet.foreach.total_norm([x], 1).item() == pytest.approx(3 * PAST_INT32, rel=1e-7)
    packed = rabbet.bits.pack(x)
    assert (extremes(packed[:-1]), packed[-1].item()) == ([255, 255], 128)


def test_adamw_reaches_the_last_element(roomy_gpu):
    param = torch.ones(PAST_INT32, dtype=torch.bfloat16, device=roomy_gpu)
    param.grad = torch.ones_like(param)
    rabbet.optim.AdamW([param], lr=0.5, weight_decay=0).step()
    assert extremes(param) == [0.5, 0.5]


def test_products_sinkhorn_and_staging(roomy_gpu):
    rows = torch.arange(2**16 + 8, device=roomy_gpu) % 100
    a = rows.to(torch.int8)[:, None].expand(-1, 16)
    out = rabbet.quant.scaled_mm(a, torch.ones_like(a)[: 2**15].T, 1, 1, "float16")
    assert torch.equal(out.amin(1), 16 * rows.half())
    assert torch.equal(out.amax(1), 16 * rows.half())
    q, scale, _ = rabbet.quant.quantize(out.T)
    assert (q[-1, -1].item(), extremes(scale)) == (round(43 / 99 * 127), [scale[0].item()] * 2)
    assert extremes(rabbet.mhc.sinkhorn(out.view(-1, 4, 4))) == [0.25, 0.25]


def test_search_ids(roomier_gpu):
    n = 2**31 + 300
    codes = torch.ones((n, 16), dtype=torch.uint8, device=roomier_gpu)
    codes[-2] = 0
    assert [x.tolist() for x in rabbet.bits.search(codes[-2], codes, 2)] == [[0, 16], [n - 2, 0]]
