"""Large graphs, odd names, and runs that cannot finish."""

import resource
import signal
import subprocess

import pytest
import torch
from checks import INT8, assert_close, decibels, images, integer_kernels
from conftest import BINARY
from safetensors.torch import save_file
from torch import nn

NAMES = ['say "hi"', "two\nlines", "class", "层", "a'b\\", "<b>\x1b[31m", "=1+1,"]
# libtorch cannot load its own files with odder names than these.
MODULES = ["a b", "<i>=1,"]


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleDict({name: nn.Linear(4, 4) for name in MODULES})

    def forward(self, x):
        y = sum(part(x[NAMES[0]]) for part in self.parts.values())
        return {name: y + at for at, name in enumerate(NAMES)}


@pytest.mark.parametrize("form", ["traced", "pt2"])
def test_names_stay_text(press, form):
    def sample(count):
        return {NAMES[0]: torch.randn(count, 4)}

    model = Named().eval()
    result = press.save(model, sample, form).compress(INT8, "--output", NAMES[5])
    assert_close(result, model, sample, 25)
    assert [layer["name"] for layer in press.report["layers"]] == [
        f"Named/{'ModuleDict' if form == 'traced' else 'Module'}[parts]/Linear[{name}]/linear_0"
        for name in MODULES
    ]
    text = press.run(
        "eval", "out.pt", "--val", "data.safetensors", "--against", "out.pt", "--output", NAMES[5]
    )
    assert "\x1b" not in text + press.stderr


class Chain(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        x = self.first(x)
        for _ in range(10_000):
            x = x.flip(1).neg()
        return self.last(x)


def test_a_chain_of_20000_nodes(press):
    model, x = Chain().eval(), torch.randn(8, 8)
    torch.jit.trace(model, torch.randn(2, 8), check_trace=False).save(press.folder / "model.pt")
    save_file({"x": x}, press.folder / "data.safetensors")
    result = press.compress(INT8)
    assert integer_kernels(result) == 2
    assert decibels(result(x), model(x)) > 25


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_write_that_stops_halfway_leaves_nothing(press, is_killed):
    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL if is_killed else signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    press.save(nn.Linear(64, 64).eval(), images(64)).compress([])
    before = {path: path.read_bytes() for path in press.folder.iterdir()}
    command = [BINARY, "compress", "model.pt", "--data", "data.safetensors", "-o", "out.pt"]
    done = subprocess.run(command, cwd=press.folder, preexec_fn=limit_files, capture_output=True)
    assert done.returncode == (-signal.SIGXFSZ if is_killed else 1)
    assert is_killed or b"out.pt: it cannot be written" in done.stderr
    assert {path: path.read_bytes() for path in press.folder.iterdir()} == before


def test_a_config_however_it_was_saved(press):
    clean = press.run("config", "int8")
    messy = "// ours\n" + clean.replace("\n}", ",\n\n/* end */}").replace("\n", "\r\n")
    for encoding in ("utf-8-sig", "utf-16"):
        (press.folder / "messy.json").write_bytes(messy.encode(encoding))
        assert press.run("config", "messy.json") == clean
    (press.folder / "deep.json").write_text("[" * 100_000)
    press.run("config", "deep.json", status=1)
    assert "levels of nesting" in press.stderr


def test_a_slip_gets_its_place_and_the_nearest_word(press):
    press.save(nn.Sequential(nn.Linear(2, 2)).eval(), images(2))
    section = {**INT8, "weights": {"ignored_scopes": ["Sequential/Liner[0]/linear_0"]}}
    message = press.compress([section], status=1)
    assert "compression[0].weights.ignored_scopes[0]: the scope" in message
    assert "did you mean `Sequential/Linear[0]/linear_0`" in message
    assert "did you mean `target_device`" in press.compress(INT8, target_devise="CPU", status=1)
    assert "did you mean `algorithm`" in press.compress({"algoritm": "quantization"}, status=1)
