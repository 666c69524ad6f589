"""Padding that is skipped, selections that move up, and operators that are fused."""

import json
import math

import pytest
import torch
import torch.nn.functional as F
from checks import INT8, decibels, flops, operators
from encoders import MASKS, Encoder, added_mask, filled_mask, fused_attention, save, sentences


def done(press):
    return press.report.get("optimizations", [])


def scores(press, *flags):
    command = "eval", "out.pt", "--val", "data.safetensors", "--against", "model.pt", "--json"
    return json.loads(press.run(*command, *flags))


def assert_same_under_any_mask(result, model, least_db=90):
    for padding in MASKS:
        for count, length in ((1, 9), (5, 20), (7, 33)):
            call = sentences(count, length, padding)
            assert decibels(result(*call), model(*call)) > least_db, (padding, count)


def work(model, call):
    return flops(lambda call: model(*call), call)


@pytest.mark.parametrize("attend", [fused_attention, added_mask, filled_mask])
@pytest.mark.parametrize("head", ["first", "last", "mean"])
def test_padding_is_skipped_and_changes_no_answer(press, head, attend):
    model = Encoder(head, attend)
    result = save(press, model).compress([])
    assert "skipped_padding" in done(press)
    assert_same_under_any_mask(result, model)
    padded, full = (sentences(8, 30, padding) for padding in ("holes", "full"))
    assert work(result, padded) < 0.55 * work(result, full)


@pytest.mark.parametrize("export", ["cpu", "portable"])
def test_int8_layers_skip_padding(press, export):
    model = Encoder()
    result = save(press, model).compress(INT8, "--export", export)
    assert "skipped_padding" in done(press)
    assert_same_under_any_mask(result, model, 25)


@pytest.mark.parametrize("head", ["mean of all", "tokens"])
def test_padding_that_an_output_reads_is_computed(press, head):
    model = Encoder(head)
    assert_same_under_any_mask(save(press, model).compress([]), model)
    assert "skipped_padding" not in done(press)


def test_the_flag_gives_zeros_at_padded_positions(press):
    model = Encoder("tokens")
    result = save(press, model).compress([], "--skip-padding")
    assert "skipped_padding" in done(press)
    assert_same_under_any_mask(result, lambda ids, mask: model(ids, mask) * mask[..., None])
    ids, mask = sentences(4, padding="holes")
    assert not result(ids, mask)[mask == 0].any()
    assert "zeroed_padding" in done(press)
    assert scores(press, "--skip-padding")["snr_db"] > 90


def test_a_result_reads_data_as_its_original_does(press):
    save(press, Encoder()).compress(INT8)
    assert scores(press)["samples"] == 64


@pytest.mark.parametrize(("head", "is_advised"), [("tokens", True), ("mean", False)])
def test_a_bad_verdict_names_the_flag_where_it_would_change_something(press, head, is_advised):
    save(press, Encoder(head)).compress(INT8 | {"weights": {"bits": 2}})
    assert press.report["verdict"]["level"] != "good"
    assert ("--skip-padding" in str(press.report["verdict"]["advice"])) == is_advised


def test_the_flag_warns_where_it_cannot_work(press, mlp):
    press.compress(INT8, "--skip-padding")
    assert "--skip-padding has no effect" in press.stderr


def test_a_sample_that_is_all_padding_leaves_the_others_alone(press):
    model = Encoder("first", added_mask)
    result, (ids, mask) = save(press, model).compress([]), sentences(6)
    mask[2] = 0
    others = mask.any(1)
    assert decibels(result(ids, mask)[others], model(ids, mask)[others]) > 90
    assert result(ids, mask).isfinite().all()
    assert result(ids, 0 * mask).isfinite().all()


@pytest.mark.parametrize("head", ["first", "last"])
def test_the_last_block_runs_on_the_token_that_is_read(press, head):
    model, call = Encoder(head), sentences(2, 40, "full")
    result = save(press, model).compress([])
    assert "moved_selection" in done(press)
    # The queries, keys, values and attention of all tokens remain.
    assert work(result, call) < 0.75 * work(model, call)


@pytest.mark.parametrize("attend", [added_mask, filled_mask])
def test_written_out_attention_is_fused(press, attend):
    found = operators(save(press, Encoder("tokens", attend)).compress([]))
    assert found["aten::scaled_dot_product_attention"] == 2
    assert not found["aten::softmax"]


@pytest.mark.parametrize(
    ("activate", "fused"),
    [
        (lambda x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))), 2),
        (lambda x: 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x.pow(3)))), 2),
        (lambda x: 0.5 * x * (1 + torch.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x))), 2),
        (lambda x: 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.04 * x.pow(3)))), 0),
        (lambda x: x * F.sigmoid(1.702 * x), 0),
    ],
)
def test_only_a_real_gelu_is_fused(press, activate, fused):
    model = Encoder("tokens", activate=activate)
    result = save(press, model).compress([])
    found = operators(result)
    assert found["aten::gelu"] + found["aten::gelu_"] == fused
    assert_same_under_any_mask(result, model)
