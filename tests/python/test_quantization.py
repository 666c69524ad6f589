"""Where quantizers go, and what each config key does."""

import pytest
import torch
import torchvision
from checks import assert_close, decibels, images, integer_kernels, operators
from torch import nn
from zoo import CASES, Cnn, block

STEM = "Cnn/Sequential[stem]/Conv2d[0]/conv2d_0"
MIDDLE = "Cnn/Sequential[a]/Conv2d[0]/conv2d_0"
HEAD = "Cnn/Conv2d[head]/conv2d_0"
SAMPLE = images(3, 8, 8)


def int8(**keys):
    return {"algorithm": "quantization", **keys}


def quantizers(report, kind):
    return {q["name"]: q for q in report["quantizers"] if q["kind"] == kind}


@pytest.fixture
def cnn(press):
    model = Cnn(a=block(32, 32)).eval()
    press.save(model, SAMPLE)
    return model


# NNCF has 30, 71, 64 and 27 on activations. We have none between a convolution and its add.
@pytest.mark.parametrize(
    ("name", "weights", "activations"),
    [
        ("resnet18", 21, 22),
        ("resnet50", 54, 55),
        ("mobilenet_v2", 53, 54),
        ("squeezenet1_1", 26, 27),
    ],
)
def test_quantizer_counts(press, name, weights, activations):
    model = torchvision.models.get_model(name).eval()
    found = press.save(model, images(3, 64, 64), samples=2).inspect(int8())
    assert (len(quantizers(found, "weight")), len(quantizers(found, "activation"))) == (
        weights,
        activations,
    )


def test_preprocessing_and_outputs_stay_float(press):
    case = CASES["normalized_input"]
    names = quantizers(press.save(case.build().eval(), case.sample).inspect(int8()), "activation")
    assert [name.rsplit("/", 1)[1] for name in names] == [
        "__truediv___0|OUTPUT",
        *["relu_0|OUTPUT"] * 2,
    ]


class Joined(Cnn):
    def body(self, y):
        return torch.cat([self.a(y), self.b(y)], 1)


@pytest.mark.parametrize(("gain", "shared"), [(1, 2), (200, 1)])
def test_a_concat_shares_its_scale_with_inputs_that_are_alike(press, gain, shared):
    model = Joined(64, a=block(32, 32), b=block(32, 32)).eval()
    model.b[1].weight.mul_(gain)
    result = press.save(model, SAMPLE).compress(int8())
    reasons = [q["reason"] for q in quantizers(press.report, "activation").values()]
    assert sum("on the scale of" in reason for reason in reasons) == shared
    assert (operators(result)["aten::to"] == 2) == (shared == 2)


@pytest.mark.parametrize(
    ("keys", "integer"),
    [
        ({}, [STEM, MIDDLE, HEAD]),
        ({"quantize_inputs": False}, [MIDDLE, HEAD]),
        ({"ignored_scopes": [MIDDLE.replace("Conv2d", "NNCFConv2d")]}, [STEM, HEAD]),
        ({"target_scopes": "{re}Sequential"}, [STEM, MIDDLE]),
        ({"weights": {"ignored_scopes": HEAD}}, [STEM, MIDDLE]),
        ({"activations": {"ignored_scopes": [HEAD]}}, [STEM, MIDDLE]),
    ],
)
def test_scopes_choose_the_integer_layers(press, cnn, keys, integer):
    assert_close(press.compress(int8(**keys)), cnn, SAMPLE, 25)
    layers = press.report["layers"]
    assert [layer["name"] for layer in layers if "onednn" in layer["kernel"]] == integer
    assert all(layer["decisions"][0]["reason"] for layer in layers)


def test_a_scope_that_matches_nothing_is_an_error(press, cnn):
    error = press.compress(int8(ignored_scopes=[HEAD.replace("head", "haed")]), status=1)
    assert f"did you mean `{HEAD}`" in error


@pytest.mark.parametrize(
    ("keys", "bits"),
    [
        ({}, [7, 7, 7]),
        ({"overflow_fix": "disable"}, [8, 8, 8]),
        ({"overflow_fix": "first_layer_only"}, [7, 8, 8]),
        (
            {"weights": {"bits": 5}, "scope_overrides": {"weights": {MIDDLE: {"bits": 3}}}},
            [5, 3, 5],
        ),
    ],
)
def test_the_file_holds_weights_of_the_stated_width(press, cnn, keys, bits):
    result = press.compress(int8(**keys), "--export", "fake-quantize")
    graph = result.inlined_graph
    nodes = graph.findAllNodes("aten::fake_quantize_per_channel_affine")
    stored = [[getattr(result, n.inputsAt(at).node().s("name")) for at in (0, 1)] for n in nodes]
    codes = [(weight.flatten(1) / scale[:, None]).round() for weight, scale in stored]
    assert [int(t.abs().max()).bit_length() + 1 for t in codes] == bits


def test_quantized_outputs_have_at_most_256_values(press, cnn):
    assert len(press.compress(int8(quantize_outputs=True))(SAMPLE(8)).unique()) <= 256


@pytest.mark.parametrize(
    ("keys", "kernels"),
    [
        ({"weights": {"mode": "asymmetric", "per_channel": False}}, 3),
        ({"activations": {"signed": True}}, 3),
        ({"activations": {"per_channel": True, "mode": "asymmetric"}}, 0),
    ],
)
def test_other_formats_work(press, cnn, keys, kernels):
    result = press.compress(int8(**keys), target_device="TRIAL")
    assert integer_kernels(result) == kernels
    assert_close(result, cnn, SAMPLE, 22)


def test_each_range_type_gives_its_own_range(press, cnn):
    tops = {}
    for kind in [
        "min_max",
        "mean_min_max",
        "mixed_min_max",
        "percentile",
        "mean_percentile",
        "threesigma",
        "mse",
    ]:
        assert_close(press.compress(int8(initializer={"range": {"type": kind}})), cnn, SAMPLE, 15)
        tops[kind] = list(quantizers(press.report, "activation").values())[1]["range"][1]
    assert len(set(tops.values())) == len(tops)
    assert tops["min_max"] > tops["mean_min_max"] > tops["mixed_min_max"] > tops["percentile"]


def test_gptq_and_bias_correction_each_lower_the_error(press):
    mixing = torch.randn(8, 64)

    def correlated(count):
        return torch.randn(count, 8) @ mixing + 0.1 * torch.randn(count, 64) + 3

    model, x, ratios = nn.Linear(64, 64).eval(), correlated(256), []
    press.save(model, correlated, samples=256)
    for rounding, corrected in [("nearest", False), ("nearest", True), ("gptq", True)]:
        keys = int8(weights={"bits": 4}, weight_rounding=rounding, bias_correction=corrected)
        ratios.append(decibels(press.compress(keys, "--export", "portable")(x), model(x)))
    assert ratios[0] + 2 < ratios[1] < ratios[2] - 5
