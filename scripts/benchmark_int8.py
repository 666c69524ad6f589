"""Run the `int8` recipe and torch.ao's x86 engine on the same data, and compare the files."""

import statistics
import tempfile
from pathlib import Path

import torch
from measure import Validation, compress, latencies, print_header, print_row, start
from safetensors.torch import load_file
from torch.ao.quantization import get_default_qconfig_mapping
from torch.ao.quantization.quantize_fx import convert_fx, prepare_fx
from workloads import pretrained

ROUNDS_BY_BATCH_SIZE = {1: 60, 16: 9}


def write_torch_ao(name: str, folder: Path, output: Path) -> None:
    images = load_file(folder / "calibration.safetensors")["x"]
    observed = prepare_fx(pretrained(name), get_default_qconfig_mapping("x86"), (images[:1],))
    for batch in images.split(8):
        observed(batch)
    torch.jit.freeze(torch.jit.trace(convert_fx(observed), images[:1]).eval()).save(output)


def compare(name: str, binary: Path, folder: Path, scratch: Path) -> list[float]:
    """Prints a row for each file, and returns our latencies over torch.ao's."""
    files = {
        "float": folder / "model.pt",
        "torch.ao": scratch / "ao.pt",
        "tchpress": scratch / "ours.pt",
    }
    cost = compress(binary, folder, files["tchpress"])
    write_torch_ao(name, folder, files["torch.ao"])
    data = Validation(folder)
    timings = [
        latencies(list(files.values()), data.first(size), rounds)
        for size, rounds in ROUNDS_BY_BATCH_SIZE.items()
    ]
    for index, (tool, file) in enumerate(files.items()):
        answers = data.reference if tool == "float" else data.answers(file)
        print_row(
            name,
            tool,
            f"{file.stat().st_size / files['float'].stat().st_size:.1%}",
            f"{data.top1(answers):.1%}",
            f"{data.divergence(answers):.4f}",
            *(f"{timing[index]:.1f}" for timing in timings),
            f"{cost.seconds:.0f} s, {cost.peak_bytes / 1e9:.1f} GB" if tool == "tchpress" else "",
        )
    return [ours / theirs for _, theirs, ours in timings]


def main() -> None:
    options = start(__doc__)
    torch.backends.quantized.engine = "x86"
    batches = [f"ms, batch {size}" for size in ROUNDS_BY_BATCH_SIZE]
    print_header("model", "file", "size", "top-1", "KL", *batches, "`compress`")
    ratios = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.models:
            ratios += compare(name, options.binary, options.workloads / name, Path(scratch))
    each = ", ".join(f"{ratio:.2f}" for ratio in ratios)
    mean = statistics.geometric_mean(ratios)
    print(f"\nLatency over torch.ao's: {each}; geometric mean {mean:.2f}.")


if __name__ == "__main__":
    main()
