"""Compress models that generate, and compare their answers and their speed with the float model's.

Speech for Whisper is synthesised from the same text, with the program `espeak-ng`.
"""

import argparse
import json
import math
import random
import shutil
import subprocess
import time
import wave
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import cycle, product
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor

from benchmarks.common.measure import (
    WORKLOADS_FOLDER,
    config_flags,
    describe_machine,
    load_native_kernels,
    print_header,
    print_row,
    run_tchpress,
)
from scripts import cached_models
from scripts.export_model import speech_features

MODELS = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M",
    "distilgpt2": "distilbert/distilgpt2",
    "flan-t5": "google/flan-t5-small",
    "whisper": "openai/whisper-tiny",
}
TASKS = [
    "translate English to German: ",
    "summarize: ",
    "Translate to French: ",
    "Write a question about this sentence: ",
]
VOICES = ["en-us", "en-gb", "en-us+f3", "en-us+m3"]
SAMPLE_RATE = 16_000
SCORED_TEXTS, SCORED_TOKENS, PROMPT_TOKENS, TIMED_STEPS = 32, 128, 64, 16
SCORED_ANSWERS, ANSWER_TOKENS = 24, 32
ROUNDS = 5


@dataclass
class Case:
    """An exported model, the flags for its data, and its float self as TorchScript."""

    folder: Path
    flags: list[str | Path]
    original: Any
    # A row of tokens, or an encoder's arguments, for each sample that is scored.
    samples: list[Any]
    empty_cache: list[Tensor]
    start: list[int]
    end: list[int]


def paragraphs(file: Path) -> list[str]:
    return [line.strip() for line in file.read_text().splitlines() if len(line) > 600]


def sentences(file: Path, count: int) -> list[str]:
    pieces = [piece.strip() + "." for text in paragraphs(file) for piece in text.split(" . ")]
    plain = [piece for piece in pieces if 70 < len(piece) < 150 and not set("<@") & set(piece)]
    return random.Random(0).sample(plain, count)


def speak(texts: list[str], folder: Path) -> list[str]:
    """Writes a WAV file for each text, at the synthesiser's own rate."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    paths = [str(folder / f"{at}.wav") for at in range(len(texts))]
    for path, text, voice in zip(paths, texts, cycle(VOICES), strict=False):
        subprocess.run(["espeak-ng", "-v", voice, "-s", "150", "-w", path, "--", text], check=True)
    return paths


def speech(name: str, texts: list[str], folder: Path) -> dict[str, Tensor]:
    for path in speak(texts, folder):
        with wave.open(path) as sound:
            frames = bytearray(sound.readframes(sound.getnframes()))
            length = sound.getnframes() * SAMPLE_RATE // sound.getframerate()
        values = torch.frombuffer(frames, dtype=torch.int16).double()
        resampled = torch.fft.irfft(torch.fft.rfft(values), length) * length / len(values)
        with wave.open(path, "wb") as out:
            out.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
            out.writeframes(resampled.clamp(-32767, 32767).short().numpy().tobytes())
    return speech_features(name, folder, len(texts))


class Methods(torch.nn.Module):
    def __init__(self, encoder: Any, decoder: Any) -> None:
        super().__init__()
        self.encode, self.decode = encoder, decoder


def trace(name: str, file: Path) -> None:
    """The float model, made without tchpress."""
    traced = {
        method: torch.jit.trace(module, example, strict=False, check_trace=False)
        for method, (module, example) in cached_models.methods(cached_models.load(name)).items()
    }
    whole = (
        traced["model"]
        if "model" in traced
        else torch.jit.script(Methods(traced["encode"], traced["decode"]))
    )
    whole.save(file)


def prepare(name: str, text: Path) -> Case:
    hub_name, folder = MODELS[name], WORKLOADS_FOLDER / f"{name}-cached"
    if not (folder / "tokenizer.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        cached_models.export_with_cache(hub_name, folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(hub_name)
    data = folder / "calibration.txt"
    flags: list[str | Path] = ["--data", data, "--tokenizer", folder / "tokenizer.json"]
    samples: list[Any]
    if name == "whisper":
        flags = ["--data", folder / "calibration.safetensors"]
        save_file(speech(hub_name, sentences(text / "valid.txt", 40), folder / "wav"), flags[1])
        heard = speech(hub_name, sentences(text / "test.txt", SCORED_ANSWERS), folder / "wav")
        samples = [(features[None],) for features in heard["input_features"]]
    elif name == "flan-t5":

        def prompts(file: str, count: int) -> list[str]:
            found = sentences(text / file, count)
            return [TASKS[at % len(TASKS)] + sentence for at, sentence in enumerate(found)]

        data.write_text("\n".join(prompts("valid.txt", 64)))
        rows = [torch.tensor([tokenizer(p).input_ids]) for p in prompts("test.txt", SCORED_ANSWERS)]
        samples = [(ids, torch.ones_like(ids)) for ids in rows]
    else:
        data.write_text("\n".join(paragraphs(text / "valid.txt")[:32]))
        scored = paragraphs(text / "test.txt")[::8][:SCORED_TEXTS]
        samples = [torch.tensor([tokenizer(p).input_ids[:SCORED_TOKENS]]) for p in scored]
    if not (folder / "float.pt").exists():
        trace(hub_name, folder / "float.pt")
    settings = json.loads((folder / cached_models.SETTINGS).read_text())
    empty = [torch.zeros(shape) for shape in settings["cache_shapes"]]
    start, end = settings["decoder_start_token_id"], settings["eos_token_id"]
    return Case(folder, flags, torch.jit.load(folder / "float.pt"), samples, empty, start, end)


def compressed(case: Case, label: str, *flags: str) -> tuple[Path, float]:
    file = case.folder / f"{label}.pt"
    cost = run_tchpress(
        "compress", case.folder / "model.pt2", *case.flags, *flags, "-q", "-o", file
    )
    return file, cost.seconds


def continue_text(model: Any, ids: Tensor, past: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    old, new = past[0].shape[2], ids.shape[1]
    return model(ids, torch.ones(1, old + new).long(), torch.arange(old, old + new)[None], past)


def least_seconds(calls: list[Callable[[], object]]) -> list[float]:
    """The calls take turns, so that a change in load meets all alike."""
    best = [math.inf] * len(calls)
    for _ in range(ROUNDS):
        for at, call in enumerate(calls):
            began = time.perf_counter()
            call()
            best[at] = min(best[at], time.perf_counter() - began)
    return best


def text_scores(case: Case, model: Any) -> list[str]:
    """Perplexity over float, and the KL divergence. The last tokens go one at a time."""

    def logs(model: Any, ids: Tensor) -> Tensor:
        scores, past = continue_text(model, ids[:, :-3], case.empty_cache)
        for token in ids[:, -3:-1].split(1, 1):
            step, past = continue_text(model, token, past)
            scores = torch.cat([scores, step], 1)
        return scores[0].log_softmax(1)

    losses, divergences = [], []
    for ids in case.samples:
        want, got = logs(case.original, ids), logs(model, ids)
        losses.append((want - got).gather(1, ids[0, 1:, None]))
        divergences.append((want.exp() * (want - got)).sum(1))
    return [f"{torch.cat(losses).mean().exp():.3f}", f"{torch.cat(divergences).mean():.3f}"]


def text_speeds(case: Case, model: Any) -> list[str]:
    ids, models = case.samples[0], [case.original, model]
    prompt = ids[:, :PROMPT_TOKENS]

    def decode(model: Any, past: list[Tensor]) -> None:
        for token in ids[:, PROMPT_TOKENS : PROMPT_TOKENS + TIMED_STEPS].split(1, 1):
            past = continue_text(model, token, past)[1]

    prefill = least_seconds([partial(continue_text, m, prompt, case.empty_cache) for m in models])
    caches = [continue_text(m, prompt, case.empty_cache)[1] for m in models]
    steps = least_seconds(
        [partial(decode, m, past) for m, past in zip(models, caches, strict=True)]
    )
    rate = f"{TIMED_STEPS / steps[1]:.0f}"
    return [f"{prefill[0] / prefill[1]:.2f}", f"{steps[0] / steps[1]:.2f}", rate]


def answer(case: Case, model: Any, source: tuple, forced: list[int] | None = None) -> list[int]:
    """The likeliest token at each step. The model is fed those, or else the `forced` ones."""
    cross, past, tokens = model.encode(*source), case.empty_cache, case.start
    chosen: list[int] = []
    while len(chosen) < (len(forced) if forced else ANSWER_TOKENS):
        scores, past = model.decode(torch.tensor([tokens]), *source[1:], cross, past)
        chosen.append(int(scores[0, -1].argmax()))
        tokens = [(forced or chosen)[len(chosen) - 1]]
        if tokens[0] in case.end:
            break
    return chosen


def language_model(name: str, case: Case) -> None:
    for recipe, export in [*product(("int8", "int4"), ("cpu", "native")), ("int8-weights", "cpu")]:
        file, _ = compressed(case, f"{recipe}-{export}", "--recipe", recipe, "--export", export)
        model, size = torch.jit.load(file), f"{file.stat().st_size / 1e6:.0f}"
        figures = [*text_scores(case, model), *text_speeds(case, model)]
        print_row(name, f"`{recipe}`", f"`{export}`", size, *figures)


def encoder_decoder(name: str, case: Case) -> None:
    pairs = [(source, answer(case, case.original, source)) for source in case.samples]

    def generate(model: Any) -> None:
        for source, tokens in pairs[:4]:
            answer(case, model, source, tokens)

    for export in ("cpu", "native"):
        model = torch.jit.load(compressed(case, f"int8-{export}", "--export", export)[0])
        hits = [
            got == want
            for source, tokens in pairs
            for got, want in zip(answer(case, model, source, tokens), tokens, strict=True)
        ]
        before, after = least_seconds([partial(generate, m) for m in (case.original, model)])
        print_row(name, f"`{export}`", f"{sum(hits) / len(hits):.1%}", f"{before / after:.2f}")


def few_bits(name: str, case: Case) -> None:
    for bits in (3, 2):
        for method, steps in (("GPTQ", {"learning_steps": 0}), ("learned", {})):
            section = {"algorithm": "weight_quantization", "bits": bits} | steps
            flags = [*config_flags(case.folder, section), "--export", "native"]
            file, seconds = compressed(case, f"{bits}-{method}", *flags)
            figures = text_scores(case, torch.jit.load(file))
            size = f"{file.stat().st_size / 1e6:.0f}"
            print_row(name, str(bits), method, size, *figures, f"{seconds:.0f}")


SCORES = ["MB", "perplexity over float", "KL"]
# For each table: its models, its header, and what prints a model's rows.
TABLES = {
    "text": (
        ["smollm2", "distilgpt2"],
        ["recipe", "export", *SCORES, "prefill", "decoding", "tokens/s"],
        language_model,
    ),
    "answers": (["flan-t5", "whisper"], ["export", "same next token", "speed"], encoder_decoder),
    "bits": (["smollm2", "distilgpt2"], ["bits", "rounding", *SCORES, "seconds to make"], few_bits),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that `workloads` takes")
    parser.add_argument("--tables", nargs="+", default=list(TABLES), choices=TABLES)
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    options = parser.parse_args()
    describe_machine()
    load_native_kernels()
    for table in options.tables:
        models, header, print_rows = TABLES[table]
        print_header("model", *header)
        for name in filter(options.models.__contains__, models):
            print_rows(name, prepare(name, options.data / "wikitext2"))
        print()


if __name__ == "__main__":
    main()
