"""Export a pretrained model as OUT/model.pt2, with its OUT/calibration.safetensors.

    python scripts/export_model.py torchvision:resnet18 photos/ OUT
    python scripts/export_model.py timm:resnet50.a1_in1k photos/ OUT
    python scripts/export_model.py hf:distilbert/distilgpt2 sentences.txt OUT

DATA is a folder of images, or a file with a text in each line.

With --cache, a model that generates is exported with its key-value cache and OUT/tokenizer.json.
Only Whisper then needs DATA: a folder of WAV files with one channel of 16 bits at 16 kHz.

    python scripts/export_model.py --cache hf:HuggingFaceTB/SmolLM2-135M OUT
    python scripts/export_model.py --cache hf:openai/whisper-tiny speech/ OUT
"""

import argparse
import random
import wave
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageOps
from safetensors.torch import save_file
from torch import Tensor, nn

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".webp"}
Prepare = Callable[[list[Any]], dict[str, Tensor]]


def stacked(transform: Callable[[Image.Image], Tensor]) -> Prepare:
    return lambda images: {"x": torch.stack([transform(image) for image in images])}


def from_torchvision(name: str, _max_length: int) -> tuple[nn.Module, Prepare]:
    from torchvision import models

    weights = models.get_model_weights(name).DEFAULT
    return models.get_model(name, weights=weights), stacked(weights.transforms())


def from_timm(name: str, _max_length: int) -> tuple[nn.Module, Prepare]:
    import timm

    model = timm.create_model(name, pretrained=True)
    return model, stacked(timm.data.create_transform(**timm.data.resolve_model_data_config(model)))


def from_hugging_face(name: str, max_length: int) -> tuple[nn.Module, Prepare]:
    import transformers

    classes = transformers.AutoConfig.from_pretrained(name).architectures or ["AutoModel"]
    model = getattr(transformers, classes[0]).from_pretrained(name, dtype=torch.float32)
    model.config.use_cache = False
    if model.main_input_name == "pixel_values":
        processor = transformers.AutoImageProcessor.from_pretrained(name)
        return model, lambda images: dict(processor(images, return_tensors="pt"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    settings = {"padding": True, "truncation": True, "max_length": max_length}
    return model, lambda texts: dict(tokenizer(texts, return_tensors="pt", **settings))


SOURCES = {"torchvision": from_torchvision, "timm": from_timm, "hf": from_hugging_face}


def read_samples(data: Path, count: int) -> list[Any]:
    def some(items: list[Any]) -> list[Any]:
        return random.Random(0).sample(items, min(count, len(items)))

    if not data.is_dir():
        return some([line for line in data.read_text("utf-8-sig").splitlines() if line.strip()])
    files = sorted(path for path in data.rglob("[!.]*") if path.suffix.lower() in IMAGE_SUFFIXES)
    return [ImageOps.exif_transpose(Image.open(path)).convert("RGB") for path in some(files)]


def read_sound(path: Path, rate: int) -> Any:
    with wave.open(str(path)) as sound:
        if (sound.getnchannels(), sound.getsampwidth(), sound.getframerate()) != (1, 2, rate):
            raise SystemExit(f"{path} must have one channel of 16 bits at {rate} Hz")
        frames = bytearray(sound.readframes(sound.getnframes()))
    return (torch.frombuffer(frames, dtype=torch.int16) / 2**15).numpy()


def speech_features(name: str, data: Path, count: int) -> dict[str, Tensor]:
    import transformers

    files = sorted(data.rglob("[!.]*.wav"))[:count]
    if not files:
        raise SystemExit(f"{data} holds no WAV files; tchpress reads text by itself, with --data")
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    rate = extractor.sampling_rate
    sounds = [read_sound(path, rate) for path in files]
    features = extractor(sounds, sampling_rate=rate, return_tensors="pt").input_features
    return {"input_features": features.contiguous()}


def export_generator(name: str, options: argparse.Namespace) -> None:
    # It lies beside this script, where mypy knows it as `scripts.cached_models`.
    from cached_models import export_with_cache  # type: ignore[import-not-found]

    options.out.mkdir(parents=True, exist_ok=True)
    if options.data:
        features = speech_features(name, options.data, options.samples)
        save_file(features, options.out / "calibration.safetensors")
    export_with_cache(name, options.out)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model", metavar="SOURCE:NAME")
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("out", type=Path)
    parser.add_argument("--samples", type=int, default=256)
    parser.add_argument("--max-length", type=int, default=128, help="in tokens")
    parser.add_argument("--cache", action="store_true", help="for a model that generates")
    options = parser.parse_args()
    source, _, name = options.model.partition(":")
    if source not in SOURCES:
        parser.error(f"the source must be one of: {', '.join(SOURCES)}")
    if options.cache:
        if source != "hf":
            parser.error("--cache is for Hugging Face's models")
        return export_generator(name, options)
    if not options.data:
        parser.error("give DATA, or --cache for a model that generates")
    samples = read_samples(options.data, options.samples) if options.data.exists() else []
    if len(samples) < 2:
        parser.error(f"{options.data} must hold at least two images or lines")
    model, prepare = SOURCES[source](name, options.max_length)
    inputs = {key: tensor.contiguous() for key, tensor in prepare(samples).items()}

    example = {key: tensor[:2].clone() for key, tensor in inputs.items()}
    # Text is also free in its length.
    free = range(1 if options.data.is_dir() else 2)
    axes = {key: dict.fromkeys(free, torch.export.Dim.AUTO) for key in inputs}
    program = torch.export.export(model.eval(), (), example, dynamic_shapes=axes)
    options.out.mkdir(parents=True, exist_ok=True)
    torch.export.save(program, options.out / "model.pt2")
    save_file(inputs, options.out / "calibration.safetensors")


if __name__ == "__main__":
    main()
