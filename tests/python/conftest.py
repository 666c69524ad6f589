"""Runs the real binary on models that PyTorch wrote, and loads its results in PyTorch."""

import json
import os
import subprocess
import zipfile
from collections import Counter
from pathlib import Path

import pytest
import torch
from checks import correlated
from safetensors.torch import save_file
from torch import nn
from torch.utils._pytree import tree_map

ROOT = Path(__file__).parents[2]
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"))
STANDIN = TARGET / "cuda-standin"
BINARY = os.environ.get("TCHPRESS", TARGET / "debug" / "tchpress")
# pytest's workers inherit a width from its terminal library, which would wrap the binary's text.
os.environ.pop("COLUMNS", None)


class Press:
    """One model in one folder. Its argument must be called `x`, unless it is the only one."""

    def __init__(self, folder):
        self.folder = folder
        self.variables = {}

    def save(self, model, sample, form="traced", samples=64):
        example = (sample(2),)
        if form in ("pt2", "decomposed"):
            axes = tree_map(lambda _: {0: torch.export.Dim.AUTO}, example)
            program = torch.export.export(model, example, dynamic_shapes=axes)
            self.save_program(program if form == "pt2" else program.run_decompositions())
        elif form == "traced":
            torch.jit.trace(model, example, strict=False).save(self.folder / "model.pt")
        else:
            script = torch.jit.script(model)
            (torch.jit.freeze(script) if form == "frozen" else script).save(
                self.folder / "model.pt"
            )
        x = sample(samples)
        items = x.items() if isinstance(x, dict) else enumerate(x)
        columns = {"x": x} if torch.is_tensor(x) else {f"x.{key}": t for key, t in items}
        save_file(columns, self.folder / "data.safetensors")
        return self

    def save_program(self, program, **options):
        """A file is told by its content, so the name can stay the same."""
        torch.export.save(program, self.folder / "model.pt2", **options)
        (self.folder / "model.pt2").rename(self.folder / "model.pt")

    def edit_archive(self, change):
        """`change` takes the name and the bytes of each file in the model."""
        with zipfile.ZipFile(self.folder / "model.pt") as archive:
            files = {name: archive.read(name) for name in archive.namelist()}
        with zipfile.ZipFile(self.folder / "model.pt", "w") as archive:
            for name, content in files.items():
                archive.writestr(name, change(name, content))

    def run(self, *flags, status=0):
        command = [BINARY, *map(str, flags)]
        options = {"cwd": self.folder, "env": os.environ | self.variables, "timeout": 120}
        done = subprocess.run(command, text=True, capture_output=True, **options)
        assert done.returncode == status, done.stderr
        self.stderr = done.stderr
        return done.stdout

    def plan_flags(self, compression, data, root):
        (self.folder / "config.json").write_text(json.dumps({"compression": compression, **root}))
        return ["--config", "config.json", *(["--data", "data.safetensors"] if data else [])]

    def compress(self, compression, *flags, model="model.pt", data=True, status=0, **root):
        plan = self.plan_flags(compression, data, root)
        outputs = ["-o", "out.pt", "--report", "report.json"]
        self.run("compress", model, *plan, *outputs, *flags, status=status)
        if status:
            return self.stderr
        self.report = json.loads((self.folder / "report.json").read_text())
        return torch.jit.load(self.folder / "out.pt")

    def inspect(self, compression, *flags, model="model.pt", data=True, **root):
        plan = self.plan_flags(compression, data, root)
        return json.loads(self.run("inspect", model, *plan, "--json", *flags))


@pytest.fixture
def press(tmp_path):
    torch.manual_seed(0)
    with torch.no_grad():
        yield Press(tmp_path)


class GpuPress(Press):
    """Runs every command with `--device cuda`."""

    def run(self, *flags, status=0):
        (self.folder / "counts.txt").unlink(missing_ok=True)
        device = [] if "--device" in flags else ["--device", "cuda"]
        return super().run(*flags, *device, status=status)

    def use_standin(self):
        subprocess.run([ROOT / "tests/cuda/standin/build", STANDIN], check=True)
        self.variables |= {"LD_LIBRARY_PATH": str(STANDIN), "STANDIN_COUNTS": "counts.txt"}

    def counts(self):
        """What the stand-in did during the last command."""
        counts = Counter()
        for line in (self.folder / "counts.txt").read_text().splitlines():
            counts[line.split()[0]] += int(line.split()[1])
        return counts


@pytest.fixture
def gpu(press):
    """On a real GPU if `REAL_GPU` is set."""
    on_gpu = GpuPress(press.folder)
    if "REAL_GPU" not in os.environ:
        on_gpu.use_standin()
    return on_gpu


@pytest.fixture
def standin(gpu):
    if "REAL_GPU" in os.environ:
        pytest.skip("it needs what only the stand-in counts or has")
    return gpu


@pytest.fixture
def mlp(press):
    """Trained to tell which of the first inputs is largest; its labels are its own answers."""
    model = nn.Sequential(
        nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8)
    ).eval()
    x, optimizer = correlated(512), torch.optim.Adam(model.parameters(), 0.003)
    for _ in range(100):
        optimizer.zero_grad()
        with torch.enable_grad():
            nn.functional.cross_entropy(model(x), x[:, :8].argmax(1)).backward()
        optimizer.step()
    save_file({"x": x, "labels": model(x).argmax(1)}, press.folder / "labelled.safetensors")
    press.save(model, correlated, samples=512)
    return model
