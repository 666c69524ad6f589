"""Clustering, low rank, storage, and algorithms on top of each other."""

import pytest
import torch
from checks import (
    FAST,
    LABELLED,
    assert_close,
    correlated,
    decibels,
    flops,
    images,
    integer_kernels,
    most_values_in_a_filter,
    weights,
    zeros,
)
from torch import nn
from zoo import CASES, block

INT8 = {"algorithm": "quantization"}
HALF = {"algorithm": "magnitude_sparsity", "params": {"schedule": "baseline"}}
PRUNE = {
    "algorithm": "filter_pruning",
    "params": {"pruning_target": 0.25, "prune_first_conv": True},
}


def clusters(count=8, **params):
    return {"algorithm": "weight_clustering", "params": {"number_of_clusters": count, **params}}


def low_rank(**params):
    return {"algorithm": "low_rank", "params": params}


def size(press):
    return press.report["after"]["file_bytes"] / press.report["before"]["file_bytes"]


def again(press, compression, *flags, **keys):
    (press.folder / "out.pt").rename(press.folder / "first.pt")
    return press.compress(compression, *flags, model="first.pt", **keys)


@pytest.mark.parametrize("start", ["linear", "random", "density_based", "kmeans_plus_plus"])
@pytest.mark.parametrize("per_channel", [False, True])
def test_clusters_are_few_and_data_lowers_their_error(press, mlp, start, per_channel):
    section = clusters(cluster_centroids_init=start, cluster_per_channel=per_channel)
    plain, fitted, x = press.compress(section, data=False), press.compress(section), correlated(256)
    assert most_values_in_a_filter(fitted) <= 8
    assert all((len(weight.unique()) > 8) == per_channel for weight in weights(fitted))
    assert decibels(fitted(x), mlp(x)) > decibels(plain(x), mlp(x)) + 3 > 13


def test_preserve_sparsity_keeps_the_zeros_that_a_model_comes_with(press, mlp):
    mlp[2].weight[:, ::2] = 0
    press.save(mlp, correlated)
    assert weights(press.compress(clusters()))[1][:, ::2].any()
    kept = weights(press.compress(clusters(preserve_sparsity=True)))[1]
    assert torch.equal(kept == 0, mlp[2].weight == 0) and len(kept.unique()) == 8


def test_depthwise_and_tiny_layers_are_not_clustered(press):
    model = nn.Sequential(nn.Conv2d(1, 8, 1), nn.Conv2d(8, 8, 3, groups=8), nn.Conv2d(8, 8, 1))
    layers = press.save(model.eval(), images(1, 4, 4)).inspect(clusters())["layers"]
    reasons = [layer["decisions"][0]["reason"] for layer in layers]
    assert reasons == ["it has no more weights than clusters", "it is depthwise", "it is in scope"]


@pytest.mark.parametrize("name", ["unet", "grouped", "shared_layer", "attention", "branching"])
@pytest.mark.parametrize("training", [[], ["--train", "data.safetensors", "--epochs", 1]])
def test_awkward_models_take_every_algorithm_at_once(press, name, training):
    case = CASES[name]
    model = case.build().eval()
    sparse = {**HALF, "params": {"schedule": "baseline", "sparsity_target": 0.3}}
    everything = [low_rank(rank=24), PRUNE, sparse, clusters(64), INT8]
    result = press.save(model, case.sample, case.forms[0]).compress(everything, *training)
    assert_close(result, model, case.sample, 3)


@pytest.mark.parametrize(
    ("compression", "bits"),
    [
        (clusters(256), 8),
        (clusters(4), 2),
        ([clusters(4, cluster_per_channel=True), INT8], 2),
        ({**INT8, "weights": {"bits": 3}}, 3),
        (INT8, 7),
        (HALF, 17),
        ([HALF, INT8], 4.5),
        ([HALF, clusters(9)], 2.5),
    ],
)
def test_the_file_itself_is_small_and_stays_so(press, compression, bits):
    model = nn.Sequential(block(192, 256), nn.Conv2d(256, 256, 3)).eval()
    result = press.save(model, images(192, 4, 4), samples=8).compress(compression)
    assert size(press) < bits / 32 + 0.008
    assert_close(again(press, []), result, images(192, 4, 4), 80)
    assert size(press) < 1.01


@pytest.mark.parametrize("training", [[], [*LABELLED, "--epochs", 5]])
def test_zeros_and_clusters_survive_quantization(press, mlp, training):
    result = press.compress([INT8, clusters(), HALF], *training, optimizer=FAST)
    assert integer_kernels(result) == 3
    assert zeros(result) >= 0.5 and most_values_in_a_filter(result) <= 8
    assert press.report["evaluation"]["agreement"] > 0.9


@pytest.mark.parametrize("training", [[], [*LABELLED, "--epochs", 2]])
@pytest.mark.parametrize("order", ["scq", "sqc", "qsc", "scpq", "qpsc"])
def test_each_run_keeps_what_earlier_ones_did(press, mlp, order, training):
    sections = {"s": HALF, "c": clusters(), "q": INT8, "p": PRUNE}
    result = press.compress(sections[order[0]])
    for step in order[1:]:
        before = weights(result)
        result = again(press, sections[step], *training, optimizer=FAST)
        assert not torch.equal(weights(result)[0].float(), before[0].float())
    assert integer_kernels(result) == 3
    assert zeros(result) >= (0.4 if "p" in order else 0.5) and most_values_in_a_filter(result) <= 8
    x = correlated(512)
    assert (result(x).argmax(1) == mlp(x).argmax(1)).float().mean() > 0.8


def test_training_a_clustered_export_moves_only_its_centroids(press, mlp):
    before = weights(press.compress(clusters()))[1]
    after = weights(again(press, [], *LABELLED, optimizer=FAST))[1]
    assert not torch.equal(before, after)
    assert torch.equal(before.unique(return_inverse=True)[1], after.unique(return_inverse=True)[1])


@pytest.mark.parametrize("bits", [4, 8])
def test_a_portable_export_gets_integer_kernels_later(press, mlp, bits):
    press.compress({**INT8, "weights": {"bits": bits}}, "--export", "portable")
    result = again(press, INT8)
    assert integer_kernels(result) == 3
    assert {layer["stored_as"] for layer in press.report["layers"]} == {f"int{min(bits, 7)}"}
    assert_close(result, mlp, correlated, 15)


@pytest.mark.parametrize("data", [True, False])
def test_low_rank_reproduces_weights_of_a_low_rank(press, data):
    model = nn.Sequential(
        nn.Conv2d(8, 32, 3, stride=2, padding=2, dilation=2), nn.ReLU(), nn.Flatten(2),
        nn.Conv1d(32, 64, 1, bias=False), nn.Flatten(), nn.Linear(1024, 40), nn.Linear(40, 4),
    ).eval()  # fmt: skip
    for weight in (model[at].weight for at in (0, 3, 5)):
        product = torch.randn(len(weight), 4) @ torch.randn(4, weight[0].numel())
        weight.copy_(product.view_as(weight) / 20)
    sample = images(8, 8, 8)
    flags = ["--export", "portable", *([] if data else ["--input", "1x8x8x8"])]
    result = press.save(model, sample).compress(low_rank(rank=4), *flags, data=data)
    assert_close(result, model, sample, 80)
    assert [len(weight) for weight in weights(result)] == [4, 32, 4, 64, 4, 40, 4]
    assert flops(result, sample(1)) < 0.2 * flops(model, sample(1))
    assert "would not be cheaper" in press.report["layers"][-1]["decisions"][0]["reason"]


def test_low_rank_follows_the_data_and_both_factors_share_a_scope(press, mlp):
    x, quarter = correlated(256), low_rank(rank_ratio=0.25)
    quarter["ignored_scopes"] = "Sequential/Linear[4]/linear_0"
    plain, weighted = press.compress(quarter, data=False), press.compress(quarter)
    assert decibels(weighted(x), mlp(x)) > decibels(plain(x), mlp(x)) + 6
    spared = {**INT8, "ignored_scopes": "Sequential/Linear[0]/linear_0"}
    assert integer_kernels(press.compress([spared, quarter])) == 3
