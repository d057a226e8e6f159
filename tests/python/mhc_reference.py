"""The mHC formulas in plain PyTorch, to be run in float64 and differentiated by autograd."""

import torch


def sinkhorn(logits, iters=20, eps=1e-6, floor=None):
    p = logits.softmax(-1) + (eps if floor is None else floor)
    p = p / (p.sum(-2, keepdim=True) + eps)
    for _ in range(iters - 1):
        p = p / (p.sum(-1, keepdim=True) + eps)
        p = p / (p.sum(-2, keepdim=True) + eps)
    return p


def split_sinkhorn(mixes, scale, bias, n=4, iters=20, eps=1e-6):
    first, second, rest = (
        factor * part + offset
        for factor, part, offset in zip(
            scale, mixes.split([n, n, n * n], -1), bias.split([n, n, n * n]), strict=True
        )
    )
    mix = sinkhorn(rest.unflatten(-1, (n, n)), iters, eps)
    return first.sigmoid() + eps, 2 * second.sigmoid(), mix


def project(x, weight, norm_eps):
    flat = x.flatten(-2)
    return flat @ weight.T / (flat.square().mean(-1, keepdim=True) + norm_eps).sqrt()


def pre(x, weight, bias, scale, iters=20, eps=1e-6, norm_eps=1e-6):
    mixes = project(x, weight, norm_eps)
    gate, *others = split_sinkhorn(mixes, scale, bias, x.shape[-2], iters, eps)
    return torch.einsum("...j,...jc->...c", gate, x), *others


def post(f, x, gate, mix):
    return gate[..., None] * f[..., None, :] + torch.einsum("...jk,...jc->...kc", mix, x)


def head(x, weight, bias, scale, eps=1e-6, norm_eps=1e-6):
    gate = (scale * project(x, weight, norm_eps) + bias).sigmoid() + eps
    return torch.einsum("...j,...jc->...c", gate, x)


def post_pre(f, x, gate, mix, *parameters, rounded, **options):
    """`rounded` is the new x as it was stored; the gradient passes through the rounding."""
    new_x = post(f, x, gate, mix)
    return new_x, *pre(new_x + (rounded - new_x).detach(), *parameters, **options)
