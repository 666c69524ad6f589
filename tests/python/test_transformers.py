"""Transformers, weights-only quantization and attention heads."""

import pytest
import torch
import torch.nn.functional as F
from checks import TRAIN, assert_close, correlated, decibels, images, integer_kernels, operators
from torch import nn
from zoo import CASES, block

INT8 = {"algorithm": "quantization", "preset": "mixed"}
HEADS = {"pruning_target": 0.25, "prune_first_conv": True, "prune_attention_heads": True}


def weights_only(**keys):
    return {"algorithm": "weight_quantization", **keys}


def tokens(count, length=12):
    """Zeros pad all rows but the first, by different amounts."""
    lengths = length - torch.arange(count) % (length // 2)
    return torch.randint(1, 200, (count, length)) * (torch.arange(length) < lengths[:, None])


class Fused(nn.Module):
    def __init__(self, mask, **layer):
        super().__init__()
        self.embed, self.mask = nn.Embedding(200, 64), mask
        layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True, **layer)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=mask == "nested")
        self.attention = nn.MultiheadAttention(64, 4, batch_first=True)

    def forward(self, x):
        padding = x == 0 if self.mask != "none" else None
        future = torch.ones(x.size(1), x.size(1)).triu(1) > 0 if self.mask == "causal" else None
        y = self.encoder(self.embed(x), future, padding, is_causal=False)
        return self.attention(y, y, y, key_padding_mask=padding)


@pytest.mark.parametrize(
    ("mask", "layer"),
    [
        ("none", {}),
        ("nested", {}),
        ("padding", {"norm_first": True}),
        ("causal", {"activation": "gelu"}),
    ],
)
def test_fused_operators_run_on_integer_kernels_at_any_size(press, mask, layer):
    model = Fused(mask, **layer).eval()
    press.save(model, tokens)
    assert operators(torch.jit.load(press.folder / "model.pt"))[
        "aten::_transformer_encoder_layer_fwd"
    ]
    assert_close(press.compress([]), model, tokens, 80)
    result = press.compress(INT8)
    assert integer_kernels(result) == 10
    assert not {"aten::linear", "aten::relu", "aten::relu_", "aten::gelu", "aten::gelu_"} & set(
        operators(result)
    )
    assert_close(result, model, lambda count: tokens(count, 20), 20)


def test_an_answer_does_not_depend_on_batch_mates_or_padding(press):
    result = press.save(Fused("padding").eval(), tokens).compress(INT8)
    batch = tokens(4)
    assert decibels(result(batch[3:, :9])[0], result(batch)[0][3:, :9]) > 45


class Outliers(nn.Module):
    """As in real transformers, a few channels are far larger than their weights are."""

    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(128), nn.Linear(128, 512), nn.Linear(512, 128)
        self.norm.weight[:3] = 60
        self.up.weight[:, :3] /= 60
        self.up.bias[:2] = 100

    def forward(self, x):
        return self.down(F.gelu(self.up(self.norm(x)))).diff(dim=1)


def test_smoothing_tames_outliers_and_keeps_the_activation_fused(press):
    model, sample = Outliers().eval(), images(8, 128)
    plain = press.save(model, sample).compress({**INT8, "smooth_quant": False})
    smoothed, x = press.compress(INT8), sample(16)
    assert decibels(smoothed(x), model(x)) > max(decibels(plain(x), model(x)) + 12, 28)
    assert integer_kernels(smoothed) == 2 and "aten::gelu" not in operators(smoothed)


def test_smoothed_channels_can_be_pruned_in_training(press):
    pruning = {"algorithm": "filter_pruning", "params": {"pruning_steps": 2, **HEADS}}
    press.save(Outliers().eval(), images(8, 128)).compress([pruning, INT8], *TRAIN)
    assert [layer["weight_shape"] for layer in press.report["layers"]] == [[384, 128], [128, 384]]


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(2000, 256), nn.LayerNorm(256)
        self.embed.weight[:, :2] = 1 + 0.001 * torch.randn(2000, 2)
        self.norm.weight[:2] = 100

    def forward(self, x):
        return F.linear(self.norm(self.embed(x)), self.embed.weight).log_softmax(2)


@pytest.mark.parametrize("section", [weights_only(), INT8])
def test_a_tied_output_layer_is_stored_once_and_spared_its_outliers(press, section):
    model = Tied().eval()
    result = press.save(model, tokens).compress(section, data=section == INT8)
    assert press.report["after"]["file_bytes"] < 0.27 * press.report["before"]["file_bytes"]
    assert_close(result, model, tokens, 45)


def resident_bytes(script):
    graph = script.inlined_graph
    read = [getattr(script, node.s("name")) for node in graph.findAllNodes("prim::GetAttr")]
    storages = [t.untyped_storage() for t in read + script._c._get_method("__getstate__")()]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@pytest.mark.parametrize("export", ["cpu", "portable", "fake-quantize"])
@pytest.mark.parametrize(
    ("keys", "bits", "least_db"),
    [
        ({}, 8, 38),
        ({"mode": "asymmetric", "group_size": 64}, 8.4, 38),
        ({"bits": 4}, 4.7, 16),
        ({"params": {"bits": 4, "mode": "symmetric", "group_size": -1}}, 4.1, 12),
    ],
)
def test_weights_stay_packed_in_the_file_and_in_memory(press, keys, bits, least_db, export):
    # The last layer is large enough to be expanded in parts.
    model = nn.Sequential(block(64, 256), nn.Flatten(), nn.Linear(1024, 2100)).eval()
    sample = images(64, 2, 2)
    flags = ["--export", export, "--input", "1x64x2x2"]
    result = press.save(model, sample).compress(weights_only(**keys), *flags, data=False)
    assert_close(result, model, sample, least_db)
    original = press.report["before"]["file_bytes"]
    assert press.report["after"]["file_bytes"] < (bits / 32 + 0.005) * original
    assert (resident_bytes(result) < 0.4 * original) == (export == "cpu")

    (press.folder / "out.pt").rename(press.folder / "first.pt")
    copy = press.compress([], model="first.pt")
    assert_close(copy, result, sample, 80)
    assert resident_bytes(copy) < 0.4 * original


def test_gptq_and_scaling_each_lower_the_error(press):
    def sample(count):
        return correlated(count) * torch.logspace(-1, 1, 32)

    model, x = nn.Linear(32, 64).eval(), sample(512)
    press.save(model, sample, samples=512)

    def ratio(rounding, scaling):
        keys = weights_only(bits=4, weight_rounding=rounding, activation_aware_scaling=scaling)
        return decibels(press.compress(keys)(x), model(x))

    assert min(ratio("gptq", False), ratio("nearest", True)) > ratio("nearest", False) + 2


@pytest.mark.parametrize("training", [[], TRAIN])
def test_the_most_sensitive_share_keeps_eight_bits(press, training):
    model = CASES["residual"].build().eval()
    model.a[1].weight.mul_(0.01)
    model.b[1].weight.mul_(0.01)
    press.save(model, images(3, 8, 8)).compress(
        weights_only(bits=4, sensitive_share=0.1), *training
    )
    # The stem's 27 inputs make no groups.
    assert [layer["stored_as"] for layer in press.report["layers"]] == [
        "int8",
        "int4",
        "int4",
        "int8",
    ]


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("section", [INT8, weights_only()])
def test_recurrent_weights_are_compressed(press, kind, section):
    model, sample = kind(128, 128, 2, batch_first=True, bidirectional=True).eval(), images(5, 128)
    assert_close(press.save(model, sample).compress(section), model, sample, 35)
    assert press.report["after"]["file_bytes"] < 0.28 * press.report["before"]["file_bytes"]
    assert [layer["stored_as"] for layer in press.report["layers"]] == ["int8"]


class Heads(nn.Module):
    """The second of its four heads is dead."""

    def __init__(self, style):
        super().__init__()
        self.style, self.out = style, nn.Linear(64, 64)
        self.parts = nn.ModuleList(nn.Linear(64, 64) for _ in range(3))
        self.fused = nn.Linear(64, 192)
        for layer in [*self.parts, self.fused]:
            layer.weight.view(-1, 4, 16, 64)[:, 1] = layer.bias.view(-1, 4, 16)[:, 1] = 0

    def forward(self, x):
        batch, length, width = x.shape
        if self.style == "fused":
            q, k, v = self.fused(x).reshape(batch, length, 3, 4, width // 4).permute(2, 0, 3, 1, 4)
        else:
            parts = (
                self.fused(x).chunk(3, 2) if self.style == "chunk" else (p(x) for p in self.parts)
            )
            q, k, v = (part.view(batch, length, 4, -1).transpose(1, 2) for part in parts)
        if self.style == "by_hand":
            future = torch.ones(length, length).triu(1) > 0
            y = (q @ k.transpose(2, 3) / 4).masked_fill_(future, float("-inf")).softmax(3) @ v
        else:
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return x + self.out(y.transpose(1, 2).reshape(batch, length, width))


@pytest.mark.parametrize("style", ["separate", "by_hand", "fused", "chunk"])
@pytest.mark.parametrize("importance", ["L2", "output_error"])
def test_whole_heads_are_pruned_only_on_request(press, style, importance):
    model, params = Heads(style).eval(), {**HEADS, "filter_importance": importance}
    press.save(model, images(6, 64))
    result = press.compress({"algorithm": "filter_pruning", "params": params})
    assert_close(result, model, images(9, 64), 60)
    assert press.report["layers"][-1]["weight_shape"] == [64, 48]
    press.compress(
        {"algorithm": "filter_pruning", "params": {**params, "prune_attention_heads": False}}
    )
    assert press.report["layers"][-1]["weight_shape"] == [64, 64]


def test_fused_encoder_layers_lose_heads_and_width(press):
    model = Fused("padding").eval()
    result = press.save(model, tokens).compress({"algorithm": "filter_pruning", "params": HEADS})
    shapes = [layer["weight_shape"] for layer in press.report["layers"]]
    assert shapes[1:5] == [[144, 64], [64, 48], [96, 64], [64, 96]]
    assert result(tokens(3))[1].shape == (3, 12, 12)
