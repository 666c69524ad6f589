"""Weights, names, signatures and state come through the graph."""

from typing import NamedTuple

import pytest
import torch
import torchvision
from checks import INT8, assert_close, decibels, flops, images, integer_kernels
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm


class Product(nn.Module):
    def __init__(self, multiply):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(32, 32)), nn.Parameter(torch.randn(32))
        self.multiply = multiply

    def forward(self, x):
        return self.multiply(x, self.weight, self.bias)


@pytest.mark.parametrize(
    "build",
    [
        lambda: Product(lambda x, w, b: x @ w),
        lambda: Product(lambda x, w, b: x @ w.t() + b),
        lambda: Product(lambda x, w, b: torch.addmm(b, x, w)),
        lambda: Product(lambda x, w, b: nn.functional.linear(x, w.half().float(), b)),
        lambda: weight_norm(nn.Linear(32, 32)),
    ],
)
def test_a_weight_behind_other_operators_is_quantized(press, build):
    model = build().eval()
    result = press.save(model, images(32)).compress(INT8)
    assert integer_kernels(result) == 1
    assert_close(result, model, images(32), 25)


def test_a_shared_weight_is_stored_once(press):
    first, second = nn.Linear(512, 512), nn.Linear(512, 512)
    second.weight = first.weight
    model = nn.Sequential(first, nn.ReLU(), second).eval()
    assert integer_kernels(press.save(model, images(512)).compress(INT8)) == 2
    assert press.report["after"]["file_bytes"] < 1.1 * 512 * 512
    assert press.report["before"]["parameters"] == 512 * 512 + 2 * 512


def test_names_and_counts_of_resnet18(press):
    model = torchvision.models.resnet18().eval()
    found = press.save(model, images(3, 64, 64), samples=2).inspect(INT8)
    block = "ResNet/Sequential[layer1]/BasicBlock[0]"
    assert found["first_layers"] == ["ResNet/Conv2d[conv1]/conv2d_0"]
    assert found["last_layers"] == ["ResNet/Linear[fc]/linear_0"]
    assert found["layers"][2]["read_by"] == [f"{block}/__iadd___0"]
    assert f"{block}/ReLU[relu]/relu__1|OUTPUT" in [q["name"] for q in found["quantizers"]]
    assert found["parameters"] == sum(p.numel() for p in model.parameters())
    assert found["filters"] == 4800 + 1000
    assert found["flops"] == flops(model, torch.randn(1, 3, 64, 64))


class Pair(NamedTuple):
    scores: Tensor
    total: Tensor


class Signature(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 16)

    def forward(self, left: Tensor, right: Tensor, gain: float = 2.0, shift: Tensor | None = None):
        scores = self.layer(left + right) * gain
        if shift is not None:
            scores = scores + shift
        return Pair(scores, scores.square().sum()), {"it's \n": [left.relu()]}

    @torch.jit.export
    def encode(self, left: Tensor):
        return self.layer(left)


def test_arguments_defaults_methods_and_outputs_are_kept(press):
    model, left, right = Signature().eval(), torch.randn(64, 16), torch.randn(64, 16)
    torch.jit.script(model).save(press.folder / "model.pt")
    save_file({"left": left, "right": right}, press.folder / "data.safetensors")
    result = press.compress(INT8)
    for extra in ({}, {"gain": 3.0, "shift": left}):
        (got, got_rest), (want, want_rest) = (
            m(right=right, left=left, **extra) for m in (result, model)
        )
        assert decibels((got.scores, got.total, got_rest), (*want, want_rest)) > 28
    assert decibels(result.encode(left), model.encode(left)) > 28


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)
        self.register_buffer("total", torch.ones(8))

    def forward(self, x):
        self.total.add_(1.0)
        return self.layer(x) * self.total


def test_state_starts_where_the_file_left_it(press):
    model = Accumulator().eval()
    assert_close(press.save(model, images(8), "scripted").compress([]), model, images(8), 80)


@pytest.mark.filterwarnings("ignore")
def test_a_model_traced_in_training_mode_is_switched_to_eval(press):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Dropout(0.5))
    result = press.save(model, images(3, 8, 8)).compress([])
    assert "training mode" in press.stderr
    assert_close(result, model.eval(), images(3, 8, 8), 80)


def test_a_batch_size_baked_in_by_tracing_is_found(press):
    model = Product(lambda x, w, b: (x @ w).view(2, 4, 8)).eval()
    result = press.save(model, images(32), samples=9).compress(INT8)
    assert press.report["verification"]["batch_sizes"] == [2]
    assert press.report["evaluation"]["samples"] == 9
    x = torch.randn(2, 32)
    assert decibels(result(x), model(x)) > 20


class AlwaysDrops(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64))

    def forward(self, x):
        return nn.functional.dropout(self.layers(x), training=True)


@pytest.mark.filterwarnings("ignore")
def test_dropout_that_is_on_in_eval_mode_stays_on(press):
    result = press.save(AlwaysDrops().eval(), images(8)).compress([])
    assert "training mode" not in press.stderr
    assert (result(torch.randn(64, 8)) == 0).float().mean() > 0.4
