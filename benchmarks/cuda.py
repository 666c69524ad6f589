"""Times `--export cuda` on a GPU, beside the original in float32 and in plain float16.

The models have random weights, which take as long as trained ones, so nothing is downloaded.
"""

import argparse
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torchvision
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import DistilBertConfig, DistilBertForSequenceClassification

from benchmarks.common.measure import print_header, print_row, run_tchpress

WARM_UP_CALLS = 10
ROUNDS = 50
DECODER_WIDTH = 2048


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = DistilBertForSequenceClassification(DistilBertConfig())

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x, attention_mask=x >= 0).logits


class DecoderLayer(nn.Module):
    """The products that a language model's layer makes for a new token, without its cache."""

    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(DECODER_WIDTH)
        self.qkv = nn.Linear(DECODER_WIDTH, 3 * DECODER_WIDTH, bias=False)
        self.out = nn.Linear(DECODER_WIDTH, DECODER_WIDTH, bias=False)
        self.up = nn.Linear(DECODER_WIDTH, 8 * DECODER_WIDTH, bias=False)
        self.down = nn.Linear(4 * DECODER_WIDTH, DECODER_WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.out(
            nn.functional.scaled_dot_product_attention(*self.qkv(self.norm(x)).chunk(3, -1))
        )
        gate, values = self.up(self.norm(x)).chunk(2, -1)
        return x + self.down(nn.functional.silu(gate) * values)


@dataclass
class Workload:
    build: Callable[[], nn.Module]
    sample: Callable[[int], Tensor]
    recipes: list[str]
    batch_sizes: list[int]


WORKLOADS = {
    "resnet50": Workload(
        torchvision.models.resnet50,
        lambda count: torch.randn(count, 3, 224, 224),
        ["half"],
        [1, 64],
    ),
    "distilbert": Workload(
        Classifier, lambda count: torch.randint(30000, (count, 128)), ["half", "int8"], [1, 64]
    ),
    "decoding": Workload(
        lambda: nn.Sequential(*(DecoderLayer() for _ in range(8))),
        lambda count: torch.randn(count, 1, DECODER_WIDTH),
        ["half", "int8", "int4"],
        [1],
    ),
}


def milliseconds(calls: Sequence[Callable[[], object]], device: str, rounds: int) -> list[float]:
    """Medians. The calls take turns, and each waits for the GPU."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(WARM_UP_CALLS + rounds):
        for call, seconds in zip(calls, times, strict=True):
            began = time.perf_counter()
            call()
            torch.get_device_module(device).synchronize()
            seconds.append(time.perf_counter() - began)
    return [1000 * statistics.median(seconds[WARM_UP_CALLS:]) for seconds in times]


def measure(name: str, folder: Path, device: str, rounds: int) -> None:
    workload = WORKLOADS[name]
    model, data = workload.build().eval(), workload.sample(32)
    save_file({"x": data}, folder / "data.safetensors")
    torch.jit.trace(model, data[:2]).save(folder / "model.pt")

    def narrowed(x: Tensor) -> Tensor:
        return x.half() if x.is_floating_point() else x

    example = data[:2].to(device)
    full = torch.jit.freeze(torch.jit.trace(model.to(device), example))
    plain = torch.jit.freeze(torch.jit.trace(model.half(), narrowed(example)))
    for recipe in workload.recipes:
        flags = ["--data", f"{folder}/data.safetensors", "--recipe", recipe, "--device", device]
        run_tchpress(
            "compress", folder / "model.pt", *flags, "--export", "cuda", "-o", folder / "out.pt"
        )
        ours = torch.jit.load(folder / "out.pt", map_location=device)
        for batch_size in workload.batch_sizes:
            x = workload.sample(batch_size).to(device)
            calls = [partial(full, x), partial(plain, narrowed(x)), partial(ours, x)]
            float32, float16, export = milliseconds(calls, device, rounds)
            speedups = [f"{other / export:.2f}" for other in (float32, float16)]
            print_row(name, recipe, str(batch_size), f"{export:.2f}", *speedups)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(WORKLOADS), choices=WORKLOADS)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    name = "CPU" if options.device == "cpu" else torch.cuda.get_device_name(options.device)
    print(f"{name}, torch {torch.__version__}\n")
    print_header("model", "recipe", "batch", "ms", "speed over float32", "over float16")
    for model in options.models:
        with tempfile.TemporaryDirectory() as folder:
            measure(model, Path(folder), options.device, options.rounds)


if __name__ == "__main__":
    main()
