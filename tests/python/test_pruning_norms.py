"""Pruning through the norms that mix channels, and the heads of `nn.MultiheadAttention`."""

import decoders
import pytest
import torch
import torchvision
import transformers
from checks import TRAIN, Wired, assert_close, decibels, images
from torch import nn


def prune(**params):
    defaults = {"prune_first_conv": True, "pruning_target": 0.25, "prune_through_norms": True}
    return {"algorithm": "filter_pruning", "params": defaults | params}


def shapes(report):
    return [layer["weight_shape"] for layer in report["layers"]]


class SpelledLayerNorm(nn.Module):
    def forward(self, x):
        centred = x - x.mean(-1, keepdim=True)
        return centred / (centred.pow(2).mean(-1, keepdim=True) + 1e-6).sqrt()


@pytest.mark.parametrize(
    "norm",
    [
        lambda: nn.LayerNorm(64),
        lambda: nn.LayerNorm(64, elementwise_affine=False),
        lambda: nn.RMSNorm(64),
        lambda: nn.GroupNorm(4, 64),
        decoders.RmsNorm,
        SpelledLayerNorm,
    ],
)
@pytest.mark.parametrize("form", ["traced", "pt2"])
def test_a_norm_is_passed_only_on_request(press, norm, form):
    model = nn.Sequential(nn.Linear(6, 64), norm(), nn.ReLU(), nn.Linear(64, 4)).eval()
    press.save(model, images(6), form, samples=512)
    result = press.compress(prune())
    assert shapes(press.report) == [[48, 6], [4, 48]]
    assert_close(result, model, images(6), 14)
    reason = press.inspect(prune(prune_through_norms=False))["pruning_clusters"][0]["reason"]
    assert "`prune_through_norms` is false" in reason


def test_each_group_of_a_group_norm_keeps_equally_many(press):
    """The first group has the largest filters, and the groups' means show who stays in which."""
    model = nn.Sequential(nn.Conv2d(3, 32, 1), nn.GroupNorm(2, 32), nn.Conv2d(32, 4, 1)).eval()
    model[0].weight[:16] *= 100
    result = press.save(model, images(3, 8, 8)).compress(prune(pruning_target=0.5))
    assert_close(result, model, images(3, 8, 8), 12)


def test_a_norms_gain_makes_up_for_its_new_size(press):
    """A quarter of the channels are zero, so without them RMSNorm divides by more."""
    model = Wired(
        lambda m, x: m.head(m.norm(m.a(x)).tanh()),
        a=nn.Linear(16, 32, bias=False),
        norm=nn.RMSNorm(32),
        head=nn.Linear(32, 4),
    ).eval()
    model.a.weight[::4] = 0
    x = torch.randn(64, 16)
    press.save(model, images(16), samples=256)
    assert decibels(press.compress(prune())(x), model(x)) > 60
    assert decibels(press.compress(prune(refit=False))(x), model(x)) < 35


def test_convnext_loses_width(press):
    stages = [
        torchvision.models.convnext.CNBlockConfig(*stage) for stage in [(32, 64, 1), (64, None, 1)]
    ]
    model = torchvision.models.ConvNeXt(stages, num_classes=10, layer_scale=0.5).eval()
    result = press.save(model, images(3, 16, 16)).compress(prune(prune_downsample_convs=True))
    assert [shape[0] for shape in shapes(press.report)] == [24, 24, 96, 24, 48, 48, 192, 48, 10]
    assert result(torch.randn(3, 3, 24, 32)).shape == (3, 10)


SMALL = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 96,
}


def tokens(count):
    return torch.randint(100, (count, 12))


@pytest.mark.parametrize(
    ("build", "sample"),
    [
        (
            lambda: transformers.BertForSequenceClassification(
                transformers.BertConfig(vocab_size=100, **SMALL)
            ),
            tokens,
        ),
        (
            lambda: transformers.ViTForImageClassification(
                transformers.ViTConfig(image_size=32, **SMALL)
            ),
            images(3, 32, 32),
        ),
        (
            lambda: transformers.LlamaForCausalLM(
                transformers.LlamaConfig(
                    vocab_size=100, tie_word_embeddings=True, use_cache=False, **SMALL
                )
            ),
            tokens,
        ),
    ],
)
@pytest.mark.parametrize("form", ["traced", "pt2"])
def test_a_transformer_loses_its_own_width(press, build, sample, form):
    model = Wired(lambda m, x: m.inner(x).logits, inner=build()).eval()
    result = press.save(model, sample, form).compress(prune(prune_downsample_convs=True))
    assert [64, 48] in shapes(press.report) and [48, 64] in shapes(press.report)
    assert_close(result, model, sample, 1)


def test_a_cut_through_norms_must_come_before_training(press):
    model = nn.Sequential(nn.Linear(6, 64), nn.LayerNorm(64), nn.Linear(64, 4)).eval()
    press.save(model, images(6), samples=128)
    assert "the `baseline` schedule" in press.compress(prune(), *TRAIN, status=1)
    press.compress(prune(schedule="baseline"), *TRAIN, "--epochs", 1)
    assert shapes(press.report) == [[48, 6], [4, 48]]


class Attending(nn.Module):
    """The second of its four heads is dead."""

    def __init__(self, style, need_weights, batch_first):
        super().__init__()
        self.style, self.need_weights, self.batch_first = style, need_weights, batch_first
        self.attention = nn.MultiheadAttention(64, 4, batch_first=batch_first)
        self.attention.in_proj_weight.view(3, 4, 16, 64)[:, 1] = 0

    def forward(self, x):
        padding = (x[..., 0] > 1) & (torch.arange(x.size(1)) > 0)
        x = x if self.batch_first else x.transpose(0, 1)
        query, value, options = x, x, {"need_weights": self.need_weights}
        if self.style in ("cross", "apart"):
            query = x.tanh()
        if self.style == "apart":
            value = x.sin()
        if self.style in ("padded", "both masks"):
            options["key_padding_mask"] = padding
        if self.style in ("causal", "both masks"):
            options["attn_mask"] = torch.ones(padding.size(1), padding.size(1)).triu(1) > 0
        y = self.attention(query, x, value, **options)[0]
        return y if self.batch_first else y.transpose(0, 1)


HEADS = prune(prune_attention_heads=True, prune_through_norms=False)


@pytest.mark.parametrize("style", ["self", "cross", "apart", "padded", "causal", "both masks"])
@pytest.mark.parametrize(
    ("need_weights", "form"), [(False, "traced"), (True, "traced"), (False, "pt2"), (True, "pt2")]
)
def test_an_unfused_attention_loses_heads(press, style, need_weights, form):
    model = Attending(style, need_weights, batch_first=style == "cross").eval()
    result = press.save(model, images(6, 64), form).compress(HEADS)
    assert shapes(press.report)[-1] == [64, 48]
    assert_close(result, model, images(9 if form == "traced" else 6, 64), 60)


@pytest.mark.parametrize(
    "wiring",
    [
        lambda m, x: m.a(x, x, x),
        lambda m, x: m.a(x, x, x, attn_mask=m.bias.weight.view(4, 2, 2).repeat(x.size(1), 1, 1))[0],
    ],
)
def test_heads_stay_if_their_weights_are_read_or_their_masks_differ(press, wiring):
    model = Wired(
        lambda m, x: wiring(m, x.transpose(0, 1)),
        a=nn.MultiheadAttention(64, 4),
        bias=nn.Linear(4, 4),
    ).eval()
    result = press.save(model, images(2, 64)).compress(HEADS)
    assert shapes(press.report)[-1] == [64, 64]
    assert_close(result, model, images(2, 64), 60)
