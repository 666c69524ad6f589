"""`--device cuda`. The binary gets the stand-in for CUDA, unless `scripts/test_cuda` runs these."""

import json

import pytest
import torch
from checks import INT8, TRAIN, Wired, assert_close, correlated, decibels, images, integer_kernels
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from zoo import CASES

EXPORTS = ["cpu", "cuda", "portable", "fake-quantize"]


def convolutions():
    layers = [nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(256, 8)).eval()


@pytest.mark.parametrize("name", CASES)
def test_awkward_models(gpu, name):
    """Each form gets a turn, and with it each export."""
    case = CASES[name]
    turn = list(CASES).index(name)
    model = case.build().eval()
    gpu.save(model, case.sample, case.forms[turn % len(case.forms)])
    assert_close(gpu.compress(INT8, "--export", EXPORTS[turn % 4]), model, case.sample, 20)


@pytest.mark.parametrize("export", ["cpu", "portable"])
def test_a_copy_is_verified_without_tf32(gpu, export):
    model = convolutions()
    result = gpu.save(model, images(3, 8, 8)).compress([], "--export", export)
    assert_close(result, model, images(3, 8, 8), 80)
    assert gpu.report["verification"]["floor_db"] == 80


@pytest.mark.parametrize(("export", "device"), [("cpu", "cpu"), ("portable", "cuda:0")])
def test_both_files_are_timed_where_the_result_runs(gpu, export, device):
    gpu.save(convolutions(), images(3, 8, 8)).compress(INT8, "--export", export)
    assert [gpu.report[file]["device"] for file in ("before", "after")] == [device] * 2


@pytest.mark.parametrize("export", ["cpu", "cuda"])
@pytest.mark.parametrize("compression", [[], INT8])
def test_dropout_in_eval_mode(gpu, export, compression):
    def wiring(m, x):
        return m.b(nn.functional.dropout(m.a(x), 0.5, training=True))

    model = Wired(wiring, a=nn.Linear(32, 32), b=nn.Linear(32, 8)).eval()
    result = gpu.save(model, correlated).compress(compression, "--export", export)
    x = correlated(4)
    assert not result(x).equal(result(x))


class PackedSequences(nn.Module):
    """Its lengths must lie on the CPU, and then meet its output again."""

    def __init__(self):
        super().__init__()
        self.embed, self.rnn = nn.Embedding(20, 8), nn.GRU(8, 8, 2, batch_first=True, dropout=0.2)
        self.out = nn.Linear(8, 4)

    def forward(self, x):
        lengths = (x > 4).sum(1).clamp_min(1).cpu()
        packed = pack_padded_sequence(self.embed(x), lengths, True, enforce_sorted=False)
        states, lengths = pad_packed_sequence(self.rnn(packed)[0], True)
        return self.out(states.sum(1) / lengths.to(x.device)[:, None])


def tokens(count):
    return torch.randint(20, (count, 6))


@pytest.mark.parametrize("form", ["traced", "scripted"])
def test_lengths_of_packed_sequences_stay_on_the_cpu(gpu, form):
    model = PackedSequences().eval()
    result = gpu.save(model, tokens, form).compress([], "--export", "portable")
    assert_close(result, model, lambda _: tokens(2), 80)


@pytest.mark.parametrize(
    "compression", [INT8, {"algorithm": "weight_quantization", "bits": 4, "sensitive_share": 0.5}]
)
def test_recurrent_layers_train_and_give_gradients(gpu, compression):
    case = CASES["recurrent"]
    model = case.build().eval()
    result = gpu.save(model, case.sample).compress(compression, *TRAIN, "--epochs", 1)
    assert_close(result, model, case.sample, 15)


@pytest.mark.parametrize("export", EXPORTS)
def test_own_exports_are_scored_and_compressed_again(gpu, export):
    case = CASES["attention"]
    model = case.build().eval()
    gpu.save(model, case.sample).compress(INT8, "--export", export)
    expected = gpu.report["evaluation"]["snr_db"]
    (gpu.folder / "out.pt").rename(gpu.folder / "first.pt")
    flags = ["--val", "data.safetensors", "--against", "model.pt", "--json"]
    assert json.loads(gpu.run("eval", "first.pt", *flags))["snr_db"] == pytest.approx(expected, 0.1)
    assert ("runs on the CPU" in gpu.stderr) == (export == "cpu")

    result = gpu.compress(INT8, model="first.pt")
    assert_close(result, model, case.sample, 20)
    assert integer_kernels(result) > 0


SPARSE = {"algorithm": "magnitude_sparsity", "params": {"sparsity_target": 0.5}}


@pytest.mark.parametrize("compression", [INT8, [SPARSE, INT8]])
def test_a_training_step_makes_the_host_wait_only_for_its_loss(standin, compression):
    standin.save(convolutions(), images(3, 8, 8))

    def save_labelled(name, count):
        data = {"x": images(3, 8, 8)(count), "labels": torch.randint(8, (count,))}
        save_file(data, standin.folder / name)

    save_labelled("val.safetensors", 16)
    waits = []
    for steps in (4, 24):
        save_labelled("train.safetensors", 8 * steps)
        flags = ["--train", "train.safetensors", "--val", "val.safetensors", "--batch-size", 8]
        standin.compress(compression, *flags, "--epochs", 1)
        waits.append(standin.counts()["waits"])
    assert (waits[1] - waits[0]) / 20 <= 2


def test_training_with_everything_resumes_and_runs_on_the_cpu(gpu):
    model = convolutions()
    pruning = {"algorithm": "filter_pruning", "params": {"pruning_target": 0.25}}
    everything = [pruning, SPARSE, {"algorithm": "weight_clustering"}, INT8]
    flags = [*TRAIN, "--epochs", 2, "--batch-size", 16, "--checkpoint", "saved"]
    first = gpu.save(model, images(3, 8, 8)).compress(everything, *flags)
    again = gpu.compress(everything, *flags)
    assert "resuming" in gpu.stderr
    x = images(3, 8, 8)(4)
    assert decibels(again(x), first(x)) > 30


def test_everything_happens_on_the_gpu_that_is_named(standin):
    standin.variables["STANDIN_DEVICES"] = "2"
    case = CASES["attention"]
    standin.save(case.build().eval(), case.sample)
    standin.compress(INT8, *TRAIN, "--export", "cuda", "--device", "cuda:1")
    assert standin.counts()["cuda:1"] > 0 == standin.counts()["cuda:0"]


def test_outputs_on_two_devices_are_distilled(gpu):
    def wiring(m, x):
        y = m.first(x)
        return m.second(y), y.cpu()

    model = Wired(wiring, first=nn.Linear(32, 32), second=nn.Linear(32, 8)).eval()
    result = gpu.save(model, correlated).compress(INT8, *TRAIN, "--epochs", 1)
    assert_close(result, model, correlated, 20)
