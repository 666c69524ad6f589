"""What each export runs on, and where it runs."""

import os
import subprocess
import sys

import pytest
import torch
import torchvision
from checks import assert_close, decibels, fused_adds, images, integer_kernels, operators
from torch import nn
from zoo import CASES, Cnn, block

INT8 = {"algorithm": "quantization", "preset": "mixed"}


class Skip(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, x):
        return (self.layers(x) + x).relu()


def convolutions(conv, **settings):
    middle = Skip(conv(8, 8, 3, padding=1))
    return nn.Sequential(conv(4, 8, 3, **settings), nn.ReLU(), middle, conv(8, 6, 1))


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: convolutions(nn.Conv1d, stride=2, dilation=2, padding=3), (4, 30)),
        (lambda: convolutions(nn.Conv2d, stride=(2, 1), bias=False), (4, 9, 11)),
        (lambda: convolutions(nn.Conv2d, padding="same", dilation=2), (4, 9, 9)),
        (lambda: convolutions(nn.Conv2d, padding=1, padding_mode="reflect"), (4, 9, 9)),
        (lambda: convolutions(nn.Conv3d, stride=(1, 2, 1)), (4, 6, 7, 8)),
        *[
            (lambda: nn.Sequential(*(nn.Linear(16, 16) for _ in range(3))), shape)
            for shape in [(16,), (5, 16), (2, 3, 16), (2, 3, 2, 16)]
        ],
    ],
)
def test_layers_of_every_rank_run_on_integer_kernels(press, build, shape):
    model = build().eval()
    result = press.save(model, images(*shape)).compress(INT8)
    assert integer_kernels(result) == 3
    assert_close(result, model, images(*shape), 27)
    assert result(images(*shape)(3)).is_contiguous()


@pytest.mark.parametrize(
    "activation",
    [nn.ReLU(), nn.ReLU6(), nn.Hardtanh(-0.5, 0.25), nn.Hardswish(), nn.SiLU(), nn.GELU("tanh")],
    ids=repr,
)
def test_activations_are_part_of_the_kernel(press, activation):
    layers = [nn.Linear(16, 16), activation, nn.Linear(16, 16), activation]
    if not isinstance(activation, nn.GELU):
        layers += [nn.Conv1d(4, 4, 1), activation]
    model = nn.Sequential(*layers).eval()
    result = press.save(model, images(4, 16), samples=256).compress(INT8)
    assert operators(result)["aten::to"] == 2
    assert_close(result, model, images(4, 16), 27)


def test_resnet_stays_integer_between_kernels_at_any_size(press):
    model = torchvision.models.resnet18().eval()
    quick = {**INT8, "weight_rounding": "nearest"}
    result = press.save(model, images(3, 64, 64), samples=16).compress(quick)
    found = operators(result)
    assert (integer_kernels(result), fused_adds(result)) == (21, 8)
    # Only the input and the average pool convert, and no residual is copied.
    assert (found["aten::to"], found["aten::clone"], found["aten::relu"]) == (5, 0, 0)
    assert press.report["after"]["file_bytes"] < 0.26 * press.report["before"]["file_bytes"]
    assert_close(result, model, images(3, 97, 50), 20)


class ResidualReadLater(Cnn):
    def body(self, y):
        return self.b((self.a(y) + y).relu()) * self.c(y)


def test_a_residual_that_is_read_later_survives_the_fused_add(press):
    model = ResidualReadLater(
        a=block(32, 32, act=nn.Identity), b=block(32, 32), c=block(32, 32)
    ).eval()
    result = press.save(model, images(3, 8, 8)).compress(INT8)
    assert fused_adds(result) == 1
    assert_close(result, model, images(3, 8, 8), 20)


@pytest.mark.parametrize("export", ["cpu", "portable", "fake-quantize"])
def test_exports_can_be_saved_again_and_read_back(press, export):
    case = CASES["unet"]
    model, x = case.build().eval(), case.sample(3)
    result = press.save(model, case.sample).compress(INT8, "--export", export)
    assert_close(result, model, case.sample, 25)
    found = " ".join(operators(result))
    assert ("onednn::" in found, "fake_quantize" in found) == (
        export == "cpu",
        export == "fake-quantize",
    )

    result.save(press.folder / "resaved.pt")
    assert torch.equal(torch.jit.load(press.folder / "resaved.pt")(x), result(x))
    (press.folder / "out.pt").rename(press.folder / "first.pt")
    assert torch.equal(press.compress([], "--export", export, model="first.pt")(x), result(x))


def test_the_portable_export_follows_its_device(press):
    case = CASES["attention"]
    result = press.save(case.build().eval(), case.sample).compress(INT8, "--export", "portable")
    with torch.jit.optimized_execution(False):
        assert result.to("meta")(case.sample(2).to("meta")).is_meta


def test_narrow_activations_stay_clamped(press):
    model = Cnn(a=block(32, 32)).eval()
    four_bits = {**INT8, "activations": {"bits": 4}, "weights": {"bits": 4}}
    press.save(model, images(3, 8, 8))
    simulated = press.compress(four_bits, "--export", "fake-quantize")
    outliers = 3 * torch.randn(4, 3, 8, 8)
    assert decibels(press.compress(four_bits)(outliers), simulated(outliers)) > 35


def test_a_fresh_process_needs_no_setting_and_gets_no_warning(press):
    model, x = CASES["residual"].build().eval(), torch.randn(4, 3, 16, 16)
    torch.save(x, press.folder / "x.pt")
    press.save(model, images(3, 16, 16)).compress(INT8)
    script = (
        "import torch, warnings\n"
        "with warnings.catch_warnings(action='ignore'): model = torch.jit.load('out.pt')\n"
        "torch.save([model(torch.load('x.pt')) for _ in range(3)][-1], 'y.pt')"
    )
    without_vnni = {**os.environ, "ONEDNN_MAX_CPU_ISA": "AVX2"}
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, cwd=press.folder, env=without_vnni, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    assert decibels(torch.load(press.folder / "y.pt"), model(x)) > 25


def test_eight_bit_weights_get_a_warning_where_they_overflow(press, monkeypatch):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    model = nn.Linear(256, 16).eval()
    model.weight.fill_(1.0)
    press.save(model, images(256)).compress({**INT8, "overflow_fix": "disable"})
    assert "no VNNI" in press.stderr
    assert press.report["verification"]["floor_db"] is None


class Selecting(Cnn):
    def forward(self, x):
        scores = super().forward(x).sigmoid()
        return scores[scores > 0.5]


class Segmenting(Cnn):
    def forward(self, x):
        return nn.functional.interpolate(
            super().forward(x), scale_factor=8, mode="bilinear"
        ).argmax(1)


@pytest.mark.parametrize("export", ["cpu", "portable"])
def test_outputs_that_rounding_can_tip_pass_verification(press, export):
    model, x = Selecting(a=block(32, 32)).eval(), torch.randn(4, 3, 48, 48)
    result = press.save(model, images(3, 48, 48), samples=8).compress(INT8, "--export", export)
    assert len(result(x)) == pytest.approx(len(model(x)), rel=0.02)
    model = Segmenting(a=block(32, 32)).eval()
    result = press.save(model, images(3, 48, 48), samples=8).compress(INT8, "--export", export)
    assert (result(x) == model(x)).float().mean() > 0.95


class Context(Cnn):
    def body(self, y):
        return (self.a(y) + self.b(nn.functional.adaptive_avg_pool2d(y, 1))).relu()


def test_an_add_that_broadcasts_only_at_other_sizes_is_not_fused(press):
    model = Context(a=nn.Conv2d(32, 32, 1), b=nn.Conv2d(32, 32, 1)).eval()
    result = press.save(model, images(3, 1, 1), samples=256).compress(INT8)
    assert result(torch.randn(2, 3, 4, 4)).shape == (2, 10, 4, 4)
