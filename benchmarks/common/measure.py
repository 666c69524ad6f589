"""What the benchmark scripts share: running tchpress, scoring and timing files, printing tables."""

import argparse
import json
import os
import re
import statistics
import subprocess
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

# benchmarks/run sets both.
BINARY = Path(os.environ["TCHPRESS"])
WORKLOADS_FOLDER = Path(os.environ["WORKLOADS"])
WARM_UP_CALLS = 3
POLL_SECONDS = 0.01


@dataclass
class Cost:
    seconds: float
    # Of memory that the system cannot take back, so without mapped files.
    peak_bytes: int


def start(
    description: str | None, models: Sequence[str] = ("resnet18", "resnet50")
) -> argparse.Namespace:
    """Reads the command line, and prints the machine that the figures are for."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--models", nargs="+", default=models, choices=models)
    options = parser.parse_args()
    for name in options.models:
        if not (WORKLOADS_FOLDER / name / "model.pt").exists():
            raise SystemExit(f"there is no {name} yet; run `benchmarks/run workloads DATA {name}`")
    describe_machine()
    return options


def describe_machine() -> str:
    """Prints it too, and sets PyTorch up for measuring."""
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    info = Path("/proc/cpuinfo").read_text()
    name = re.findall(r"model name\s*: (.*)", info)[0]
    instructions = torch.backends.cpu.get_cpu_capability()
    vnni = "with" if "vnni" in info else "without"
    threads = f"{torch.get_num_threads()} threads"
    machine = f"{name} ({instructions} {vnni} VNNI), {threads}, torch {version('torch')}"
    print(machine, end="\n\n")
    return machine


def load_native_kernels() -> None:
    torch.ops.load_library(BINARY.with_name("libtchpress_kernels.so"))


def run_tchpress(*arguments: str | Path) -> Cost:
    began = time.perf_counter()
    # The system's own record of the peak counts mapped files, so the process is watched instead.
    with subprocess.Popen([BINARY, *arguments], stdout=subprocess.DEVNULL) as run:
        peak = 0
        while run.poll() is None:
            status = Path(f"/proc/{run.pid}/status").read_text()
            sizes = re.findall(r"(?:RssAnon|RssShmem|VmSwap):\s*(\d+)", status)
            peak = max(peak, 1024 * sum(map(int, sizes)))
            time.sleep(POLL_SECONDS)
    if run.returncode:
        raise SystemExit(f"tchpress failed: {' '.join(map(str, arguments))}")
    return Cost(time.perf_counter() - began, peak)


def compress(folder: Path, output: Path, *flags: str, has_data: bool = True) -> Cost:
    data = ["--data", str(folder / "calibration.safetensors")] if has_data else []
    return run_tchpress("compress", folder / "model.pt", *data, "-o", output, *flags)


def in_batches(run: Callable[[dict[str, Tensor]], Tensor], inputs: dict[str, Tensor]) -> Tensor:
    batches = zip(*(tensor.split(8) for tensor in inputs.values()), strict=True)
    return torch.cat([run(dict(zip(inputs, batch, strict=True))) for batch in batches])


def outputs(file: Path, inputs: dict[str, Tensor]) -> Tensor:
    model = torch.jit.load(file)
    return in_batches(lambda batch: model(**batch), inputs)


def config_flags(folder: Path, compression: object) -> list[str]:
    (folder / "config.json").write_text(json.dumps({"compression": compression}))
    return ["--config", str(folder / "config.json")]


def share_of_size(file: Path, folder: Path) -> str:
    return f"{file.stat().st_size / (folder / 'model.pt').stat().st_size:.1%}"


class Validation:
    """A workload's validation set, and the float model's answers on it."""

    def __init__(self, folder: Path) -> None:
        tensors = load_file(folder / "validation.safetensors")
        self.labels, self.inputs = tensors.pop("labels"), tensors
        self.original = folder / "model.pt"

    @cached_property
    def reference(self) -> Tensor:
        return self.answers(self.original)

    def first(self, count: int) -> dict[str, Tensor]:
        return {name: tensor[:count] for name, tensor in self.inputs.items()}

    def answers(self, file: Path) -> Tensor:
        return outputs(file, self.inputs).log_softmax(1)

    def answers_of(self, run: Callable[[dict[str, Tensor]], Tensor]) -> Tensor:
        return in_batches(run, self.inputs).log_softmax(1)

    def top1(self, answers: Tensor) -> float:
        return (answers.argmax(1) == self.labels).float().mean().item()

    def divergences(self, answers: Tensor) -> Tensor:
        return (self.reference.exp() * (self.reference - answers)).sum(1)

    def divergence(self, answers: Tensor) -> float:
        return self.divergences(answers).mean().item()


def latencies(files: Sequence[Path], inputs: dict[str, Tensor], rounds: int) -> list[float]:
    """Median milliseconds. The files take turns, so that a change in load meets all alike."""
    models = [torch.jit.load(file) for file in files]
    times: list[list[float]] = [[] for _ in models]
    for _ in range(WARM_UP_CALLS + rounds):
        for model, seconds in zip(models, times, strict=True):
            began = time.perf_counter()
            model(**inputs)
            seconds.append(time.perf_counter() - began)
    return [1000 * statistics.median(seconds[WARM_UP_CALLS:]) for seconds in times]


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def print_header(*cells: str) -> None:
    print(table(cells, []))


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)
