"""Pictures, pages and sweeps."""

import csv
import json
import re
import shutil
import subprocess
from collections import OrderedDict
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
import torch
from checks import INT8, LABELLED, correlated, images
from torch import nn
from zoo import CASES

PRUNE = {"algorithm": "filter_pruning", "params": {"pruning_target": 0.25}}
ODD = '<script>"\\N&amp层'
SWEEP = ["sweep", "model.pt", "--plan", "plan.json", "-o", "sweep"]
DATA = ["--data", "data.safetensors", "--val", "labelled.safetensors"]
needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")


def drawn(press, compression):
    """Each vertex's lines and fill, and the edges, as Graphviz reads them."""
    press.inspect(compression, "--dot", "graph.dot")
    graph = json.loads(subprocess.check_output(["dot", "-Tjson", press.folder / "graph.dot"]))
    lines = [[op["text"] for op in node["_ldraw_"] if "text" in op] for node in graph["objects"]]
    fills = [node.get("fillcolor") for node in graph["objects"]]
    return lines, fills, {(edge["tail"], edge["head"]) for edge in graph["edges"]}


@needs_graphviz
@pytest.mark.parametrize(("name", "form"), [("residual", "traced"), ("branching", "scripted")])
def test_a_drawing_has_every_quantizer_and_no_loose_end(press, name, form):
    press.save(CASES[name].build().eval(), CASES[name].sample, form)
    section = {**INT8, "weights": {"bits": 4}}
    lines, fills, edges = drawn(press, [PRUNE, section])
    quantizers = press.inspect([PRUNE, section])["quantizers"]
    wanted = [(f"{row['kind']}, {row['bits']} bits", f"group {row['group']}") for row in quantizers]
    assert sorted(
        (label[0], label[2]) for label, fill in zip(lines, fills, strict=True) if fill
    ) == sorted(wanted)
    assert len(set(fills) - {None}) == 2
    assert [label for at, label in enumerate(lines) if all(at != tail for tail, _ in edges)] == [
        ["output"]
    ]
    assert any(line.startswith("cluster 0") for label in lines for line in label)


class Fork(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleDict({name: nn.Linear(8, 8) for name in (ODD, "b", "c")})

    def forward(self, x):
        return self.parts["c"](self.parts[ODD](x) * self.parts["b"](x))


@needs_graphviz
def test_layers_that_share_an_input_share_a_group_and_names_stay_text(press):
    press.save(Fork().eval(), images(8), "pt2")
    groups = [(row["kind"], row["group"]) for row in press.inspect(INT8)["quantizers"]]
    assert groups == [
        ("weight", 0),
        ("weight", 0),
        ("weight", 1),
        ("activation", 0),
        ("activation", 1),
    ]
    assert any(f"Linear[{ODD}]" in line for label in drawn(press, INT8)[0] for line in label)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, text):
        self.text += text


def test_a_page_stands_alone_and_says_what_was_left(press):
    section = {**INT8, "ignored_scopes": ["{re}\\[c\\]"]}
    press.save(Fork().eval(), images(8), "pt2").compress(section, "--report", "report.html")
    page = Page(press.folder / "report.html")
    assert (page.tags.count("svg"), page.tags.count("script")) == (3, 0)
    assert not re.search(r"(src|href)=.(?!data:)", (press.folder / "report.html").read_text())
    assert ODD in page.text
    assert "ignored_scopes" in page.text.split("Left alone")[1].split("All layers")[0]


def test_a_page_has_training_curves_and_the_error_of_pruned_layers(press, mlp):
    press.compress([PRUNE, INT8], *LABELLED, "--epochs", 2, "--report", "report.html")
    assert {"Loss", "Top-1", "Learning rate"} <= set(
        re.findall(r"\S.*", Page(press.folder / "report.html").text)
    )
    first, second, _ = press.report["layers"]
    assert first["snr_db"] > 20 and second["snr_db"] > 5
    assert (second["original_bytes"], second["original_flops"]) == (64 * 64 * 4, 64 * 64 * 2)
    assert second["flops"] == 64 * 48 * 2
    assert 64 * 48 * 7 / 8 < second["bytes"] < 1.5 * 64 * 48


def sweep(press, widths, *flags, status=0):
    plan = {"base": "int8-fast", "vary": {"quantization.weights.bits": widths}}
    (press.folder / "plan.json").write_text(json.dumps(plan))
    press.run(*SWEEP, *DATA, *flags, status=status)
    return json.loads((press.folder / "sweep/results.json").read_text())["points"]


def test_a_sweep_outlives_a_failed_point_and_finds_the_front(press, mlp):
    narrow, failed, wide = sweep(press, [2, "=bad", 8])
    assert "weights.bits" in failed["error"] and wide["error"] is None
    assert narrow["file_bytes"] < wide["file_bytes"]
    assert narrow["metric"]["score"] < wide["metric"]["score"]
    assert narrow["best_for_size"] and wide["best_for_size"] and wide["best_for_latency"]
    assert torch.jit.load(press.folder / "sweep" / wide["model"])(torch.zeros(1, 32)).shape == (
        1,
        8,
    )
    rows = list(csv.DictReader((press.folder / "sweep/results.csv").read_text().splitlines()))
    assert [row["quantization.weights.bits"] for row in rows] == ["2", "'=bad", "8"]
    assert float(rows[2]["score"]) == wide["metric"]["score"]
    assert "Pareto front" in "".join(
        ElementTree.parse(press.folder / "sweep/pareto.svg").getroot().itertext()
    )


def test_a_sweep_resumes_and_grows_but_never_mixes_runs(press, mlp):
    done, cut = (press.folder / "sweep" / point["model"] for point in sweep(press, [4, 8]))
    cut.with_name("report.json").unlink()
    written = done.stat().st_mtime_ns
    points = sweep(press, [8, 6, 4])
    assert "1 of the 3 points are done" in press.stderr
    assert done.stat().st_mtime_ns == written
    assert [point["error"] for point in points] == [None] * 3
    assert sweep(press, [4], "--seed", 1, status=1) == points
    assert "another --seed" in press.stderr
    sweep(press, [1], status=1)
    assert "every point failed" in press.stderr


def test_the_version_and_completions(press):
    version = torch.__version__.split("+")[0]
    assert re.search(f"libtorch {version}, with(out)? CUDA", press.run("--version"))
    script = press.run("completions", "bash")
    typed = "COMP_WORDS=(tchpress sweep --pl); COMP_CWORD=2"
    ask = f"{typed}; _tchpress tchpress --pl sweep; echo $COMPREPLY"
    assert subprocess.check_output(["bash"], input=f"{script}\n{ask}", text=True) == "--plan\n"


@pytest.mark.parametrize("columns", [80, None])
def test_text_fits_the_terminal_and_a_short_name_is_a_scope(press, columns):
    model = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4))
    for name in ("feed_forward", "first_block", "encoder", "backbone"):
        model = nn.Sequential(OrderedDict({name: model}))
    press.save(model.eval(), correlated)
    press.variables = {"COLUMNS": str(columns)} if columns else {}
    flags = ["model.pt", "--recipe", "prune-int8", "--data", "data.safetensors"]
    text = press.run("inspect", *flags)
    summary = press.run("compress", *flags, "-o", "out.pt").split("\n    let model")[0]
    assert max(map(len, (text + summary).splitlines())) <= (columns or 160)

    name = "backbone.encoder.first_block.feed_forward.0/linear_0"
    assert name in text.split()
    press.compress(INT8 | {"ignored_scopes": [name]})
    assert [layer["stored_as"] == "float" for layer in press.report["layers"]] == [True, False]
