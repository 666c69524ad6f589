"""Calibrate on folders of photos and sound, and hold a reranker to a budget in its own metric.

DETR and Whisper are compressed twice: from a folder with the hub's preprocessor file, and from the
tensors that Hugging Face's processor makes of the same files. Both results are scored on that
processor's tensors of other files. Speech is synthesised with the program `espeak-ng`.
"""

import json
import random
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import soundfile
import transformers
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import save_file
from scipy.signal import resample_poly

from benchmarks.common.measure import (
    WORKLOADS_FOLDER,
    config_flags,
    describe_machine,
    print_header,
    print_row,
    run_tchpress,
)
from benchmarks.generation import paragraphs, sentences, speak
from benchmarks.workloads import parse_names

DETR = "facebook/detr-resnet-50"
WHISPER = "openai/whisper-tiny"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
EXPORT_SCRIPT = Path(__file__).parents[1] / "scripts" / "export_model.py"
# The photos are squares, so some are cut to another shape.
PHOTO_HEIGHTS = [224, 200]
DOCUMENTS = 20
# The recipe `int8` without its repair, which would go by the validation data.
INT8 = {"algorithm": "quantization", "preset": "mixed"}


def exported(name: str, hub_name: str, *flags: str) -> Path:
    folder = WORKLOADS_FOLDER / f"{name}-own-data"
    if not (folder / "model.pt2").exists():
        command = [sys.executable, str(EXPORT_SCRIPT), f"hf:{hub_name}", str(folder), *flags]
        subprocess.run(command, check=True, capture_output=True)
    return folder


def compress(folder: Path, name: str, *flags: str | Path) -> dict[str, Any]:
    outputs: list[str | Path] = ["-o", folder / f"{name}.pt", "--report", folder / f"{name}.json"]
    run_tchpress("compress", folder / "model.pt2", *outputs, *flags)
    report: dict[str, Any] = json.loads((folder / f"{name}.json").read_text())
    return report


def from_both(folder: Path, hub_name: str, *flags: str) -> dict[str, dict[str, Any]]:
    """The evaluations, by what the model was calibrated on."""
    settings = hf_hub_download(hub_name, "preprocessor_config.json")
    sources: dict[str, list[str | Path]] = {
        "folder": [folder / "calibration", "--preprocessor", settings],
        "tensors": [folder / "calibration.safetensors"],
    }
    validation: list[str | Path] = ["--val", folder / "validation.safetensors", *flags]
    validation += config_flags(folder, INT8)
    return {
        name: compress(folder, name, "--data", *data, *validation)["evaluation"]
        for name, data in sources.items()
    }


def detr(data: Path) -> None:
    folder = exported("detr", DETR)
    processor = transformers.AutoImageProcessor.from_pretrained(DETR)
    for part, count in (("calibration", 16), ("validation", 32)):
        shutil.rmtree(folder / part, ignore_errors=True)
        (folder / part).mkdir()
        files = random.Random(0).sample(sorted((data / "imagenet-sample" / part).iterdir()), count)
        for at, file in enumerate(files):
            photo = Image.open(file).crop((0, 0, 224, PHOTO_HEIGHTS[at % len(PHOTO_HEIGHTS)]))
            photo.save(folder / part / f"{at:02}.jpg", quality=95)
        photos = [Image.open(file) for file in sorted((folder / part).iterdir())]
        save_file(dict(processor(photos, return_tensors="pt")), folder / f"{part}.safetensors")
    print_header("DETR, calibrated on", "mAP against float", "logits, dB", "boxes, dB")
    for name, scores in from_both(folder, DETR, "--metric", "map").items():
        ratios = {output["name"]: output["snr_db"] for output in scores["outputs"]}
        noise = [f"{ratios[f'output.{key}']:.1f}" for key in ("logits", "pred_boxes")]
        print_row(name, f"{scores['metric']['score']:.1f}", *noise)


def whisper(data: Path) -> None:
    folder = exported("whisper", WHISPER, "--cache")
    extractor = transformers.AutoFeatureExtractor.from_pretrained(WHISPER)
    rate = extractor.sampling_rate
    for part, text in (("calibration", "valid.txt"), ("validation", "test.txt")):
        files = speak(sentences(data / "wikitext2" / text, 24), folder / part)
        sounds = [resample_poly(sound, rate, own) for sound, own in map(soundfile.read, files)]
        features = extractor(sounds, sampling_rate=rate, return_tensors="pt").input_features
        save_file({"input_features": features.contiguous()}, folder / f"{part}.safetensors")
    print_header("Whisper-tiny, calibrated on", "same next token", "KL")
    for name, scores in from_both(folder, WHISPER).items():
        print_row(name, f"{scores['agreement']:.1%}", f"{scores['kl_divergence']:.4f}")


def write_queries(text: Path, count: int, file: Path, has_labels: bool) -> None:
    """A query is the start of a paragraph, and its documents are the sentences around it.

    Those of its own paragraph count as relevant.
    """
    split = [paragraph.split(" . ") for paragraph in paragraphs(text)]
    rows = []
    for at in random.Random(0).sample(range(len(split) - DOCUMENTS), count):
        query = " ".join(split[at][0].split()[:12])
        documents = [
            (own, sentence) for own in range(DOCUMENTS) for sentence in split[at + own][1:]
        ]
        for own, sentence in documents[:DOCUMENTS]:
            label = {"label": int(own == 0)} if has_labels else {}
            rows.append(json.dumps({"qid": at, "query": query, "passage": sentence} | label))
    file.write_text("\n".join(rows))


def reranker(data: Path) -> None:
    folder = exported("reranker", RERANKER)
    calibration, validation = folder / "calibration.jsonl", folder / "validation.jsonl"
    flags: list[str | Path] = ["--data", calibration, "--val", validation, "--max-drop", "0.5"]
    flags += ["--tokenizer", folder / "tokenizer.json", "--group-column", "qid"]
    print_header("reranker, scored by", "size", "ndcg@10 in float", "ndcg@10", "layers restored")
    for name, has_labels in (("labels", True), ("float", False)):
        write_queries(data / "wikitext2" / "valid.txt", 10, calibration, has_labels)
        write_queries(data / "wikitext2" / "test.txt", 50, validation, has_labels)
        report = compress(folder, name, *flags, "--metric", "ndcg@10")
        size = (folder / f"{name}.pt").stat().st_size / (folder / "model.pt2").stat().st_size
        metric = report["evaluation"]["metric"]
        scores = [f"{metric[key]:.2f}" for key in ("reference_score", "score")]
        print_row(name, f"{size:.1%}", *scores, str(len(report["budget"]["restored"])))


BENCHMARKS: dict[str, Callable[[Path], None]] = {
    "reranker": reranker,
    "whisper": whisper,
    "detr": detr,
}


def main() -> None:
    data, names = parse_names(__doc__, list(BENCHMARKS))
    describe_machine()
    for name in names:
        BENCHMARKS[name](data)
        print()


if __name__ == "__main__":
    main()
