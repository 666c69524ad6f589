"""Time text encoders on sentences of their own lengths, beside ONNX Runtime and OpenVINO."""

import statistics
import time
from collections import defaultdict
from pathlib import Path

import torch

from benchmarks.common import fidelity
from benchmarks.common.measure import (
    WORKLOADS_FOLDER,
    Validation,
    compress,
    describe_machine,
    load_native_kernels,
    table,
)
from benchmarks.common.peer_tools import PEERS, Inputs, Job, Runner, load_torchscript
from benchmarks.workloads import WORKLOADS, parse_names, write

MODELS = {"minilm": fidelity.neighbours_kept, "distilbert": fidelity.divergence}
BASELINE = "ONNX Runtime"
# For each batch size, the requests in a pass.
REQUESTS = {1: 96, 16: 6}
THREADS = (1, 2)
PASSES = 4
PAUSE_SECONDS = 0.2


def requests(inputs: Inputs, size: int) -> list[Inputs]:
    """Each is padded to its longest sentence."""
    found = []
    for start in range(0, len(inputs["attention_mask"]), size):
        rows = slice(start, start + size)
        longest = int(inputs["attention_mask"][rows].sum(1).max())
        found.append({name: tensor[rows, :longest].contiguous() for name, tensor in inputs.items()})
    return found


def write_files(name: str, data: Path, folder: Path) -> dict[str, Path]:
    workload = model, calibration, _ = WORKLOADS[name](data)
    write(workload, folder)
    inputs = {key: tensor.contiguous() for key, tensor in calibration.items() if key != "labels"}
    files = {tool: folder / f"ragged-{PEERS[tool].file_name}" for tool in (BASELINE, "OpenVINO")}
    for tool, file in files.items():
        PEERS[tool].write(Job(model, inputs, is_transformer=True, has_any_length=True), file)
    for export in ("cpu", "native"):
        files[f"`{export}`"] = folder / f"ragged-{export}.pt"
        compress(folder, files[f"`{export}`"], "--export", export)
    return files


def load(files: dict[str, Path]) -> dict[str, Runner]:
    return {
        tool: (PEERS[tool].load if tool in PEERS else load_torchscript)(file)
        for tool, file in files.items()
    }


def milliseconds(runners: dict[str, Runner], calls: list[Inputs]) -> dict[str, float]:
    """For one request, in the best pass. The first meets each shape anew, and does not count."""
    times = defaultdict(list)
    for _ in range(1 + PASSES):
        for tool, run in runners.items():
            time.sleep(PAUSE_SECONDS)
            began = time.perf_counter()
            for call in calls:
                run(call)
            times[tool].append(1000 * (time.perf_counter() - began) / len(calls))
    return {tool: min(passes[1:]) for tool, passes in times.items()}


def main() -> None:
    data, names = parse_names(__doc__, list(MODELS))
    describe_machine()
    load_native_kernels()
    all_threads = torch.get_num_threads()
    times: dict[tuple[int, int], list[dict[str, float]]] = defaultdict(list)
    scores = []
    for name in names:
        folder = WORKLOADS_FOLDER / name
        files, validation = write_files(name, data, folder), Validation(folder)
        answers = {
            tool: [torch.cat([run(call).clone() for call in requests(validation.inputs, 16)])]
            for tool, run in load({"float": validation.original, **files}).items()
        }
        scores.append([name, *(MODELS[name](answers[tool], answers["float"]) for tool in files)])
        for threads in THREADS:
            torch.set_num_threads(threads)
            runners = load(files)
            for size, count in REQUESTS.items():
                calls = requests(validation.inputs, size)[:count]
                times[size, threads].append(milliseconds(runners, calls))
        torch.set_num_threads(all_threads)
    others, rows = [tool for tool in files if tool != BASELINE], []
    for (size, threads), models in sorted(times.items()):
        row = [str(size), str(threads), " / ".join(f"{found[BASELINE]:.1f}" for found in models)]
        for tool in others:
            ratios = [found[tool] / found[BASELINE] for found in models]
            each = " / ".join(f"{ratio:.2f}" for ratio in ratios)
            row.append(f"{each}: **{statistics.geometric_mean(ratios):.2f}**")
        rows.append(row)
    print(table(["batch", "threads", f"{BASELINE}, ms", *others], rows), end="\n\n")
    print(table(["fidelity", *files], scores))


if __name__ == "__main__":
    main()
