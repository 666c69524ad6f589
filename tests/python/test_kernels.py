"""What lowering does for speed must change no answer."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from checks import INT8, Wired, assert_close, decibels, images, integer_kernels, operators
from safetensors.torch import save_file
from torch import nn

MIXED = {**INT8, "preset": "mixed", "initializer": {"range": {"type": "min_max"}}}


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv1d(8, 8, 5, padding=4, dilation=2), (8, 12)),
        (lambda: nn.Conv2d(8, 8, (3, 5), 2, (1, 2), groups=8, bias=False), (8, 9, 9)),
        (lambda: nn.Conv3d(8, 8, 3, padding=(0, 1, 2), groups=2), (8, 6, 4, 4)),
        (lambda: nn.Linear(8, 8), (3, 8)),
    ],
)
@pytest.mark.parametrize("activation", [nn.Identity, nn.ReLU6, nn.Hardtanh, nn.SiLU])
def test_no_kernel_sees_a_zero_point(press, layer, shape, activation):
    def sample(count):
        return torch.rand(count, *shape) * 4 - 1

    model = nn.Sequential(layer(), activation(), layer()).eval()
    result = press.save(model, sample).compress(MIXED)
    kernels = [node for node in result.graph.nodes() if node.kind().startswith("onednn::q")]
    assert [node.inputsAt(2).toIValue() for node in kernels] == [0, 0]
    assert_close(result, model, sample, 28)


@pytest.mark.parametrize(
    ("layer", "kernels"),
    [
        (lambda: nn.Conv2d(12, 12, 3, groups=3), 1),
        (lambda: nn.Conv2d(12, 12, 3, groups=4), 0),
        (lambda: nn.Conv2d(12, 24, 3, groups=12), 0),
    ],
)
def test_groups_without_a_fast_kernel_compute_in_float(press, layer, kernels):
    assert integer_kernels(press.save(layer().eval(), images(12, 6, 6)).compress(INT8)) == kernels
    (report,) = press.report["layers"]
    assert ("slower than float" in report["decisions"][0]["reason"]) == (kernels == 0)


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("layer", "shape", "kernel_stride"),
    [
        (lambda: nn.Conv2d(24, 64, 1, 2), (24, 14, 14), [1, 1]),
        (lambda: nn.Conv2d(392, 64, 1, (1, 3)), (392, 8, 11), [1, 1]),
        (lambda: nn.Conv2d(40, 64, 1, 2, padding=1), (40, 14, 14), [1, 1]),
        (lambda: nn.Conv1d(24, 64, 1, 2), (24, 200), [1, 1]),
        (lambda: nn.Conv3d(24, 64, 1, 2), (24, 4, 8, 8), [1, 1, 1]),
        (lambda: nn.Conv2d(32, 64, 1, 2), (32, 14, 14), [2, 2]),
        (lambda: nn.Conv2d(24, 64, 3, 2), (24, 14, 14), [2, 2]),
    ],
)
def test_strided_convolutions_answer_alike_at_every_call(
    press, two_threads, layer, shape, kernel_stride
):
    def sample(count):
        return torch.rand(count, *shape) * 4 - 1

    model, x = layer().eval(), sample(4)
    result = press.save(model, sample).compress(MIXED)
    (kernel,) = (node for node in result.graph.nodes() if node.kind().startswith("onednn::q"))
    assert [size.toIValue() for size in kernel.inputsAt(7).node().inputs()] == kernel_stride
    assert_close(result, model, sample, 30)
    first = result(x)
    assert all(torch.equal(result(x), first) for _ in range(40))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(width, width, bias=at > 0) for at in range(3))
        self.last = nn.Linear(width, width)

    def forward(self, x):
        mixed = nn.functional.scaled_dot_product_attention(*(head(x) for head in self.heads))
        return nn.functional.gelu(self.last(mixed + x)) + x


def test_queries_keys_and_values_share_a_kernel(press):
    model = Block(32).eval()
    result = press.save(model, images(5, 32)).compress(MIXED)
    assert integer_kernels(result) == 2
    assert all(layer["kernel"].startswith("onednn::q") for layer in press.report["layers"])
    assert_close(result, model, images(5, 32), 30)


@pytest.mark.parametrize("has_avx512", [False, True])
def test_large_linear_layers_are_right_on_either_kind_of_cpu(press, has_avx512):
    model = Block(384).eval()
    found = operators(press.save(model, images(5, 384)).compress(MIXED))
    assert found["mkldnn::_is_mkldnn_bf16_supported"] == 2
    (press.folder / "out.pt").replace(press.folder / "model.pt")
    question, answer = rb"ops\.mkldnn\._is_mkldnn_bf16_supported\(\)", str(has_avx512).encode()
    press.edit_archive(
        lambda name, text: re.sub(question, answer, text) if name.endswith(".py") else text
    )
    result = torch.jit.load(press.folder / "model.pt")
    assert "mkldnn::_is_mkldnn_bf16_supported" not in operators(result)
    for shape in [(5, 384), (1, 384), (2, 3, 384)]:
        assert_close(result, model, images(*shape), 30)


class Reuse(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.gate = nn.Conv2d(4, 8, 3), nn.Conv2d(8, 8, 1)
        self.last = nn.Conv2d(8, 8, 3, padding=1)

    def forward(self, x):
        y = self.first(x.relu())
        view, gated = y.flatten(2), y.relu() * self.gate(y.mean((2, 3), True)).sigmoid()
        return (self.last(gated) + y).relu(), view, x + 1


@pytest.mark.parametrize(("compression", "least_db"), [([], 80), (MIXED, 25)])
def test_only_what_nothing_reads_again_is_overwritten(press, compression, least_db):
    model, x = Reuse().eval(), torch.randn(3, 4, 6, 6)
    result, kept = press.save(model, images(4, 6, 6)).compress(compression), x.clone()
    assert operators(result)["aten::relu_"] == 1
    assert decibels(result(x), model(kept)) > least_db
    assert torch.equal(x, kept)
    assert all(output.is_contiguous() for output in result(x))


def test_one_loaded_model_serves_four_threads(press):
    result = press.save(Reuse().eval(), images(4, 6, 6)).compress(MIXED)
    calls = [torch.randn(1 + at % 3, 4, 6, 6) for at in range(64)]
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(result, calls))
    for x, answer in zip(calls, answers, strict=True):
        torch.testing.assert_close(answer, result(x), atol=0, rtol=0)


class Pair(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.query, self.candidate, self.last = layer(), layer(), layer()

    def forward(self, x, y):
        return self.last((self.query(x) + self.candidate(y).relu()).relu())


@pytest.mark.parametrize(
    ("layer", "shape"), [(lambda: nn.Linear(8, 8), (8,)), (lambda: nn.Conv2d(8, 8, 1), (8, 3, 3))]
)
def test_one_argument_still_broadcasts_against_another(press, layer, shape):
    model, x, y = Pair(layer).eval(), torch.randn(32, *shape), torch.randn(32, *shape)
    torch.jit.script(model).save(press.folder / "model.pt")
    save_file({"x": x, "y": y}, press.folder / "data.safetensors")
    result = press.compress(MIXED)
    for call in [(x[:1], y), (x, y[:1])]:
        assert decibels(result(*call), model(*call)) > 20


@pytest.mark.parametrize("width", [8, 384])
def test_an_empty_input_keeps_its_rank(press, width):
    result = press.save(nn.Linear(width, 4).eval(), images(5, width)).compress(MIXED)
    assert result(torch.zeros(2, 0, width)).shape == (2, 0, 4)


class SequenceFirst(nn.Linear):
    def forward(self, x):
        return x + super().forward(x.transpose(0, 1).contiguous()).transpose(0, 1)


def test_working_in_place_keeps_the_layout(press):
    result = press.save(SequenceFirst(8, 8).eval(), images(5, 8)).compress([])
    assert result(torch.randn(3, 5, 8)).is_contiguous()


def test_a_shared_layer_keeps_each_of_its_norms(press):
    norms = {"first": nn.BatchNorm2d(8), "second": nn.BatchNorm2d(8)}
    norms["second"].weight.uniform_(0.2, 2)
    model = Wired(
        lambda m, x: m.second(m.shared(m.first(m.shared(x)).relu())),
        shared=nn.Conv2d(8, 8, 1),
        **norms,
    ).eval()
    x = torch.randn(4, 8, 5, 5)
    result = press.save(model, images(8, 5, 5)).compress(MIXED)
    assert integer_kernels(result) == 2 and decibels(result(x), model(x)) > 30


@pytest.mark.parametrize("width", [128, 384])
@pytest.mark.parametrize("activation", [nn.ReLU, nn.SiLU])
def test_on_arm_linear_kernels_write_floats(press, width, activation):
    model = nn.Sequential(nn.Linear(width, width), activation(), nn.Linear(width, 8)).eval()
    on_x86 = press.save(model, images(width)).compress(MIXED)
    (press.folder / "out.pt").replace(press.folder / "model.pt")
    question = rb"ops\.mkldnn\._is_mkldnn_acl_supported\(\)"
    press.edit_archive(
        lambda name, text: re.sub(question, b"True", text) if name.endswith(".py") else text
    )
    on_arm = torch.jit.load(press.folder / "model.pt")
    assert "aten::div_" in operators(on_arm)
    assert_close(on_arm, on_x86, images(width), 45)
