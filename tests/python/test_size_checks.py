"""A result refuses the sizes that its `.pt2` refuses, and the ranks that a rewrite rules out."""

import itertools
import json
from collections import namedtuple

import pytest
import torch
from checks import INT8, assert_close, checks_of_sizes, decibels, images, integer_kernels, operators
from safetensors.torch import save_file
from torch import nn
from torch.export import Dim, export
from torch.utils._pytree import _register_namedtuple

pytestmark = pytest.mark.filterwarnings("ignore")

AUTO = Dim.AUTO
SIZE, ROOT = Dim("size", min=3, max=6), Dim("half_size")
Pair = namedtuple("Pair", ["left", "right"])
_register_namedtuple(Pair, serialized_type_name="tests.Pair")


class Two(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, y):
        return self.function(x, y)


class After(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first, self.second, self.function = nn.Linear(8, 32), nn.Linear(32, 8), function

    def forward(self, x):
        return self.function(self.second(self.first(x).relu()))


def mean_over_length(y):
    return y.sum(1) / y.shape[1]


def total(x, y):
    return x.sum() + y.sum() + 100


def branching(x, y):
    rows, columns = x.shape
    is_odd = torch.sym_max(rows // 2, 1) % 2 == 0 and (rows / 3) ** 0.5 > 1
    return total(x, y) * (2 if is_odd and rows * columns != len(y) + 5 and columns < 7 else 3)


def selecting(x, y):
    chosen = x[x > -9]
    torch._check(chosen.shape[0] <= 6 * y.shape[0])
    return total(chosen, y)


def answer(model, *arguments):
    try:
        return model(*arguments)
    except (AssertionError, RuntimeError, ZeroDivisionError, torch.jit.Error):
        return None


@pytest.mark.parametrize(
    ("function", "shapes", "axes", "options"),
    [
        (total, [(4, 3), (2,)], [{0: AUTO}, None], {}),
        (total, [(4, 4), (4,)], [{0: SIZE, 1: SIZE}, {0: SIZE}], {}),
        (total, [(4, 3), (7,)], [{0: SIZE}, {0: 2 * SIZE - 1}], {}),
        (total, [(4, 3), (5,)], [{0: 2 * ROOT}, {0: 2 * ROOT + 1}], {}),
        (total, [(4, 3), (6,)], [{0: 2 * ROOT}, {0: 3 * ROOT}], {}),
        (total, [(4, 3), (5,)], [{0: Dim("few", max=4), 1: Dim("many", min=3)}, {0: AUTO}], {}),
        (lambda x, y: x.flatten() + y, [(2, 3), (6,)], [{0: AUTO, 1: AUTO}, {0: AUTO}], {}),
        (branching, [(4, 3), (5,)], [{0: AUTO, 1: AUTO}, {0: AUTO}], {}),
        (
            lambda x, y: total(x, y) * (2 if x.shape[0] % y.shape[0] else 3),
            [(4, 3), (2,)],
            [{0: AUTO, 1: AUTO}, {0: AUTO}],
            {"strict": True},
        ),
        (selecting, [(4, 3), (5,)], [{0: AUTO, 1: AUTO}, {0: AUTO}], {}),
    ],
    ids=[
        "fixed",
        "equal",
        "derived",
        "hidden",
        "ratio",
        "ranges",
        "product",
        "guards",
        "strict",
        "assert",
    ],
)
def test_a_result_refuses_what_pytorch_refuses(press, function, shapes, axes, options):
    example = tuple(torch.randn(shape) for shape in shapes)
    press.save_program(export(Two(function), example, dynamic_shapes=axes, **options))
    with open(press.folder / "model.pt", "rb") as file:
        original = torch.export.load(file).module()
    (press.folder / "calls").mkdir()
    for name in "ab":
        save_file(dict(zip("xy", example, strict=True)), press.folder / f"calls/{name}.safetensors")
    result = press.compress([], "--data", "calls", data=False)
    assert "cannot check" not in press.stderr
    refused = []
    for rows, columns, length in itertools.product(range(9), (1, 2, 3, 4, 7), range(9)):
        x, y = torch.randn(rows, columns), torch.randn(length)
        want, got = answer(original, x, y), answer(result, x, y)
        assert (got is None) == (want is None), (x.shape, y.shape)
        assert want is None or torch.allclose(got, want)
        refused.append(want is None)
    assert any(refused) and not all(refused)


@pytest.mark.parametrize("kind", ["cpu", "portable", "fake-quantize"])
def test_every_export_names_the_argument_even_when_compressed_again(press, kind):
    model = After(mean_over_length).eval()
    press.save(model, images(4, 8), "pt2")
    for _ in range(2):
        result = press.compress(INT8, "--export", kind)
        assert "takes only `x` as [any, 4, 8]; --any-size" in press.stderr
        assert_close(result, model, images(4, 8), 25)
        for shape in [(2, 8, 8), (4, 8), (2, 4, 8, 8)]:
            with pytest.raises(torch.jit.Error, match=r"`x` must have the shape \[any, 4, 8\]"):
                result(torch.randn(shape))
        (press.folder / "out.pt").replace(press.folder / "model.pt")


def checked(y):
    torch._check(y.shape[1] % 3 != 0)
    return y


def test_checks_cost_little_and_leave_compression_alone(press):
    model, found = After(checked).eval(), []
    program = export(
        model,
        (torch.randn(2, 4, 8),),
        dynamic_shapes=({0: AUTO, 1: Dim("length", max=9)},),
        prefer_deferred_runtime_asserts_over_guards=True,
    )
    press.save(model, images(4, 8), "pt2").save_program(program)
    pruning = {"algorithm": "filter_pruning", "params": {"prune_first_conv": True}}
    for flags in ([], ["--any-size"]):
        result = press.compress([pruning, INT8], *flags)
        found.append((integer_kernels(result), press.report["after"]["parameters"]))
        assert (answer(result, torch.randn(2, 6, 8)) is None) == (not flags)
        assert (answer(result, torch.randn(2, 10, 8)) is None) == (not flags)
        assert checks_of_sizes(result) <= (0 if flags else 5)
    assert found[0] == found[1]
    assert found[0][0] == 2 and found[0][1] < press.report["before"]["parameters"]


@pytest.mark.parametrize("is_compressed", [False, True])
def test_any_size_admits_other_data(press, is_compressed):
    model = After(torch.tanh).eval()
    press.save(model, images(4, 8), "pt2")
    if is_compressed:
        press.compress([])
        (press.folder / "out.pt").replace(press.folder / "model.pt")
    save_file({"x": torch.randn(16, 6, 8)}, press.folder / "data.safetensors")
    for command in (
        ["compress", "model.pt", "--data", "data.safetensors", "-o", "out.pt"],
        ["inspect", "model.pt", "--data", "data.safetensors"],
        ["eval", "model.pt", "--val", "data.safetensors", "--against", "model.pt"],
        ["bench", "model.pt", "--data", "data.safetensors"],
    ):
        press.run(*command, status=1)
        assert "`x` must have the shape [any, 4, 8]" in press.stderr
        assert "--any-size" in press.stderr
        press.run(*command, "--any-size")
        assert "fixed" not in press.stderr
    assert_close(torch.jit.load(press.folder / "out.pt"), model, images(9, 8), 25)


@pytest.mark.parametrize("flags", [([], ["--any-size"]), (["--any-size"], [])])
def test_a_sweep_remembers_any_size(press, flags):
    press.save(After(torch.tanh).eval(), images(8), "pt2", samples=8)
    plan = {"base": {"compression": INT8}, "vary": {"compression.weights.bits": [8]}}
    (press.folder / "plan.json").write_text(json.dumps(plan))
    data = ["--data", "data.safetensors", "--val", "data.safetensors"]
    command = ["sweep", "model.pt", "--plan", "plan.json", *data, "-o", "sweep"]
    press.run(*command, *flags[0])
    press.run(*command, *flags[1], status=1)
    assert "another --any-size" in press.stderr


@pytest.mark.parametrize(
    "batch", [None, Dim("batch", max=7), Dim("batch", max=12), Dim("batch", min=3)]
)
def test_data_is_cut_into_batches_that_the_model_takes(press, batch):
    # Small inputs stay within the ranges that so few samples give.
    model, x = After(torch.tanh).eval(), 0.5 * torch.randn(5, 8)
    program = export(model, (x,), dynamic_shapes=(batch and {0: batch},))
    press.save(model, images(8), samples=67).save_program(program)
    training = ["--train", "data.safetensors", "--val", "data.safetensors", "--epochs", 1]
    assert decibels(press.compress(INT8, *training)(x), model(x)) > 25
    (press.folder / "out.pt").replace(press.folder / "model.pt")
    assert decibels(press.compress([], data=False)(x), model(x)) > 25


class Nested(nn.Module):
    def forward(self, *args, count, **kwargs):
        pair, extra = args[0], kwargs["extra"]["items"][1]
        is_small = pair.right.shape[0] % 3 == 1 and extra.shape[0] != count + 1
        return pair.left.sum() + pair.right.sum() + extra.sum() * (count if is_small else 0)


def test_guards_reach_into_nested_arguments(press):
    def call(right=4, extra=5, count=2):
        items = [torch.ones(2), torch.ones(extra)]
        return Pair(torch.ones(2), torch.ones(right)), count, {"items": items}

    pair, count, extra = call()
    axes = {"args": (Pair(None, {0: AUTO}),), "count": AUTO}
    axes["kwargs"] = {"extra": {"items": [None, {0: AUTO}]}}
    keywords = {"count": count, "extra": extra}
    press.save_program(export(Nested(), (pair,), keywords, dynamic_shapes=axes))
    result = press.compress([], "--arg", "count=2", data=False)
    assert result(*call(7, 6, 3)) == 27
    with pytest.raises(torch.jit.Error, match=r"args_0\.1\.size\(0\) % 3"):
        result(*call(right=5))
    with pytest.raises(torch.jit.Error, match=r"extra\.items\.1\.size\(0\) != .*count"):
        result(*call(count=4))


def with_statistics(*layers):
    model = nn.Sequential(*layers)
    for norm in (layer for layer in layers if isinstance(layer, nn.BatchNorm1d)):
        norm.running_mean.normal_()
        norm.running_var.uniform_(0.1, 3)
    return model.eval()


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.scale = nn.Linear(8, 8), nn.Parameter(torch.randn(1, 1, 8))

    def forward(self, x):
        return self.layer(x) * self.scale


class ByRank(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Conv1d(8, 8, 1)

    def forward(self, x):
        y = self.layer(x).relu()
        return y + 1 if y.dim() == 3 else y - 1


RANKED = {
    "linear": (lambda: with_statistics(nn.Linear(8, 8), nn.BatchNorm1d(8)), (8,), (2, 8, 8)),
    "convolution": (lambda: with_statistics(nn.Conv1d(8, 8, 1), nn.BatchNorm1d(8)), (8, 8), (8, 8)),
    "inner": (
        lambda: with_statistics(nn.Flatten(1, 2), nn.Linear(8, 8), nn.BatchNorm1d(8)),
        (2, 4),
        (2, 2, 4, 8),
    ),
    "broadcast": (Scaled, (3, 8), (2, 8)),
    "branch": (ByRank, (8, 8), (8, 8)),
}


@pytest.mark.parametrize(
    ("case", "form"),
    [(case, "scripted") for case in RANKED]
    + [(case, "traced") for case in RANKED if case != "branch"],
)
def test_a_rewrite_for_one_rank_is_checked(press, case, form):
    build, shape, other = RANKED[case]
    model, x = build().eval(), torch.randn(other)
    press.save(model, images(*shape), form)
    want = model(x)
    for _ in range(2):
        result = press.compress([], "--any-size")
        assert_close(result, model, images(*shape), 80)
        assert "aten::batch_norm" not in operators(result)
        try:
            assert decibels(result(x), want) > 80
        except torch.jit.Error as error:
            assert "axes, as the model was compressed" in str(error)
        (press.folder / "out.pt").replace(press.folder / "model.pt")


def test_one_check_of_the_rank_serves_a_whole_network(press):
    blocks = [(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU()) for _ in range(4)]
    result = press.save(with_statistics(*sum(blocks, ())), images(8)).compress(INT8)
    assert (checks_of_sizes(result), integer_kernels(result)) == (1, 4)


class OwnKernel(nn.Module):
    def forward(self, x):
        return nn.functional.conv1d(x, x[:1], padding="same")


def test_padding_follows_a_kernel_that_is_computed(press):
    result = press.save(OwnKernel().eval(), images(2, 5), "scripted").compress([])
    assert_close(result, OwnKernel(), images(2, 9), 80)
