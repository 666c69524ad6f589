"""Two ranks under mpirun, beside one process."""

import json
import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch
from checks import INT8, TRAIN, decibels, images
from conftest import BINARY
from safetensors.torch import load_file, save_file
from torch import nn

pytestmark = pytest.mark.skipif(not shutil.which("mpicc"), reason="Open MPI is not installed")

ROOT = ["--allow-run-as-root"] if os.geteuid() == 0 else []
MPIRUN = [
    "mpirun",
    *ROOT,
    "--oversubscribe",
    "--bind-to",
    "none",
    "--mca",
    "btl",
    "self,vader",
    "-n",
    "2",
]
SPARSE = {"algorithm": "magnitude_sparsity", "params": {"end_step": 4, "frequency": 2}}
SGD = {"type": "SGD", "base_lr": 0.02}


def together(press, *flags):
    command = [*MPIRUN, BINARY, *map(str, flags)]
    options = {"cwd": press.folder, "env": os.environ | press.variables, "timeout": 120}
    return subprocess.run(command, text=True, capture_output=True, **options)


def training(press, compression, epochs, **root):
    plan = press.plan_flags(compression, True, {"optimizer": SGD, **root})
    return ["compress", "model.pt", *plan, *TRAIN, "--epochs", epochs, "--batch-size", 15]


@pytest.fixture
def model(press):
    model = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Tanh(), nn.Linear(32, 4)).eval()
    press.save(model, images(8))
    x = torch.randn(64, 8)
    save_file({"x": x, "labels": x[:, :4].argmax(1)}, press.folder / "data.safetensors")
    return model


@pytest.mark.parametrize("compression", [[SPARSE], [SPARSE, INT8]])
def test_two_ranks_train_as_one_process_does(press, model, compression):
    flags = training(press, compression, 2, freeze_batch_norm=True)
    press.run(*flags, "-o", "one.pt", "--checkpoint", "one")
    done = together(press, *flags, "-o", "two.pt", "--checkpoint", "two")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Wrote") == 1
    one, two = (
        load_file(press.folder / name / "checkpoint.safetensors") for name in ("one", "two")
    )
    for name in (name for name in one if not name.startswith("moment")):
        torch.testing.assert_close(two[name], one[name], atol=1e-4, rtol=1e-4, msg=name)
    assert torch.equal(two["model/1/running_mean"], model[1].running_mean)
    assert (two["model/3/bias"] - model[3].bias).abs().max() > 1e-3
    x, (one, two) = (
        torch.randn(16, 8),
        (torch.jit.load(press.folder / f"{name}.pt") for name in ("one", "two")),
    )
    assert decibels(two(x), one(x)) > 35


def test_ranks_keep_the_same_masks_ranges_and_statistics(press, model):
    done = together(press, *training(press, [SPARSE, INT8], 2), "-o", "out.pt", "-v")
    first, second = (
        re.findall(f"rank {rank} has the variables (.*)", done.stderr) for rank in (0, 1)
    )
    assert first == second
    assert len(set(first)) == 3


def test_a_rank_that_dies_ends_the_job_which_then_resumes(press, model):
    flags = [*training(press, [SPARSE], 60), "-q"]
    assert together(press, *flags, "-o", "whole.pt").returncode == 0
    flags += ["-o", "out.pt", "--checkpoint", "run"]
    with subprocess.Popen([*MPIRUN, BINARY, *map(str, flags)], cwd=press.folder) as job:
        while job.poll() is None and not (press.folder / "run/checkpoint.safetensors").exists():
            time.sleep(0.001)
        ranks = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()
        os.kill(int(ranks[1]), signal.SIGKILL)
        assert job.wait(60) != 0
    assert not (press.folder / "out.pt").exists()
    assert together(press, *flags).returncode == 0
    x, (whole, resumed) = (
        torch.randn(16, 8),
        (torch.jit.load(press.folder / name) for name in ("whole.pt", "out.pt")),
    )
    assert torch.equal(resumed(x), whole(x))


def test_an_error_on_one_rank_ends_the_job(press, model):
    done = together(press, *training(press, [], 1), "-o", "nowhere/out.pt")
    assert done.returncode != 0
    assert "its folder does not exist" in done.stderr


def test_ranks_share_out_a_sweep(press, model):
    plan = {"base": "int8-fast", "vary": {"quantization.weights.bits": [4, 6, 8]}}
    (press.folder / "plan.json").write_text(json.dumps(plan))
    data = ["--data", "data.safetensors", "--val", "data.safetensors"]
    done = together(press, "sweep", "model.pt", "--plan", "plan.json", *data, "-o", "sweep", "-v")
    assert sorted(re.findall(r"point (\d) of 3", done.stderr)) == ["1", "2", "3"]
    points = json.loads((press.folder / "sweep/results.json").read_text())["points"]
    assert [point["error"] for point in points] == [None] * 3


def test_each_rank_takes_its_own_gpu(standin, model):
    standin.variables["STANDIN_DEVICES"] = "2"
    done = together(standin, *training(standin, INT8, 1), "--device", "cuda", "-o", "out.pt")
    assert done.returncode == 0, done.stderr
    assert min(standin.counts()[gpu] for gpu in ("cuda:0", "cuda:1")) > 100
