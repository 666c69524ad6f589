"""The manual's fenced examples run, and its links lead somewhere. Rust's are doctests."""

import os
import re
import subprocess
from pathlib import Path

import pytest
import torch
from checks import images
from conftest import BINARY
from safetensors.torch import save_file
from torch import nn

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def as_anchor(title):
    return re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page(press, monkeypatch, page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in map(as_anchor, titles), anchor

    layers = [nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.ReLU(), nn.Flatten()]
    model, x = nn.Sequential(*layers, nn.Linear(128, 4)).eval(), torch.randn(16, 3, 6, 6)
    press.save(model, images(3, 6, 6)).plan_flags({"algorithm": "quantization"}, False, {})
    monkeypatch.chdir(press.folder)
    for name in ("calibration", "validation", "train"):
        save_file({"x": x, "labels": model(x).argmax(1)}, f"{name}.safetensors")
    Path("tchpress").symlink_to(Path(BINARY))
    monkeypatch.setenv("PATH", f"{press.folder}:{os.environ['PATH']}")
    names = {"torch": torch, "model": model, "example": x, "images": x, "labels": torch.zeros(16)}
    for language, code in re.findall(r"```(\w*)\n(.*?)```", page.read_text(), re.S):
        if language == "sh":
            done = subprocess.run(["bash", "-ec", code], text=True, capture_output=True)
            assert done.returncode == 0 and "failed" not in done.stderr, done.stderr
        elif language == "json" and '"base"' in code:
            Path("plan.json").write_text(code)
        elif language == "json":
            Path("example.json").write_text(code)
            press.run("config", "example.json")
        elif language == "python":
            exec(code, names)
        else:
            assert language == "rust"
