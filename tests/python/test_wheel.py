"""The wheel of the binary under test, installed. `scripts/check_install` tries a release's."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import torch
from checks import correlated
from conftest import BINARY, ROOT, Press
from torch import nn

LOAD = "import tchpress; tchpress.load_kernels()"
RUN_NATIVE = f"""{LOAD}
import torch
assert tchpress.kernels_path().is_file()
model, x = torch.jit.load("out.pt"), torch.load("x.pt")
assert "tchpress::" in str(model.inlined_graph)
torch.save(model(x), "y.pt")
"""


def run(*command: str | Path, status: int = 0) -> subprocess.CompletedProcess[str]:
    done = subprocess.run(command, env={}, text=True, capture_output=True, timeout=120)
    assert done.returncode == status, done.stderr
    return done


def install(folder: Path) -> Path:
    """Into a new environment that has nothing else. Gives its site-packages."""
    build = [ROOT / "scripts/wheel", "--from", Path(BINARY).parent, folder]
    wheel = subprocess.check_output(build, text=True).strip()
    assert "-py3-none-manylinux_" in wheel
    venv.create(folder, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    subprocess.run([*pip, "install", "--quiet", "--no-index", "--no-deps", wheel], check=True)
    return next(folder.glob("lib/*/site-packages"))


# One test, as each of xdist's workers would build a wheel of its own.
def test_an_installed_wheel(press: Press, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(press.folder)
    packages, commands = install(press.folder / "venv"), press.folder / "venv/bin"
    python, tchpress, export = (
        commands / name for name in ("python", "tchpress", "tchpress-export")
    )
    version = torch.__version__.partition("+")[0]
    metadata = next(packages.glob("tchpress-*/METADATA")).read_text()
    assert f"Requires-Dist: torch=={version}\n" in metadata
    for name in ("tchpress", "libtchpress_kernels.so"):
        links = subprocess.check_output(["readelf", "-d", packages / "tchpress/native" / name])
        assert b"[/" not in links and b":/" not in links

    def assert_refused(reason: str) -> None:
        message = (
            f"tchpress needs torch {version}, and {reason}; run `pip install torch=={version}`\n"
        )
        assert run(tchpress, "--version", status=1).stderr == f"error: {message}"
        assert run(export, "--help", status=1).stderr == f"error: {message}"
        assert run(python, "-c", LOAD, status=1).stderr.endswith(f"ImportError: {message}")

    assert_refused("this Python has none")
    other = press.folder / "other/torch"
    other.mkdir(parents=True)
    (other / "__init__.py").touch()
    (other / "version.py").write_text("__version__ = '2.4.0+cpu'")
    (packages / "other.pth").write_text(str(other.parent))
    assert_refused(f"{other} is 2.4.0+cpu")

    # A torch that fits, with none of the other packages.
    (other / "version.py").write_text(f"__version__ = '{version}+cpu'")
    missing = run(export, "--help", status=1).stderr
    assert missing.count("\n") == 1 and "pip install 'tchpress[export]'" in missing

    # The real one lies in another site-packages.
    (packages / "other.pth").write_text(sysconfig.get_path("platlib"))
    assert "tchpress-export hf:" in run(export, "--help").stdout
    run(tchpress, "--no-such-flag", status=2)
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64)).eval()
    press.save(model, correlated)
    flags = ["--data", "data.safetensors", "--export", "native", "-o", "out.pt"]
    run(tchpress, "compress", "model.pt", *flags)
    x = correlated(8)
    torch.save(x, "x.pt")
    run(python, "-c", RUN_NATIVE)
    assert (torch.load("y.pt") - model(x)).norm() < 0.1 * model(x).norm()
