"""Parameters and gradients that are the same for every optimizer under test."""

import io

import torch

SHAPES = [(), (0,), (5,), (33, 7), (2, 3, 4, 5), (9000,)]

# For each optimizer, options under which every part of its state is in use.
FULL = {
    "Adagrad": {"lr": 0.1, "lr_decay": 0.2, "weight_decay": 0.1, "initial_accumulator_value": 0.5},
    "Adam": {"lr": 0.1, "weight_decay": 0.1, "amsgrad": True},
    "AdamW": {"lr": 0.1},
    "SGD": {"lr": 0.1, "momentum": 0.9, "dampening": 0.5, "weight_decay": 0.1},
}


def make_params(device, dtype=torch.float32, shapes=SHAPES):
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randn(shape, generator=generator, dtype=dtype).to(device).requires_grad_()
        for shape in shapes
    ]


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def set_grads(optimizer, step):
    """Values that every dtype holds exactly. Each parameter misses every fourth step."""
    generator = torch.Generator().manual_seed(step)
    for index, param in enumerate(params_of(optimizer)):
        parts = torch.randint(-127, 128, (*param.shape, 2), generator=generator) / 64
        grad = torch.view_as_complex(parts) if param.is_complex() else parts[..., 0].clone()
        param.grad = None if (index + step) % 4 == 0 else grad.to(param)


def train(optimizer, steps, first=0):
    for step in range(first, first + steps):
        set_grads(optimizer, step)
        optimizer.step()
    return params_of(optimizer)


def snapshot(optimizer):
    """Copies of the parameters and of their state."""
    params = params_of(optimizer)
    state = [{k: v.clone() for k, v in optimizer.state.get(p, {}).items()} for p in params]
    return [param.detach().clone() for param in params], state


def three_steps(optimizer, lr, captured):
    """With a falling rate and an infinite gradient; as a CUDA graph's replays if `captured`."""
    params, step, norms = params_of(optimizer), optimizer.step, []
    for param in params:
        param.grad = param.detach().cos()
    step()
    if captured:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        step = graph.replay
    for first_grad in (2.0, torch.inf, 3.0):
        lr *= 0.5
        params[0].grad.fill_(first_grad)
        step()
        norms.append(optimizer.grad_norm.clone())
    return snapshot(optimizer), norms


def through_a_file(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
