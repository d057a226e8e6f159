"""Train a small mHC model under FSDP2, and resume it on another number of processes.

    torchrun --nproc-per-node 2 examples/distributed_train.py checkpoints --steps 100
    torchrun --nproc-per-node 4 examples/distributed_train.py checkpoints --steps 200

The model predicts the next byte of Python's own language reference. Each step's batch is the same
whatever the number of processes, and so is the run, up to rounding.
"""

import argparse
import os
import pathlib
from collections.abc import Sequence
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import rabbet

BATCH = 64
CONTEXT = 8
STREAMS = 4
WIDTH = 64


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.connection = rabbet.nn.HyperConnection(WIDTH, STREAMS)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        post, mix, u = self.connection(x)
        mixed: Tensor = rabbet.mhc.post(self.mlp(u), x, post, mix)
        return mixed


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, STREAMS * WIDTH // CONTEXT)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = rabbet.nn.HyperHead(WIDTH, STREAMS)
        self.predict = nn.Linear(WIDTH, 256)

    def forward(self, tokens: Tensor) -> Tensor:
        streams = self.embed(tokens).view(-1, STREAMS, WIDTH)
        logits: Tensor = self.predict(self.head(self.blocks(streams)))
        return logits


def parse_arguments(given: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=pathlib.Path, help="of checkpoints; the latest is resumed")
    parser.add_argument("--steps", type=int, default=100, help="in all, with those resumed")
    parser.add_argument(
        "--device",
        choices=["cpu", "cuda"],
        default="cuda" if torch.cuda.is_available() else "cpu",
        help="cuda takes one GPU for each process",
    )
    options = parser.parse_args(given)
    if options.steps < 1:
        parser.error(f"--steps is {options.steps}; expected 1 or more")
    if options.folder.exists() and not options.folder.is_dir():
        parser.error(f"{options.folder} is not a folder")
    return options


def report(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def state_of(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def resume(model: nn.Module, optimizer: torch.optim.Optimizer, folder: pathlib.Path) -> int:
    """Loads the latest checkpoint, if there is one, and returns the steps that it had taken."""
    # A checkpoint's metadata is written last, so one that was cut short has none.
    names = [file.parent.name.removeprefix("step-") for file in folder.glob("step-*/.metadata")]
    done = max((int(name) for name in names if name.isdecimal()), default=0)
    if done > 0:
        state = state_of(model, optimizer)
        load(state, checkpoint_id=folder / f"step-{done}")
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        report(f"Resumed from step {done} on {dist.get_world_size()} processes")
    return done


def train(options: argparse.Namespace) -> list[float]:
    """Returns the loss of each step taken."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    mesh = init_device_mesh(options.device, (ranks,))
    torch.manual_seed(0)
    model = Model()
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    optimizer = rabbet.optim.AdamW(model.parameters(), lr=3e-3, max_grad_norm=1.0)
    done = resume(model, optimizer, options.folder)

    text = bytearray("\n".join(topics[name] for name in sorted(topics)).encode())
    windows = torch.frombuffer(text, dtype=torch.uint8).unfold(0, CONTEXT + 1, 1)
    losses = []
    for step in range(done + 1, options.steps + 1):
        rows = torch.randint(len(windows), (BATCH,), generator=torch.Generator().manual_seed(step))
        batch = windows[rows[rank::ranks]].to(options.device, torch.int64)
        logits = model(batch[:, :-1])
        share = nn.functional.cross_entropy(logits, batch[:, -1], reduction="sum") / BATCH
        (share * ranks).backward()  # FSDP2 averages over the ranks.
        optimizer.step()
        optimizer.zero_grad()
        loss = share.detach()
        dist.all_reduce(loss)
        losses.append(loss.item())
        if step % 20 == 0 or step == options.steps:
            report(f"step {step}: loss {losses[-1]:.4f}, gradient norm {optimizer.grad_norm:.4f}")

    if losses:
        checkpoint = options.folder / f"step-{options.steps}"
        save(state_of(model, optimizer), checkpoint_id=checkpoint)
        report(f"Wrote {checkpoint}")
    return losses


def main() -> None:
    options = parse_arguments()
    if "LOCAL_RANK" not in os.environ:
        raise SystemExit(f"Start this with torchrun: torchrun --nproc-per-node 2 {__file__} FOLDER")
    if options.device == "cuda":
        wanted, gpus = int(os.environ["LOCAL_WORLD_SIZE"]), torch.cuda.device_count()
        if wanted > gpus:
            raise SystemExit(f"{wanted} processes, but {gpus} GPUs; start fewer, or --device cpu.")
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if options.device == "cuda" else "gloo")
    train(options)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
