"""Export a pretrained model as OUT/model.pt2.

A model from Hugging Face also gets its OUT/tokenizer.json or OUT/preprocessor_config.json, with
which tchpress reads text, images or sound by itself.

    python scripts/export_model.py hf:facebook/detr-resnet-50 OUT
    python scripts/export_model.py --embed hf:sentence-transformers/all-MiniLM-L6-v2 OUT

With DATA, a folder of images or a file with a text in each line, it writes
OUT/calibration.safetensors, prepared by the model's own library. torchvision and timm need that.

    python scripts/export_model.py torchvision:resnet18 photos/ OUT
    python scripts/export_model.py timm:resnet50.a1_in1k photos/ OUT

With --cache, a model that generates is exported with its key-value cache. DATA is then only for
Whisper: a folder of WAV files with one channel of 16 bits at 16 kHz.

    python scripts/export_model.py --cache hf:HuggingFaceTB/SmolLM2-135M OUT
    python scripts/export_model.py --cache hf:openai/whisper-tiny OUT
"""

import argparse
import random
import wave
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from safetensors.torch import save_file
from torch import Tensor, nn

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".webp"}
Prepare = Callable[[list[Any]], dict[str, Tensor]]


@dataclass
class Pretrained:
    model: nn.Module
    prepare: Prepare
    # Two samples to export it on, if there is no data.
    examples: list[Any]
    # Writes the file that tchpress prepares such samples by.
    save_settings: Callable[[Path], object] | None = None


class Embedder(nn.Module):
    """Gives each text one vector of length 1, from the mean over its tokens."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        tokens = self.encoder(input_ids=input_ids, attention_mask=attention_mask)[0]
        return nn.functional.normalize((tokens * attention_mask[..., None]).sum(1), dim=1)


def stacked(transform: Callable[[Image.Image], Tensor]) -> Prepare:
    return lambda images: {"x": torch.stack([transform(image) for image in images])}


def from_torchvision(name: str, _options: argparse.Namespace) -> Pretrained:
    from torchvision import models

    weights = models.get_model_weights(name).DEFAULT
    return Pretrained(models.get_model(name, weights=weights), stacked(weights.transforms()), [])


def from_timm(name: str, _options: argparse.Namespace) -> Pretrained:
    import timm

    model = timm.create_model(name, pretrained=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return Pretrained(model, stacked(transform), [])


def from_hugging_face(name: str, options: argparse.Namespace) -> Pretrained:
    import transformers

    classes = transformers.AutoConfig.from_pretrained(name).architectures
    kind = classes[0] if classes and not options.embed else "AutoModel"
    model = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)
    model.config.use_cache = False
    if model.main_input_name == "input_ids":
        return with_tokenizer(model, transformers.AutoTokenizer.from_pretrained(name), options)
    if options.embed:
        raise SystemExit(f"--embed is for a model of text, and {name} is none")
    if model.config.is_encoder_decoder and model.can_generate():
        raise SystemExit(f"{name} generates, so give --cache")
    settings = {"return_tensors": "pt"}
    if model.main_input_name == "pixel_values":
        processor = transformers.AutoImageProcessor.from_pretrained(name)
        # Oblong, as torch.export takes two sides of one length to be always equal.
        examples: list[Any] = [Image.new("RGB", (640, 480))] * 2
    else:
        processor = transformers.AutoFeatureExtractor.from_pretrained(name)
        settings["sampling_rate"] = processor.sampling_rate
        examples = [np.zeros(2 * processor.sampling_rate, np.float32)] * 2
    return Pretrained(
        model,
        lambda samples: dict(processor(samples, **settings)),
        examples,
        processor.save_pretrained,
    )


def with_tokenizer(model: nn.Module, tokenizer: Any, options: argparse.Namespace) -> Pretrained:
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    settings = {"padding": True, "truncation": True, "max_length": options.max_length}
    if options.embed:
        model = Embedder(model)
        settings["return_token_type_ids"] = False
    return Pretrained(
        model,
        lambda texts: dict(tokenizer(texts, return_tensors="pt", **settings)),
        ["A short text.", "Another one, which is a little longer."],
        # By then `prepare` has set its padding and its greatest length, which are saved too.
        lambda out: tokenizer.backend_tokenizer.save(str(out / "tokenizer.json")),
    )


SOURCES = {"torchvision": from_torchvision, "timm": from_timm, "hf": from_hugging_face}


def free_axes(pretrained: Pretrained, inputs: dict[str, Tensor]) -> dict[str, dict[int, Any]]:
    """The batch is free, and so is the size of text, of a waveform, and of images that vary."""
    sides = []
    if "pixel_values" in inputs:
        wide, tall = (pretrained.prepare([Image.new("RGB", size)]) for size in ((64, 48), (48, 64)))
        sides = [-2, -1] if wide["pixel_values"].shape != tall["pixel_values"].shape else []
    return {
        key: dict.fromkeys(
            [0, *(axis % tensor.dim() for axis in ([1] if tensor.dim() == 2 else sides))],
            torch.export.Dim.AUTO,
        )
        for key, tensor in inputs.items()
    }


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
    parser.add_argument("--embed", action="store_true", help="give one vector for each text")
    options = parser.parse_intermixed_args()
    source, _, name = options.model.partition(":")
    if source not in SOURCES:
        parser.error(f"the source must be one of: {', '.join(SOURCES)}")
    if (options.cache or options.embed) and source != "hf":
        parser.error("--cache and --embed are for Hugging Face's models")
    if options.cache and options.embed:
        parser.error("give --cache or --embed, not both")
    if options.cache:
        return export_generator(name, options)
    if not options.data and source != "hf":
        parser.error(f"give DATA, as a model from {source} has no file of settings for its images")
    samples = []
    if options.data:
        samples = read_samples(options.data, options.samples) if options.data.exists() else []
        if len(samples) < 2:
            parser.error(f"{options.data} must hold at least two images or lines")
    pretrained = SOURCES[source](name, options)
    prepared = pretrained.prepare(samples or pretrained.examples)
    inputs = {key: tensor.contiguous() for key, tensor in prepared.items()}

    example = {key: tensor[:2].clone() for key, tensor in inputs.items()}
    axes = free_axes(pretrained, inputs)
    program = torch.export.export(pretrained.model.eval(), (), example, dynamic_shapes=axes)
    options.out.mkdir(parents=True, exist_ok=True)
    torch.export.save(program, options.out / "model.pt2")
    if pretrained.save_settings:
        pretrained.save_settings(options.out)
    if samples:
        save_file(inputs, options.out / "calibration.safetensors")


if __name__ == "__main__":
    main()
