"""Sets the verdict from held-back samples beside the one from the whole validation set, and counts
how often a few random samples would take a classifier to the wrong side of the limit for `good`."""

import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch

from benchmarks.common.measure import (
    BINARY,
    WORKLOADS_FOLDER,
    Validation,
    compress,
    print_header,
    print_row,
    start,
)

RECIPES = {
    "resnet18": ("int8", "prune"),
    "resnet50": ("int8", "prune"),
    "distilbert": ("int8",),
    "minilm": ("int8",),
    "vit": ("int8",),
}
GOOD_KL = 0.04
DRAWS = 10_000
DRAW_SIZES = (8, 20, 40)


def cell(evaluation: dict[str, Any]) -> str:
    (output,) = evaluation["outputs"]
    is_by_noise = output["judged_as"] == "values"
    figure = (
        f"{output['centred_snr_db']:.1f} dB" if is_by_noise else f"KL {output['kl_divergence']:.4f}"
    )
    return f"{evaluation['verdict']['level']}, {figure} on {evaluation['samples']}"


def misleading_draws(folder: Path, file: Path) -> str:
    data = Validation(folder)
    divergences = data.divergences(data.answers(file))
    orders = torch.rand(DRAWS, len(divergences)).argsort(1)
    is_good = divergences.mean() <= GOOD_KL
    passes = (divergences[orders[:, :size]].mean(1) <= GOOD_KL for size in DRAW_SIZES)
    return ", ".join(f"{(passed != is_good).float().mean():.1%}" for passed in passes)


def main() -> None:
    options = start(__doc__, list(RECIPES))
    torch.manual_seed(0)
    draws = f"misleading draws of {', '.join(map(str, DRAW_SIZES))}"
    print_header("model", "recipe", "on held-back samples", "on the validation set", draws)
    for name in options.models:
        folder = WORKLOADS_FOLDER / name
        for recipe in RECIPES[name]:
            with tempfile.TemporaryDirectory() as scratch:
                file, report = Path(scratch, "model.pt"), Path(scratch, "report.json")
                compress(folder, file, "--recipe", recipe, "--report", str(report))
                held_back = json.loads(report.read_text())["evaluation"]
                data = [
                    "--val",
                    folder / "validation.safetensors",
                    "--against",
                    folder / "model.pt",
                ]
                whole = json.loads(subprocess.check_output([BINARY, "eval", file, *data, "--json"]))
                has_classes = whole["outputs"][0]["judged_as"] != "values"
                misleading = misleading_draws(folder, file) if has_classes else ""
            print_row(name, f"`{recipe}`", cell(held_back), cell(whole), misleading)


if __name__ == "__main__":
    main()
