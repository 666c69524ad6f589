"""Run the `prune` recipe with calibration data alone, and compare it with an unpruned copy."""

import json
import tempfile
from pathlib import Path

from benchmarks.common.measure import (
    WORKLOADS_FOLDER,
    Validation,
    compress,
    latencies,
    print_header,
    print_row,
    start,
)

BATCH_SIZE, ROUNDS = 16, 7


def compare(name: str, folder: Path, scratch: Path) -> None:
    # A copy has its BatchNorm folded too, so the ratio is that of pruning alone.
    (scratch / "copy.json").write_text(json.dumps({"compression": []}))
    plans = {"copy": ["--config", str(scratch / "copy.json")]}
    plans["prune"] = ["--recipe", "prune"]
    files, reports, costs = [], [], []
    for label, plan in plans.items():
        files.append(scratch / f"{label}.pt")
        costs.append(compress(folder, files[-1], *plan, "--report", str(scratch / "report.json")))
        reports.append(json.loads((scratch / "report.json").read_text()))
    data = Validation(folder)
    timings = latencies(files, data.first(BATCH_SIZE), ROUNDS)
    for label, file, report, cost, timing in zip(
        plans, files, reports, costs, timings, strict=True
    ):
        answers = data.answers(file)
        print_row(
            name,
            label,
            *(
                f"{report['after'][key] / report['before'][key]:.1%}"
                for key in ("flops", "file_bytes")
            ),
            f"{data.top1(answers):.1%}",
            f"{data.divergence(answers):.3f}",
            f"{timings[0] / timing:.2f}",
            f"{cost.seconds:.0f} s, {cost.peak_bytes / 1e9:.1f} GB",
        )


def main() -> None:
    options = start(__doc__)
    speed = f"speed, batch {BATCH_SIZE}"
    print_header("model", "recipe", "FLOPs", "size", "top-1", "KL", speed, "`compress`")
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.models:
            compare(name, WORKLOADS_FOLDER / name, Path(scratch))


if __name__ == "__main__":
    main()
