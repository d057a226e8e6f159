"""Train a small transformer with a plain residual, with mHC in eager PyTorch, and with rabbet.

    python examples/mhc_train.py [TEXT_FILE] [--steps N] [--optimizer muon] [--plot FILE]

The model predicts the next byte of any file; without one, of Python's own language reference. All
three runs see the same batches, and the two with mHC start from the same weights. Runs on the GPU,
in bfloat16, if there is one. With --optimizer muon, a fourth run with AdamW stands beside them.
"""

import argparse
import pathlib
import statistics
import time
from pydoc_data.topics import topics

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from tqdm import trange

import rabbet

RESIDUALS = ("plain", "eager mHC", "rabbet mHC")
STREAMS = 4
HEAD_SIZE = 32

Run = tuple[list[float], float]
"""The loss of each step, and the median milliseconds a step."""


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.expand = nn.Linear(width, 3 * width)
        self.contract = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.expand(x).unflatten(-1, (3, -1, HEAD_SIZE)).permute(2, 0, 3, 1, 4)
        heads = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        joined: Tensor = self.contract(heads.transpose(1, 2).flatten(2))
        return joined


def eager_mixes(x: Tensor, weight: Tensor) -> Tensor:
    flat = x.flatten(-2).float()
    with torch.autocast(x.device.type, enabled=False):
        return flat @ weight.T * (flat.square().mean(-1, keepdim=True) + 1e-6).rsqrt()


def eager_fold(x: Tensor, logits: Tensor) -> Tensor:
    return ((logits.sigmoid() + 1e-6)[..., None] * x).sum(-2).to(x.dtype)


def eager_step(x: Tensor, connection: nn.Module, sublayer: nn.Module) -> Tensor:
    weight, bias, scale = connection.parameters()
    sizes = [STREAMS, STREAMS, STREAMS**2]
    parts = zip(scale, eager_mixes(x, weight).split(sizes, -1), bias.split(sizes), strict=True)
    pre, post, mix = (factor * part + offset for factor, part, offset in parts)
    mix = mix.unflatten(-1, (STREAMS, STREAMS)).softmax(-1) + 1e-6
    for axis in [-2] + [-1, -2] * 19:
        mix = mix / (mix.sum(axis, keepdim=True) + 1e-6)
    f: Tensor = sublayer(eager_fold(x, pre))
    gate: Tensor = 2 * post.sigmoid()
    mixed: Tensor = mix.mT @ x
    return (gate[..., None] * f[..., None, :] + mixed).to(x.dtype)


class Model(nn.Module):
    def __init__(self, residual: str, width: int, layers: int, context: int) -> None:
        super().__init__()
        self.residual = residual
        self.embed = nn.Embedding(256, width)
        self.positions = nn.Parameter(torch.randn(context, width))
        self.predict = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, 256))
        self.sublayers = nn.ModuleList()
        for _ in range(layers):
            mlp = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
            self.sublayers.append(nn.Sequential(nn.LayerNorm(width), Attention(width)))
            self.sublayers.append(nn.Sequential(nn.LayerNorm(width), *mlp))
        if residual != "plain":
            self.connections = nn.ModuleList(
                rabbet.nn.HyperConnection(width, STREAMS) for _ in self.sublayers
            )
            self.head = rabbet.nn.HyperHead(width, STREAMS)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens) + self.positions
        x = x.bfloat16() if x.is_cuda else x
        if self.residual == "plain":
            for sublayer in self.sublayers:
                x = x + sublayer(x)
        else:
            streams = x[..., None, :].repeat(1, 1, STREAMS, 1)
            x = self.eager(streams) if self.residual == "eager mHC" else self.fused(streams)
        logits: Tensor = self.predict(x.float())
        return logits

    def eager(self, x: Tensor) -> Tensor:
        for connection, sublayer in zip(self.connections, self.sublayers, strict=True):
            x = eager_step(x, connection, sublayer)
        head = self.head
        return eager_fold(x, head.hc_scale * eager_mixes(x, head.hc_fn) + head.hc_base)

    def fused(self, x: Tensor) -> Tensor:
        """Each sublayer's `post` shares its pass over the streams with the next one's `pre`."""
        post, mix, u = self.connections[0](x)
        for sublayer, following in zip(self.sublayers[:-1], self.connections[1:], strict=True):
            parameters = following.fn, following.base, following.scale
            x, u, post, mix = rabbet.mhc.post_pre(sublayer(u), x, post, mix, *parameters)
        folded: Tensor = self.head(rabbet.mhc.post(self.sublayers[-1](u), x, post, mix))
        return folded


def make_optimizer(name: str, model: Model, lr: float) -> torch.optim.Optimizer:
    if name == "adamw":
        return torch.optim.AdamW(model.parameters(), lr=lr)
    # Muon is for the hidden layers' matrices. Its AdamW group takes all the other parameters.
    hidden = [param for param in model.sublayers.parameters() if param.ndim == 2]
    taken = set(hidden)
    others = [param for param in model.parameters() if param not in taken]
    groups = [{"params": hidden}, {"params": others, "use_muon": False}]
    # Its updates then have the size of AdamW's, so the same settings suit both.
    return rabbet.optim.Muon(groups, lr=lr, weight_decay=0.01, adjust_lr_fn="match_rms_adamw")


def train(residual: str, optimizer_name: str, text: Tensor, options: argparse.Namespace) -> Run:
    torch.manual_seed(0)
    model = Model(residual, options.width, options.layers, options.context).to(text.device)
    optimizer = make_optimizer(optimizer_name, model, options.lr)
    windows = text.unfold(0, options.context + 1, 1)
    sampler = torch.Generator().manual_seed(0)
    losses, seconds = [], []
    for _ in (progress := trange(options.steps, desc=residual)):
        batch = windows[torch.randint(len(windows), (options.batch,), generator=sampler)].long()
        start = time.perf_counter()
        with torch.autocast(text.device.type, torch.bfloat16, enabled=text.is_cuda):
            loss = nn.functional.cross_entropy(model(batch[:, :-1]).mT, batch[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())  # Waits for the GPU.
        seconds.append(time.perf_counter() - start)
        progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    return losses, 1000 * statistics.median(seconds)


def plot(runs: dict[str, Run], path: pathlib.Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    curves, bars = figure.subplots(1, 2, width_ratios=[6, len(runs)])
    for (name, (losses, milliseconds)), style in zip(runs.items(), "--:-", strict=False):
        curves.plot(range(1, len(losses) + 1), losses, style, label=name)
        bars.bar_label(bars.bar(name.replace(" ", "\n"), milliseconds), fmt="%.1f")
    curves.set(xlabel="step", ylabel="loss, nats a byte")
    curves.legend()
    bars.set(ylabel="milliseconds a step")
    figure.savefig(path)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is too few; expected 1 or more")
    return int(text)


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text", nargs="?", type=pathlib.Path, help="any file, read as bytes")
    parser.add_argument("--steps", type=positive, default=200)
    parser.add_argument("--width", type=positive, default=1024 if on_gpu else 64)
    parser.add_argument("--layers", type=positive, default=4 if on_gpu else 2)
    parser.add_argument("--context", type=positive, default=512 if on_gpu else 64)
    parser.add_argument("--batch", type=positive, default=16)
    parser.add_argument("--lr", type=float, default=3e-4 if on_gpu else 3e-3)
    parser.add_argument("--optimizer", choices=["adamw", "muon"], default="adamw")
    parser.add_argument("--plot", type=pathlib.Path, default="mhc_train.png")
    options = parser.parse_args()
    if options.width % HEAD_SIZE:
        parser.error(f"--width is {options.width}; expected a multiple of {HEAD_SIZE}")
    if not options.plot.parent.is_dir():
        parser.error(f"--plot is in {options.plot.parent}, which is not a folder")

    try:
        data = options.text.read_bytes() if options.text else "".join(topics.values()).encode()
    except OSError as error:
        raise SystemExit(f"Cannot read {options.text}: {error.strerror}.") from error
    if len(data) <= options.context:
        raise SystemExit(f"The text has {len(data)} bytes; expected more than {options.context}.")
    text = torch.frombuffer(bytearray(data), dtype=torch.uint8).to("cuda" if on_gpu else "cpu")

    runs = {residual: train(residual, options.optimizer, text, options) for residual in RESIDUALS}
    if options.optimizer == "muon":
        runs = {f"{residual}, Muon": run for residual, run in runs.items()}
        runs[f"{RESIDUALS[-1]}, AdamW"] = train(RESIDUALS[-1], "adamw", text, options)
    for name, (losses, milliseconds) in runs.items():
        print(f"{name}: loss {statistics.mean(losses[-10:]):.4f}, {milliseconds:.1f} ms a step")
    plot(runs, options.plot)
    print(f"Wrote {options.plot}")


if __name__ == "__main__":
    main()
