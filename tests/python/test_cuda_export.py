"""`--export cuda`, on a GPU or its stand-in, and on the CPU."""

from itertools import pairwise

import pytest
import torch
from checks import INT8, TRAIN, Wired, assert_close, correlated, decibels, images, operators
from safetensors.torch import save_file
from torch import nn
from zoo import CASES

CUDA = ["--export", "cuda"]
HALF = {"algorithm": "float16_weights"}
INT4 = {"algorithm": "weight_quantization", "bits": 4}


def sequences(width):
    return lambda count: torch.randn(count, 3, width)


def mlp(*widths):
    layers = [nn.Linear(a, b) for a, b in pairwise(widths)]
    return nn.Sequential(layers[0], *(x for layer in layers[1:] for x in (nn.GELU(), layer))).eval()


def kernels(press):
    return [layer["kernel"] for layer in press.report["layers"]]


@pytest.mark.parametrize("name", CASES)
def test_awkward_models_keep_their_types_and_layouts(press, name):
    case = CASES[name]
    model = case.build().eval()
    result = press.save(model, case.sample, case.forms[-1]).compress(HALF, *CUDA)
    assert_close(result, model, case.sample, 45)
    assert press.report["float_type"] == "float16"
    x = case.sample(2)
    if torch.is_tensor(expected := model(x)):
        assert result(x).is_contiguous() or not expected.is_contiguous()


@pytest.mark.parametrize("export", ["cuda", "cpu", "portable"])
def test_half_needs_no_data_and_halves_the_file(press, export):
    model = mlp(256, 512, 256)
    press.save(model, sequences(256))
    text = press.run("compress", "model.pt", "--recipe", "half", "--export", export, "-o", "out.pt")
    size, original = ((press.folder / name).stat().st_size for name in ("out.pt", "model.pt"))
    assert size < 0.51 * original
    assert_close(torch.jit.load(press.folder / "out.pt"), model, sequences(256), 55)
    assert ("CUDA kernels were not run" in text) == (export == "cuda")
    assert ("give --export cuda" in text) == (export != "cuda")


def test_on_a_gpu_it_is_verified_and_timed_there(gpu):
    gpu.save(mlp(32, 32, 8), correlated)
    flags = ["--data", "data.safetensors", "-o", "out.pt", *CUDA]
    text = gpu.run("compress", "model.pt", *flags)
    assert "on cuda:0" in text and "not run" not in text and "load_on_device" in text


def test_convolutions_are_channels_last_with_one_cast_at_each_end(standin):
    layers = [nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(32, 8)).eval()
    result = standin.save(model, images(3, 10, 10)).compress(HALF, *CUDA)
    filters = [tensor for tensor in result.buffers() if tensor.dim() == 4]
    assert len(filters) == 2
    assert all(t.dtype == torch.half and t.stride(1) == 1 for t in filters)
    assert [node.kind() for node in result.graph.nodes()].count("aten::to") == 2


@pytest.mark.parametrize(
    ("gain", "expected"), [(1e2, "float16"), (1e6, "bfloat16"), (1e-7, "bfloat16")]
)
def test_values_out_of_range_get_bfloat16(gpu, gain, expected):
    model = nn.Sequential(nn.Linear(32, 32, bias=False), nn.ReLU(), nn.Linear(32, 8, bias=False))

    def sample(count):
        return gain * correlated(count)

    result = gpu.save(model.eval(), sample).compress(HALF, *CUDA)
    assert gpu.report["float_type"] == expected
    assert_close(result, model, sample, 35)


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16])
def test_a_16_bit_model_keeps_its_type(gpu, dtype):
    model = mlp(32, 32, 8).to(dtype)
    result = gpu.save(model, lambda count: correlated(count).to(dtype)).compress(HALF, *CUDA)
    assert f"torch.{gpu.report['float_type']}" == str(dtype)
    assert_close(result, model, lambda count: correlated(count).to(dtype), 35)


@pytest.mark.parametrize("is_fused", [False, True])
def test_a_mask_of_the_least_float_neither_overflows_nor_asks_for_bfloat16(gpu, is_fused):
    def wiring(m, x):
        q, k, v = m.qkv(x)[:, None].chunk(3, -1)
        mask = (x[:, None, None, :, 0] > 0.5) * torch.finfo(torch.float32).min
        if is_fused:
            return m.out(nn.functional.scaled_dot_product_attention(q, k, v, mask))
        return m.out((q @ k.transpose(2, 3) / 4 + mask).softmax(-1) @ v)

    model = Wired(wiring, qkv=nn.Linear(16, 48), out=nn.Linear(16, 8)).eval()
    result = gpu.save(model, sequences(16)).compress(HALF, *CUDA)
    assert gpu.report["float_type"] == "float16"
    x = sequences(16)(4)
    x[0, :, 0], x[1:, 0, 0] = 1, 0
    assert result(x).isfinite().all()
    assert decibels(result(x)[1:], model(x)[1:]) > 50


def test_8_bit_layers_scale_each_token(standin):
    model = mlp(32, 64, 16, 10)
    result = standin.save(model, sequences(32)).compress(INT8, *CUDA)
    assert kernels(standin) == ["aten::_int_mm", "aten::_int_mm", "aten::linear"]
    assert standin.counts()["aten::_int_mm"] > 0
    # No calibrated scale could take these, and a token's answer is its own.
    x = sequences(32)(20) * torch.tensor([0.1, 1, 100])[:, None]
    assert all(decibels(result(x)[:, at], model(x)[:, at]) > 33 for at in range(3))
    assert decibels(result(x[:1]), result(x)[:1]) > 60
    assert result(x[:0]).shape == (0, 3, 10)


@pytest.mark.parametrize(
    ("width", "group_size", "is_packed"),
    [
        (64, 32, True),
        (96, 32, True),
        (256, 128, True),
        (72, 32, True),
        (192, -1, True),
        (64, 16, False),
    ],
)
def test_4_bit_layers_stay_packed_where_the_kernel_takes_them(gpu, width, group_size, is_packed):
    """Verification holds the kernel to the simulation."""
    model = nn.Sequential(nn.Linear(width, 24), nn.BatchNorm1d(24), nn.ReLU(), nn.Linear(24, 5))
    model[1].weight.uniform_(-2, 2)
    gpu.save(model.eval(), images(width))
    result = gpu.compress(INT4 | {"group_size": group_size}, *CUDA)
    first = "aten::_weight_int4pack_mm" if is_packed else "aten::linear"
    assert kernels(gpu) == [first, "aten::linear"]
    assert gpu.report["verification"]["snr_db"] > 38
    assert_close(result, model, images(width), 15)


@pytest.mark.parametrize("compression", [HALF, INT8, INT4])
def test_training(gpu, compression):
    model = mlp(32, 64, 8)
    result = gpu.save(model, correlated, samples=256).compress(compression, *CUDA, *TRAIN)
    assert_close(result, model, correlated, 18)
    assert ("aten::_int_mm" in operators(result)) == (compression is INT8)


def test_a_budget_gives_a_layer_its_float_input_back(gpu):
    model = mlp(32, 64, 8)
    gpu.save(model, correlated, samples=256)
    flags = [*CUDA, "--val", "data.safetensors", "--metric", "snr"]
    gpu.compress(INT8, *flags, "--max-drop", 300)
    gpu.compress(INT8, *flags, "--max-drop", gpu.report["budget"]["drop"] * 0.9)
    assert sorted(kernels(gpu)) == ["aten::_int_mm", "aten::linear"]


def test_an_overflow_on_other_samples_leads_to_bfloat16(press):
    press.save(mlp(32, 32, 8), correlated)
    save_file({"x": 1e6 * correlated(16)}, press.folder / "large.safetensors")
    error = press.compress(HALF, *CUDA, "--val", "large.safetensors", status=1)
    assert "float16 overflows" in error and "ignored_scopes" not in error
