"""Train the embedded model and write it with a sample of its data.

    python scripts/train_embedded.py assets/fashion-mnist [--data DIR] [--epochs N]

DIR holds Fashion-MNIST's four .gz files; Debian's dataset-fashion-mnist installs the default.
"""

import argparse
import gzip
import warnings
import zipfile
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn

DEBIAN_DATA = Path("/usr/share/datasets/fashion-mnist")
PIXEL_MEAN, PIXEL_STD = 0.286, 0.353
BATCH_SIZE = 128
CALIBRATION_SAMPLES, VALIDATION_SAMPLES = 128, 500


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.relu = nn.ReLU(inplace=True)
        self.shortcut: nn.Module = nn.Identity()
        if stride > 1:
            projection = nn.Conv2d(inputs, outputs, 1, stride, bias=False)
            self.shortcut = nn.Sequential(projection, nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        y += self.shortcut(x)
        return self.relu(y)


class FashionNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU()
        )
        self.blocks = nn.Sequential(
            Block(16, 16, 1), Block(16, 32, 2), Block(32, 64, 2), Block(64, 64, 1)
        )
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.dropout = nn.Dropout(0.1)
        self.classifier = nn.Linear(64, 10)

    def forward(self, x: Tensor) -> Tensor:
        features = self.pool(self.blocks(self.stem(x))).flatten(1)
        return self.classifier(self.dropout(features))


def read_split(folder: Path, split: str) -> tuple[Tensor, Tensor]:
    def payload(name: str, header_bytes: int) -> Tensor:
        raw = gzip.decompress((folder / f"{split}-{name}-ubyte.gz").read_bytes())
        return torch.from_numpy(np.frombuffer(raw, np.uint8, offset=header_bytes).copy())

    pixels = payload("images-idx3", 16).view(-1, 1, 28, 28) / 255
    return (pixels - PIXEL_MEAN) / PIXEL_STD, payload("labels-idx1", 8).long()


def train(model: nn.Module, images: Tensor, labels: Tensor, epochs: int) -> None:
    steps = len(images) // BATCH_SIZE
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=5e-4, nesterov=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=epochs * steps)
    for epoch in range(epochs):
        for rows in torch.randperm(len(images)).split(BATCH_SIZE)[:steps]:
            mirrored = torch.rand(len(rows), 1, 1, 1) < 0.5
            x = torch.where(mirrored, images[rows].flip(3), images[rows])
            loss = F.cross_entropy(model(x), labels[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
        print(f"epoch {epoch + 1}: loss {loss.item():.3f}", flush=True)


def strip_debug_records(path: Path) -> None:
    """They hold the source paths of the machine that traced the model."""
    with zipfile.ZipFile(path) as archive:
        kept = {n: archive.read(n) for n in archive.namelist() if not n.endswith(".debug_pkl")}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in kept.items():
            archive.writestr(name, content)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--data", type=Path, default=DEBIAN_DATA)
    parser.add_argument("--epochs", type=int, default=8)
    options = parser.parse_args()
    torch.manual_seed(0)
    images, labels = read_split(options.data, "train")
    test_images, test_labels = read_split(options.data, "t10k")
    model = FashionNet()
    train(model, images, labels, options.epochs)

    options.output.mkdir(parents=True, exist_ok=True)
    model.eval()
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        guesses = torch.cat([model(x).argmax(1) for x in test_images.split(500)])
        print(f"test accuracy {(guesses == test_labels).float().mean():.2%}")
        torch.jit.trace(model, images[:2]).save(options.output / "model.pt")
    strip_debug_records(options.output / "model.pt")
    for name, x, y, count in (
        ("calibration", images, labels, CALIBRATION_SAMPLES),
        ("validation", test_images, test_labels, VALIDATION_SAMPLES),
    ):
        save_file({"x": x[:count], "labels": y[:count]}, options.output / f"{name}.safetensors")


if __name__ == "__main__":
    main()
