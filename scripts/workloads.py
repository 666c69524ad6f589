"""Build the benchmark workloads: pretrained TorchScript models and their data.

    python scripts/workloads.py DATA OUT [NAME ...]

DATA/imagenet-sample/{calibration,validation} hold 224x224 JPEG files, each named by its class.
Each workload becomes OUT/NAME/{model.pt,calibration.safetensors,validation.safetensors}.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

WORKLOADS = {"resnet18": "resnet18.a1_in1k", "resnet50": "resnet50.a1_in1k"}
Samples = dict[str, torch.Tensor]
Workload = tuple[torch.nn.Module, Samples, Samples]


def images(folder: Path) -> Samples:
    files = sorted(folder.glob("*.jpg"))
    pixels = torch.from_numpy(np.stack([np.asarray(Image.open(f)) for f in files])) / 255
    x = (pixels - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    return {"x": x.permute(0, 3, 1, 2), "labels": torch.tensor([int(f.stem) for f in files])}


def pretrained(name: str) -> torch.nn.Module:
    return timm.create_model(WORKLOADS[name], pretrained=True).eval()


def image_classifier(name: str, data: Path) -> Workload:
    root = data / "imagenet-sample"
    return pretrained(name), images(root / "calibration"), images(root / "validation")


def arguments(samples: Samples, rows: slice) -> tuple[torch.Tensor, ...]:
    return tuple(t[rows].contiguous() for name, t in samples.items() if name != "labels")


def write(workload: Workload, folder: Path) -> None:
    model, calibration, validation = workload
    folder.mkdir(parents=True, exist_ok=True)
    for name, samples in (("calibration", calibration), ("validation", validation)):
        save_file({k: t.contiguous() for k, t in samples.items()}, folder / f"{name}.safetensors")
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        torch.jit.trace(model.eval(), arguments(calibration, slice(2))).save(folder / "model.pt")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("names", nargs="*", default=list(WORKLOADS))
    options = parser.parse_args()
    for name in options.names:
        write(image_classifier(name, options.data), options.out / name)


if __name__ == "__main__":
    main()
