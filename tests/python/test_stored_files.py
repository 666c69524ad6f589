"""The kinds of export that came after the first release still run, and still open in tchpress."""

import shutil

import pytest
import torch
from checks import decibels
from conftest import ROOT, TARGET
from safetensors.torch import load_file, save_file

STORED = ROOT / "tests/fixtures/release-2"
CALLS = load_file(STORED / "calls.safetensors")
NAMES = sorted({key.split(".")[0] for key in CALLS})


@pytest.mark.parametrize("name", NAMES)
def test_a_stored_export_gives_its_stored_output(press, name):
    torch.ops.load_library(TARGET / "debug" / "libtchpress_kernels.so")
    inputs = [CALLS[key] for key in sorted(CALLS) if key.startswith(name) and key[-1].isdigit()]
    is_decoder = name.startswith("decoder")

    def output(model):
        return model(*inputs[:3], inputs[3:])[0] if is_decoder else model(*inputs)

    stored = torch.jit.load(STORED / f"{name}.pt")
    assert decibels(output(stored), CALLS[f"{name}.output"]) > 35

    names = [argument.name for argument in stored.forward.schema.arguments[1:]]
    if is_decoder:
        names[3:] = [f"past.{at}" for at in range(len(inputs) - 3)]
    save_file(dict(zip(names, inputs, strict=True)), press.folder / "data.safetensors")
    shutil.copy(STORED / f"{name}.pt", press.folder / "model.pt")
    again = press.compress([], "--export", "portable")
    assert decibels(output(again), CALLS[f"{name}.output"]) > 25
