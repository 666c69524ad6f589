"""Searching for the model that meets a size, a speed or an accuracy budget."""

import json
import re

import decoders
import encoders
import pytest
import torch
from checks import INT8, TRAIN, correlated, decibels, images
from safetensors.torch import save_file
from torch import nn

DATA = ["--data", "data.safetensors"]
VAL = ["--val", "validation.safetensors"]


class Residual(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.up, self.down = nn.Linear(128, 256), nn.Linear(256, 128)
        self.down.weight.mul_(gain)
        self.down.bias.mul_(gain)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


@pytest.fixture
def model(press):
    """Its second block hardly matters."""
    blocks = [Residual(gain) for gain in (1, 0.002, 1)]
    model = nn.Sequential(nn.Linear(32, 128), *blocks, nn.Linear(128, 10)).eval()
    press.save(model, correlated, samples=256)
    save_file({"x": correlated(128)}, press.folder / "validation.safetensors")
    return model


def search(press, *flags, status=0):
    press.run(
        "compress", "model.pt", "-o", "out.pt", "--report", "report.json", *flags, status=status
    )
    if status:
        return press.stderr
    press.report = json.loads((press.folder / "report.json").read_text())
    return press.report["search"]


def chosen_config(press):
    return json.loads((press.folder / "out.config.json").read_text())


def algorithms(press):
    return {entry["algorithm"] for entry in chosen_config(press)["compression"]}


def size_ratio(press):
    return (press.folder / "out.pt").stat().st_size / (press.folder / "model.pt").stat().st_size


def assert_config_repeats(press, *flags):
    press.run("compress", "model.pt", "--config", "out.config.json", "-o", "again.pt", *flags)
    assert (press.folder / "again.pt").read_bytes() == (press.folder / "out.pt").read_bytes()


def costs_of_another_machine(press, *flags):
    """A layer's time goes by its weights there, so no test depends on a timing."""
    search(press, *DATA, "--target-speedup", 1e-3, "--costs", "costs.json", *flags)
    costs = json.loads((press.folder / "costs.json").read_text())
    assert all(time["milliseconds"] > 0 for time in costs["layers"].values())
    for layer in press.report["layers"]:
        rows, columns = layer["weight_shape"]
        costs["layers"][layer["name"]] = {"milliseconds": rows * columns / 1e5, "fixed_share": 0}
    costs |= {"machine": {"processor": "another", "threads": 4}, "speedup": 2}
    (press.folder / "costs.json").write_text(json.dumps(costs))
    return ["--costs", "costs.json", *flags]


@pytest.mark.parametrize(("target", "most"), [("15%", 0.15), ("80kB", 0.098)])
def test_a_size_is_met_and_its_config_gives_the_same_file(press, model, target, most):
    found = search(press, *DATA, "--target-size", target)
    assert 0.88 * most < size_ratio(press) <= most
    assert found["trials"][found["chosen"]]["file_bytes"] == press.report["after"]["file_bytes"]
    x = correlated(64)
    assert decibels(torch.jit.load(press.folder / "out.pt")(x), model(x)) > 22
    assert_config_repeats(press, *DATA)


def test_the_search_beats_one_width_for_all(press, model):
    x = correlated(256)
    uniform = decibels(press.compress(INT8 | {"weights": {"bits": 3}})(x), model(x))
    search(press, *DATA, "--target-size", f"{(press.folder / 'out.pt').stat().st_size}B")
    assert decibels(torch.jit.load(press.folder / "out.pt")(x), model(x)) > uniform + 3


@pytest.mark.parametrize(
    ("method", "algorithm"),
    [
        ("blocks", "block_removal"),
        ("rank", "low_rank"),
        ("channels", "filter_pruning"),
        ("sparsity", "magnitude_sparsity"),
        ("clusters", "weight_clustering"),
        ("bits", "quantization"),
    ],
)
def test_each_method_can_meet_a_size_alone(press, model, method, algorithm):
    result = press.compress(INT8, "--target-size", "19%", search={"methods": [method]})
    assert size_ratio(press) <= 0.19
    assert algorithms(press) == {"quantization", algorithm}
    x = correlated(64)
    assert decibels(result(x), model(x)) > 25
    # The block that hardly matters gives up the most.
    treated = [layer["name"] for layer in press.report["search"]["layers"] if layer["treatments"]]
    assert any("Residual[2]" in name for name in treated)


@pytest.mark.parametrize("recipe", ["int4", "int8-weights", "cluster", "prune", "half"])
def test_the_search_starts_from_any_recipe(press, model, recipe):
    search(press, *DATA, "--recipe", recipe, "--target-size", "13%")
    assert size_ratio(press) <= 0.13
    assert "quantization" not in algorithms(press)
    assert_config_repeats(press, *DATA)


def test_the_scopes_of_a_config_hold(press, model):
    spared = {"ignored_scopes": r"{re}Residual\[2\]"}
    sections = [INT8, {"algorithm": "block_removal", "params": {"number_of_blocks": 1}, **spared}]
    press.compress(sections, "--target-size", "19%", search={"methods": ["blocks"]})
    removed = [block["sum"] for block in press.report["residual_blocks"] if block["is_removed"]]
    assert len(removed) == 1 and "Residual[2]" not in removed[0]


def test_a_target_that_the_config_meets_changes_nothing(press, model):
    found = search(press, *DATA, "--target-size", "60%")
    assert len(found["trials"]) == 1
    press.run("compress", "model.pt", *DATA, "-o", "int8.pt")
    assert (press.folder / "int8.pt").read_bytes() == (press.folder / "out.pt").read_bytes()


def test_a_size_out_of_reach_gives_the_nearest_that_works(press, model):
    error = search(press, *DATA, "--target-size", "0.1%", status=1)
    assert "out of reach" in error and not list(press.folder.glob("out*"))
    nearest = re.search(r"a size of ([\d.]+%)", error)[1]
    search(press, *DATA, "--target-size", nearest)
    assert 100 * size_ratio(press) <= float(nearest[:-1])
    advice = press.report["verdict"]["advice"]
    assert "looser target" in advice[0] and not any("repair" in step for step in advice)


def test_a_speed_is_met_by_the_costs_of_another_machine(press, model):
    flags = costs_of_another_machine(press, "--target-batch", 4)
    before = (press.folder / "costs.json").read_bytes()
    found = search(press, *DATA, *flags, "--target-speedup", "4x")
    assert (
        "aims at `another`" in press.stderr and (press.folder / "costs.json").read_bytes() == before
    )
    assert found["trials"][found["chosen"]]["is_speedup_estimated"]
    share = press.report["after"]["flops"] / press.report["before"]["flops"]
    assert 0.45 < share <= 0.5 and press.report["latency_batch_size"] == 4
    assert_config_repeats(press, *DATA)

    search(press, *DATA, *flags, "--target-speedup", 3, "--target-size", "11%")
    assert size_ratio(press) <= 0.11
    assert press.report["after"]["flops"] <= press.report["before"]["flops"] / 1.5

    error = search(press, *DATA, *flags, "--target-speedup", 1000, status=1)
    search(press, *DATA, *flags, "--target-speedup", re.search(r"speed-up of ([\d.]*\d)", error)[1])


def test_saved_costs_repeat_a_search_exactly(press, model):
    flags = [*DATA, *VAL, "--recipe", "auto", "--max-drop", 5, "--costs", "costs.json"]
    files = [press.folder / name for name in ("out.pt", "costs.json")]
    first = search(press, *flags), [file.read_bytes() for file in files]
    assert (search(press, *flags), [file.read_bytes() for file in files]) == first


def test_auto_is_the_fastest_within_the_budget(press, model):
    flags = [*DATA, *VAL, "--recipe", "auto", *costs_of_another_machine(press)]
    speeds = []
    for points in (2.5, 10):
        found = search(press, *flags, "--max-drop", points)
        chosen = found["trials"][found["chosen"]]
        within = [trial["speedup"] for trial in found["trials"] if trial["drop"] <= points]
        assert chosen["drop"] <= points and chosen["speedup"] == max(within)
        speeds.append(chosen["speedup"])
    assert 2.5 < speeds[0] < speeds[1]

    found = search(press, *flags)
    assert press.report["verdict"]["level"] == "good" and found["chosen"] > 0
    error = search(press, *flags, "--max-drop", 2.5, "--target-speedup", 20, status=1)
    assert "meets the targets loses" in error


def test_auto_gives_precision_back_if_even_the_start_loses_too_much(press, model):
    drop = search(press, *DATA, *VAL, "--target-size", "60%")["trials"][0]["drop"]
    search(press, *DATA, *VAL, "--recipe", "auto", "--max-drop", 0.8 * drop)
    assert press.report["budget"]["restored"]


@pytest.mark.parametrize("export", ["cpu", "native", "portable", "cuda"])
def test_a_transformer_is_timed_and_searched_for_each_export(press, export):
    encoders.save(press, encoders.Encoder())
    flags = [*DATA, "--export", export]
    search(press, *flags, "--target-size", "22%", "--target-speedup", 1e-3, "--costs", "costs.json")
    times = json.loads((press.folder / "costs.json").read_text())["layers"]
    assert len(times) == 13 and all(time["milliseconds"] > 0 for time in times.values())
    assert size_ratio(press) <= 0.22


def test_a_model_with_a_cache_is_searched(press):
    decoders.write_text(press.folder, count=6)
    decoders.save(press, decoders.Listed(decoders.Core()).eval(), "pt2")
    found = search(press, *decoders.TEXT, "--target-size", "110kB", "--target-speedup", 1e-3)
    assert press.report["after"]["file_bytes"] <= 110_000 < found["trials"][0]["file_bytes"]


def test_the_page_shows_the_front_and_each_layer(press, model):
    found = search(
        press, *DATA, "--target-size", "15%", "--report", "report.html", "--save-config", "my.json"
    )
    sizes, ratios = ([point[key] for point in found["front"]] for key in ("size_ratio", "snr_db"))
    assert len(sizes) > 3 and sizes == sorted(sizes, reverse=True) and ratios[0] > ratios[-1]
    page = (press.folder / "report.html").read_text()
    assert "size, in % of the original" in page and "chosen" in page
    assert all(words in page for layer in found["layers"] for words in layer["treatments"])
    assert json.loads((press.folder / "my.json").read_text()) == found["config"]


def test_the_chosen_config_trains(press, model):
    search(press, *DATA, "--target-size", "8%")
    press.run(
        "compress", "model.pt", "--config", "out.config.json", *TRAIN, "--epochs", 1, "-o", "out.pt"
    )
    assert size_ratio(press) < 0.1


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        (["--target-size", "12"], 2, "such as 12%"),
        (["--target-size", "0%"], 2, "such as 12%"),
        (["--target-speedup", "nan"], 2, "above 0"),
        (["--target-size", "12%"], 1, "a search needs calibration data"),
        ([*DATA, "--target-size", "12%", *TRAIN], 1, "a search does not train"),
        ([*DATA, "--target-size", "12%", "--costs", "c.json"], 1, "are for a search for speed"),
        ([*DATA, "--target-batch", "8"], 1, "are for a search for speed"),
        ([*DATA, "--save-config", "c.json"], 1, "is for a search"),
        (
            [*DATA, "--target-speedup", "2", "--costs", "data.safetensors"],
            1,
            "already reads or writes",
        ),
    ],
)
def test_a_bad_request_is_explained(press, model, flags, status, cause):
    assert cause in search(press, *flags, status=status)


def test_costs_of_something_else_are_refused_and_kept(press, model):
    flags = [*DATA, "--target-speedup", 3, *costs_of_another_machine(press)]
    before = (press.folder / "costs.json").read_text()
    assert "for the inputs input=1x32" in search(press, *flags, "--target-batch", 2, status=1)
    assert "for the export `cpu`" in search(press, *flags, "--export", "native", status=1)
    assert "for another config" in search(press, *flags, "--recipe", "int8-fast", status=1)
    press.save(nn.Linear(32, 4).eval(), images(32))
    assert "for another model" in search(press, *flags, status=1)
    assert (press.folder / "costs.json").read_text() == before
    (press.folder / "costs.json").write_text('{"compression": []}')
    assert "not a file of costs" in search(press, *flags, status=1)


def test_autoq_chooses_widths_for_a_size(press, model):
    precision = {
        "type": "autoq",
        "bits": [2, 4, 8],
        "compression_ratio": 0.15,
        "warmup_iter_number": 9,
    }
    press.compress(INT8 | {"initializer": {"precision": precision}}, target_device="VPU")
    assert "`autoq` runs as a search" in press.stderr
    bits = [q["bits"] for q in press.report["quantizers"] if q["kind"] == "weight"]
    sizes = [torch.Size(layer["weight_shape"]).numel() for layer in press.report["layers"]]
    assert 0.12 < sum(b * n for b, n in zip(bits, sizes, strict=True)) / (32 * sum(sizes)) <= 0.15
    assert bits[3:5] == [4, 4] and max(bits) == 8


def test_learned_ranking_prunes_where_it_harms_least(press, model):
    params = {"pruning_flops_target": 0.25, "interlayer_ranking_type": "learned_ranking"}
    press.compress(
        {"algorithm": "filter_pruning", "params": params | {"legr_params": {"generations": 200}}}
    )
    assert "`learned_ranking` runs as a search" in press.stderr
    kept = [cluster["kept"] for cluster in press.report["pruning_clusters"][1:4]]
    assert kept[1] < 80 and kept[0] == kept[2] == 256


@pytest.mark.parametrize(
    ("section", "override", "check"),
    [
        (
            {"algorithm": "low_rank", "params": {"rank": 16}},
            {"rank": 8},
            lambda layer: layer["weight_shape"][1] == 8,
        ),
        (
            {"algorithm": "magnitude_sparsity"},
            {"sparsity_target": 0.75},
            lambda layer: layer["sparsity"] == 0.75,
        ),
        (
            {"algorithm": "weight_clustering"},
            {"number_of_clusters": 4},
            lambda layer: layer["decisions"][0]["decision"] == "4 clusters",
        ),
        (
            {"algorithm": "weight_quantization"},
            {"bits": 3},
            lambda layer: layer["decisions"][0]["decision"] == "3 bits in groups of 32",
        ),
        (
            {"algorithm": "filter_pruning"},
            {"pruning_target": 0.75},
            lambda layer: layer["weight_shape"][0] == 64,
        ),
    ],
)
def test_an_override_sets_one_layer(press, model, section, override, check):
    name = "Sequential/Residual[3]/Linear[up]/linear_0"
    press.compress(section | {"scope_overrides": {name: override}})
    layers = [layer for layer in press.report["layers"] if layer["name"].endswith("[up]/linear_0")]
    assert [check(layer) for layer in layers] == [False, False, True]
    error = press.compress(section | {"scope_overrides": {"nothing": override}}, status=1)
    assert "matches no node" in error
