"""models.py FOLDER writes the models that `tests/cuda.rs` moves between devices."""

import sys
import warnings
from pathlib import Path

import torch
from torch import nn


class Wanderer(nn.Module):
    """Its results are on the input's device, on that device, and on the CPU."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(32, 32), nn.Linear(32, 8)
        self.register_buffer("temperature", torch.tensor(0.5))

    def forward(self, x):
        hidden = self.first(x + torch.arange(x.size(1)) / 32).relu()
        y = self.second(hidden) * torch.ones(8).to(x.device)
        return y, self.temperature.exp(), (y + 1).to("cpu") + torch.arange(8)


warnings.simplefilter("ignore")
torch.manual_seed(0)
folder, model, example = Path(sys.argv[1]), Wanderer().eval(), (torch.randn(2, 32),)
torch.jit.script(model).save(folder / "scripted")
torch.jit.trace(model, example).save(folder / "traced")
program = torch.export.export(model, example, dynamic_shapes=({0: torch.export.Dim.AUTO},))
torch.export.save(program, folder / "exported.pt2")
