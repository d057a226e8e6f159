"""Train a binary network on scikit-learn's digits, freeze it, and compare the two.

    python examples/binary_mlp.py [--epochs N] [--width N]

Runs on the GPU if there is one. Every weight and every layer's input is one bit, the pixels too.
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from tqdm import trange

from rabbet.nn import BinaryLinear, freeze_binary

BATCH = 64
LEVELS = 8


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is too few; expected 1 or more")
    return int(text)


def load(device: str) -> tuple[Tensor, Tensor]:
    """The digits, shuffled. A sign keeps one bit, so a pixel is given as its side of 8 levels."""
    pixels, labels = (torch.as_tensor(x, device=device) for x in load_digits(return_X_y=True))
    levels = torch.linspace(0.5, 14.5, LEVELS, device=device)
    order = torch.randperm(len(labels))
    return (pixels.float()[order, :, None] - levels).flatten(1), labels[order]


def train(model: nn.Module, inputs: Tensor, labels: Tensor, epochs: int) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    latent = [layer.weight for layer in model.modules() if isinstance(layer, BinaryLinear)]
    progress = trange(epochs, unit="epoch")
    for _ in progress:
        for rows in torch.randperm(len(labels)).tensor_split(len(labels) // BATCH):
            loss = nn.functional.cross_entropy(model(inputs[rows]), labels[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            # Past 1 a latent weight gets no gradient, and its sign would never change again.
            for weight in latent:
                weight.detach().clamp_(-1, 1)
        schedule.step()
        progress.set_postfix(loss=f"{loss.item():.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--epochs", type=positive, default=20)
    parser.add_argument("--width", type=positive, default=256, help="of the two hidden layers")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    inputs, labels = load(device)
    split, width = len(labels) * 4 // 5, arguments.width
    model = nn.Sequential(
        BinaryLinear(inputs.shape[1], width),
        nn.BatchNorm1d(width),
        BinaryLinear(width, width),
        nn.BatchNorm1d(width),
        BinaryLinear(width, 10),
        nn.BatchNorm1d(10),
    ).to(device)
    train(model, inputs[:split], labels[:split], arguments.epochs)

    print(f"{len(labels) - split} held-out digits, on {device}")
    predictions = []
    for name, network in (("trained", model.eval()), ("frozen", freeze_binary(model))):
        with torch.no_grad():
            predictions.append(network(inputs[split:]).argmax(1))
        accuracy = (predictions[-1] == labels[split:]).float().mean()
        size = sum(tensor.nbytes for tensor in network.state_dict().values())
        print(f"{name}: accuracy {accuracy:.1%}, {size / 1000:.1f} kB")
    print(f"predictions that differ: {(predictions[0] != predictions[1]).sum()}")


if __name__ == "__main__":
    main()
