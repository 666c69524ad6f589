"""Run the int8 recipes beside the peers, and write the results into docs/benchmarks.md."""

import argparse
import re
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

import torch
from matplotlib.figure import Figure

from benchmarks.common.measure import (
    BINARY,
    WORKLOADS_FOLDER,
    Validation,
    compress,
    describe_machine,
    load_native_kernels,
    table,
)
from benchmarks.common.peer_tools import PEERS, Inputs, Job, Runner, load_torchscript
from benchmarks.common.plots import DOCS, save_plot
from benchmarks.workloads import WORKLOADS, write

MODELS = {
    "resnet18": "ResNet-18",
    "resnet50": "ResNet-50",
    "mobilenet": "MobileNetV2",
    "distilbert": "DistilBERT",
}
RECIPES = {"resnet50": ["int8", "int8-fast"]}
OURS = "tchpress `int8`"
NATIVE = "tchpress `int8`, `native`"
RIVALS = ["ONNX Runtime", "OpenVINO"]
# For each batch size: the turns that a file gets, and the timed calls in one.
TURNS = {1: (20, 5), 16: (7, 1)}
PAUSE_SECONDS = 0.03
# Prints the second call over the steady one, in a process that has not yet run anything.
SECOND_CALL = """
import statistics, sys, timeit, torch
from safetensors.torch import load_file
torch.set_grad_enabled(False)
inputs = {name: rows[:1] for name, rows in load_file(sys.argv[2]).items() if name != "labels"}
model = torch.jit.load(sys.argv[1])
times = timeit.repeat(lambda: model(**inputs), number=1, repeat=25)
print(times[1] / statistics.median(times[5:]))
"""


@dataclass
class Result:
    run: Runner
    file: Path
    seconds: float
    scores: list[str] = field(default_factory=list)
    milliseconds: dict[int, float] = field(default_factory=dict)
    on_one_thread: dict[int, float] = field(default_factory=dict)

    def size(self) -> int:
        """OpenVINO keeps its weights in a second file."""
        return sum(file.stat().st_size for file in self.file.parent.glob(f"{self.file.stem}.*"))


Results = dict[str, dict[str, Result]]


def compress_with_each(name: str, data: Path, folder: Path) -> dict[str, Result]:
    workload = model, calibration, _ = WORKLOADS[name](data)
    write(workload, folder)
    inputs = {key: tensor.contiguous() for key, tensor in calibration.items() if key != "labels"}
    results = {"float": Result(load_torchscript(folder / "model.pt"), folder / "model.pt", 0)}
    for tool, peer in PEERS.items():
        file, began = folder / peer.file_name, time.perf_counter()
        peer.write(Job(model, inputs, name == "distilbert"), file)
        seconds = time.perf_counter() - began
        results[tool] = Result(peer.load(file), file, seconds)
    for recipe in RECIPES.get(name, ["int8"]):
        file = folder / f"{recipe}.pt"
        seconds = compress(folder, file, "--recipe", recipe).seconds
        results[f"tchpress `{recipe}`"] = Result(load_torchscript(file), file, seconds)
    file = folder / "native.pt"
    seconds = compress(folder, file, "--export", "native").seconds
    results[NATIVE] = Result(load_torchscript(file), file, seconds)
    return results


def medians(runners: list[Runner], inputs: Inputs, turns: int, calls: int) -> list[float]:
    """A pause lets the last thread pool rest, and before short calls an untimed one wakes the
    next."""
    times: list[list[float]] = [[] for _ in runners]
    for turn in range(turns + 1):
        for run, seconds in zip(runners, times, strict=True):
            time.sleep(PAUSE_SECONDS)
            if calls > 1 or turn == 0:
                run(inputs)
            for _ in range(calls):
                began = time.perf_counter()
                run(inputs)
                seconds.append(time.perf_counter() - began)
    return [1000 * statistics.median(seconds[calls:]) for seconds in times]


def measure(results: dict[str, Result], folder: Path, is_trained: bool) -> None:
    data = Validation(folder)
    for size, (turns, calls) in TURNS.items():
        found = medians([result.run for result in results.values()], data.first(size), turns, calls)
        for result, milliseconds in zip(results.values(), found, strict=True):
            result.milliseconds[size] = milliseconds
    for tool, result in results.items():
        result.scores = ["", ""]
        if is_trained:
            answers = data.reference if tool == "float" else data.answers_of(result.run)
            result.scores = [f"{data.top1(answers):.1%}", f"{data.divergence(answers):.4f}"]


def measure_on_one_thread(results: dict[str, Result], folder: Path) -> None:
    threads, data = torch.get_num_threads(), Validation(folder)
    torch.set_num_threads(1)
    tools = [*RIVALS, OURS, NATIVE]
    # A peer takes its number of threads as it is loaded.
    runners = [PEERS[t].load(results[t].file) if t in PEERS else results[t].run for t in tools]
    for size, (turns, calls) in TURNS.items():
        found = medians(runners, data.first(size), turns, calls)
        for tool, milliseconds in zip(tools, found, strict=True):
            results[tool].on_one_thread[size] = milliseconds
    torch.set_num_threads(threads)


def number_from(*command: str | Path) -> float:
    return float(subprocess.run(command, check=True, capture_output=True).stdout)


def second_call(file: Path) -> float:
    data = file.with_name("calibration.safetensors")
    return statistics.median(
        number_from(sys.executable, "-c", SECOND_CALL, file, data) for _ in range(3)
    )


def files_table(results: Results) -> str:
    rows = [
        [
            MODELS[name] if tool == "float" else "",
            tool,
            f"{result.size() / files['float'].size():.1%}",
            *result.scores,
            *(f"{milliseconds:.1f}" for milliseconds in result.milliseconds.values()),
            f"{result.seconds:.0f}" if result.seconds else "",
        ]
        for name, files in results.items()
        for tool, result in files.items()
    ]
    batches = [f"ms, batch {size}" for size in TURNS]
    return table(["model", "file", "size", "top-1", "KL", *batches, "seconds to make"], rows)


def ratios_table(results: Results) -> str:
    def row(tool: str, is_alone: bool) -> list[str]:
        def ratios(files: dict[str, Result]) -> list[float]:
            ours, theirs = (
                result.on_one_thread if is_alone else result.milliseconds
                for result in (files[tool], files["ONNX Runtime"])
            )
            return [ours[size] / theirs[size] for size in TURNS]

        every = [ratios(files) for files in results.values()]
        mean = statistics.geometric_mean(ratio for pair in every for ratio in pair)
        cells = [" / ".join(f"{ratio:.2f}" for ratio in pair) for pair in every]
        return [tool, str(1 if is_alone else torch.get_num_threads()), *cells, f"**{mean:.2f}**"]

    rows = [
        row(tool, is_alone) for tool in ("OpenVINO", OURS, NATIVE) for is_alone in (True, False)
    ]
    calls = [f"{second_call(files[OURS].file):.2f}" for files in results.values()]
    rows.append([f"{OURS}: its second call over its steady one", "", *calls, ""])
    header = ["time over ONNX Runtime's, batch 1 / 16", "threads", *(MODELS[n] for n in results)]
    return table([*header, "geometric mean"], rows)


def resnet50_table(files: dict[str, Result]) -> str:
    theirs = files["OpenVINO"]
    overhead = BINARY.parent / "examples/executor_overhead", files["float"].file, "1x3x224x224"
    figures = {
        "`compress` over NNCF with OpenVINO": files[OURS].seconds / theirs.seconds,
        "the same with `int8-fast`": files["tchpress `int8-fast`"].seconds / theirs.seconds,
        "a session without hooks over `CModule::forward`": number_from(*overhead),
    }
    return table(["ResNet-50", "ratio"], [[key, f"{ratio:.2f}"] for key, ratio in figures.items()])


def plot(results: Results, machine: str) -> None:
    figure, tools = Figure((9, 3.4), layout="constrained"), [*PEERS, OURS, NATIVE]
    panels = figure.subplots(1, len(TURNS), sharey=True)
    for panel, size in zip(panels, TURNS, strict=True):
        for at, tool in enumerate(tools):
            speeds = [
                files["float"].milliseconds[size] / files[tool].milliseconds[size]
                for files in results.values()
            ]
            places = [position + 0.17 * (at - 2) for position in range(len(speeds))]
            panel.bar(places, speeds, 0.16, label=tool.replace("`", ""))
        panel.set_xticks(range(len(results)), [MODELS[name] for name in results])
        panel.set_title(f"batch {size}")
    panels[0].set_ylabel("speed over float TorchScript")
    save_plot(figure, "benchmarks.svg", machine)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="as for workloads.py")
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    options = parser.parse_args()
    load_native_kernels()
    machine, results = describe_machine(), {}
    for name in options.models:
        folder = WORKLOADS_FOLDER / name
        results[name] = compress_with_each(name, options.data, folder)
        measure(results[name], folder, is_trained=name != "mobilenet")
        measure_on_one_thread(results[name], folder)
        print(files_table({name: results[name]}), flush=True)
    peers = ", ".join(f"{name} {version(name)}" for name in ("onnxruntime", "openvino", "nncf"))
    parts = [f"{machine}, {peers}.", "![Speed over float](benchmarks.svg)"]
    parts += [files_table(results), ratios_table(results)]
    if "resnet50" in results:
        parts.append(resnet50_table(results["resnet50"]))
    plot(results, machine)
    page, text = DOCS / "benchmarks.md", "\n\n".join(parts)
    between = r"(?s)(?<=<!-- benchmarks/run peers -->\n).*(?=<!-- end -->)"
    page.write_text(re.sub(between, lambda _: f"\n{text}\n\n", page.read_text()))
    print(text)


if __name__ == "__main__":
    torch.manual_seed(0)
    main()
