"""Removing whole residual blocks, and refitting what follows."""

import decoders
import encoders
import pytest
import torch
import torchvision
from checks import INT8, TRAIN, Wired, assert_close, decibels, fused_adds, images
from torch import nn


def removal(scopes=None, **params):
    return {"algorithm": "block_removal", "params": params, **(scopes or {})}


def removed(report):
    return [at for at, block in enumerate(report["residual_blocks"]) if block["is_removed"]]


class Residual(nn.Module):
    def __init__(self, gain, activation=nn.ReLU):
        super().__init__()
        self.branch = nn.Sequential(nn.Linear(32, 96), activation(), nn.Linear(96, 32))
        self.branch[2].weight.mul_(gain)
        self.branch[2].bias.mul_(gain)

    def forward(self, x):
        return x + self.branch(x)


def stack(*blocks):
    return nn.Sequential(nn.Linear(16, 32), *blocks, nn.Linear(32, 8)).eval()


@pytest.mark.parametrize("form", ["traced", "scripted", "pt2"])
def test_the_blocks_that_matter_least_go(press, form):
    model = stack(Residual(1), Residual(1e-3), Residual(1), Residual(1e-3))
    result = press.save(model, images(16), form, samples=256).compress(removal(number_of_blocks=2))
    assert removed(press.report) == [1, 3]
    assert len(press.report["layers"]) == 6
    assert_close(result, model, images(16), 50)


def test_later_layers_take_over_a_linear_block(press):
    model, x = stack(Residual(1), Residual(3, nn.Identity)), torch.randn(64, 16)
    press.save(model, images(16), samples=512)
    assert decibels(press.compress(removal(number_of_blocks=1))(x), model(x)) > 30
    assert removed(press.report) == [1]
    assert decibels(press.compress(removal(number_of_blocks=1, refit=False))(x), model(x)) < 15


def test_the_next_block_makes_up_for_the_lost_one(press):
    """The model ends in a sum, so only its last branch can put back what is missing."""
    model = nn.Sequential(Residual(0.5, nn.Identity), Residual(0.5, nn.Identity)).eval()
    first = {"target_scopes": r"{re}Residual\[0\]"}
    result = press.save(model, images(32), samples=512).compress(removal(first))
    assert_close(result, model, images(32), 35)


def test_a_scope_names_a_transformer_layer(press):
    model, (ids, mask) = encoders.Encoder(), encoders.sentences(32)
    encoders.save(press, model)
    scopes = {"target_scopes": r"{re}Block\[0\]"}
    errors = [
        decibels(press.compress(removal(scopes, refit=refit))(ids, mask), model(ids, mask))
        for refit in (False, True)
    ]
    assert [len(block["layers"]) for block in press.report["residual_blocks"]] == [4, 2]
    assert len(press.report["layers"]) == 7
    assert errors[1] > errors[0]


def test_a_resnet_keeps_its_fused_kernels(press):
    model = torchvision.models.resnet18(num_classes=10).eval()
    press.save(model, images(3, 32, 32), samples=8)
    listed = press.inspect(removal(number_of_blocks=1))["residual_blocks"]
    assert [block["is_removed"] for block in listed] == [None] * 5
    result = press.compress([removal({"target_scopes": r"{re}layer[12]\]"}), INT8])
    assert len(removed(press.report)) == 3
    assert fused_adds(result) == fused_adds(press.compress(INT8)) - 3


def test_attention_that_fills_a_cache_stays(press):
    decoders.write_text(press.folder)
    decoders.save(press, decoders.Listed(decoders.Core()).eval(), "pt2")
    report = press.inspect(removal(number_of_blocks=1), *decoders.TEXT, data=False)
    assert [len(block["layers"]) for block in report["residual_blocks"]] == [3, 3]


@pytest.mark.parametrize(
    "wiring",
    [
        lambda m, x: m.a(x) + m.b(x),
        lambda m, x: torch.add(x, m.a(x), alpha=2),
        lambda m, x: (x + m.b(y := m.a(x)), y),
        lambda m, x: x.mean(0, keepdim=True) + m.a(x),
    ],
)
def test_other_sums_are_no_blocks(press, wiring):
    press.save(Wired(wiring, a=nn.Linear(8, 8), b=nn.Linear(8, 8)).eval(), images(8))
    assert "but 0 in scope can" in press.compress(removal(number_of_blocks=1), status=1)


def test_without_data_blocks_must_be_named(press):
    press.save(stack(Residual(1), Residual(1)), images(16))
    error = press.compress(removal(number_of_blocks=1), data=False, status=1)
    assert "name them in `target_scopes`" in error
    press.compress(removal({"target_scopes": r"{re}Residual\[1\]"}), data=False)
    assert "not refitted" in press.stderr


def test_the_shorter_model_trains(press):
    press.save(stack(Residual(1), Residual(1)), images(16), samples=256)
    press.compress([removal(number_of_blocks=1), INT8], *TRAIN, "--epochs", 1)
    assert len(press.report["training"]) == 1 and len(press.report["layers"]) == 4
