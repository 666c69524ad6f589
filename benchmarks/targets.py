"""Search for sizes and speeds, and plot the results with the peers' int8 in docs/front.svg."""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.common.measure import (
    WORKLOADS_FOLDER,
    Validation,
    compress,
    describe_machine,
    table,
)
from benchmarks.common.peer_tools import PEERS, Job, load_torchscript
from benchmarks.common.plots import save_plot
from benchmarks.peers import MODELS, Result, medians
from benchmarks.workloads import WORKLOADS

# A size is over the original's, and a speed over that of the model's own int8 file.
TARGETS = {"resnet50": ["1.25x", "12%"], "distilbert": ["1.5x"]}
OURS = "tchpress"
TURNS, CALLS = 40, 5


@dataclass
class Point:
    tool: str
    label: str
    size: float
    speed: float
    top1: float
    divergence: float
    seconds: float


def run_tchpress(folder: Path, label: str, flags: list[str], keeps: bool) -> Result:
    file = folder / "targets" / f"{label}.pt"
    record = file.with_name(f"seconds for {label}")
    if not (keeps and record.exists()):
        record.write_text(str(compress(folder, file, *flags).seconds))
    return Result(load_torchscript(file), file, float(record.read_text()))


def search_for_each(name: str, keeps: bool) -> dict[str, Result]:
    folder = WORKLOADS_FOLDER / name
    costs = folder / "targets" / "costs.json"
    costs.parent.mkdir(exist_ok=True)
    if not keeps:
        costs.unlink(missing_ok=True)
    # The recipe meets this target at once, and leaves its own speed-up among the costs.
    timed = ["--costs", str(costs), "--target-speedup"]
    results = {"int8": run_tchpress(folder, "int8", [*timed, "1"], keeps)}
    for target in TARGETS[name]:
        flags = ["--target-size", target]
        if target.endswith("x"):
            flags = [*timed, str(float(target[:-1]) * json.loads(costs.read_text())["speedup"])]
        results[target] = run_tchpress(folder, target.replace(".", "_"), flags, keeps)
    return results


def run_peers(name: str, data: Path) -> dict[str, Result]:
    model, calibration, _ = WORKLOADS[name](data)
    inputs = {key: tensor.contiguous() for key, tensor in calibration.items() if key != "labels"}
    results = {}
    for tool, peer in PEERS.items():
        file = WORKLOADS_FOLDER / name / "targets" / peer.file_name
        peer.write(Job(model.eval(), inputs, name == "distilbert"), file)
        results[tool] = Result(peer.load(file), file, 0)
    return results


def measure(name: str, results: dict[str, Result]) -> list[Point]:
    data = Validation(WORKLOADS_FOLDER / name)
    everything = {"float": Result(load_torchscript(data.original), data.original, 0), **results}
    times = medians([result.run for result in everything.values()], data.first(1), TURNS, CALLS)
    points = []
    for (label, result), milliseconds in zip(everything.items(), times, strict=True):
        answers = data.reference if label == "float" else data.answers_of(result.run)
        is_ours = label not in ("float", *PEERS)
        # A search also writes its config under the model's name.
        size = result.file.stat().st_size if is_ours else result.size()
        points.append(
            Point(
                tool=OURS if is_ours else label,
                label=label if is_ours else "",
                size=size / data.original.stat().st_size,
                speed=times[0] / milliseconds,
                top1=data.top1(answers),
                divergence=data.divergence(answers),
                seconds=result.seconds,
            )
        )
    return points


def rows(name: str, points: list[Point]) -> list[list[str]]:
    int8 = next(point for point in points if point.label == "int8")
    return [
        [
            MODELS[name] if point.tool == "float" else "",
            f"{point.tool} {point.label}".strip(),
            f"{point.size:.1%}",
            f"{point.speed:.2f}",
            f"{point.speed / int8.speed:.2f}",
            f"{point.top1:.1%}",
            f"{point.divergence:.4f}",
            f"{point.seconds / 60:.1f}" if point.seconds else "",
        ]
        for point in points
    ]


def draw(panel: Axes, points: list[Point], figure: str) -> None:
    original, *others = points
    panel.axhline(100 * original.top1, color="grey", linewidth=0.8, linestyle=":", label="float")
    ours = [point for point in others if point.tool == OURS]
    # A file that was searched for its size is on the front of sizes, and so for speed.
    suffix = "%" if figure == "size" else "x"
    front = [point for point in ours if point.label == "int8" or point.label.endswith(suffix)]
    front = sorted(front if len(front) > 1 else ours, key=lambda point: getattr(point, figure))
    places = [(getattr(point, figure), 100 * point.top1) for point in front]
    panel.plot(*zip(*places, strict=True), marker="o", label=OURS)
    for point, place in zip(front, places, strict=True):
        panel.annotate(point.label, place, xytext=(4, 4), textcoords="offset points", fontsize=8)
    for point in others:
        if point.tool != OURS:
            panel.plot(getattr(point, figure), 100 * point.top1, "s", label=f"{point.tool} int8")
    panel.margins(0.12)


def plot(results: dict[str, list[Point]], machine: str) -> None:
    figure = Figure((9, 3.1 * len(results)), layout="constrained")
    panels = figure.subplots(len(results), 2, sharey="row", squeeze=False)
    for (by_size, by_speed), (name, points) in zip(panels, results.items(), strict=True):
        draw(by_size, points, "size")
        draw(by_speed, points, "speed")
        by_size.set(xlabel="size over float's", ylabel=f"{MODELS[name]}, top-1 in %")
        by_speed.set(xlabel="speed over float's, batch 1")
    save_plot(figure, "front.svg", machine)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="as for workloads.py")
    parser.add_argument("--models", nargs="+", default=list(TARGETS), choices=TARGETS)
    parser.add_argument("--keep", action="store_true", help="reuse the searches of an earlier run")
    options = parser.parse_args()
    machine, results = describe_machine(), {}
    for name in options.models:
        if not (WORKLOADS_FOLDER / name / "model.pt").exists():
            raise SystemExit(f"there is no {name} yet; run `benchmarks/run workloads DATA {name}`")
        ours = search_for_each(name, options.keep)
        results[name] = measure(name, run_peers(name, options.data) | ours)
    plot(results, machine)
    header = ["model", "file", "size", "speed", "over our int8", "top-1", "KL", "minutes to make"]
    print(table(header, [row for name, points in results.items() for row in rows(name, points)]))


if __name__ == "__main__":
    torch.manual_seed(0)
    main()
