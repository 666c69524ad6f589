"""A small text encoder with a padding mask, written in the ways that people write one."""

import math

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn

WIDTH, HEADS, LENGTH = 64, 2, 20
HEADS_OF_MODELS = {
    "first": lambda y, mask: y[:, 0],
    "last": lambda y, mask: y[:, -1],
    "mean": lambda y, mask: (y * mask[..., None]).sum(1) / mask.sum(1, keepdim=True),
    "mean of all": lambda y, mask: y.mean(1),
    "tokens": lambda y, mask: y,
}
MASKS = {
    "right": lambda at, lengths: at < lengths,
    "left": lambda at, lengths: at >= at.numel() - lengths,
    "holes": lambda at, lengths: (at + lengths) % 3 == 0,
    "full": lambda at, lengths: at < lengths + at.numel(),
}


def fused_attention(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, mask[:, None, None] > 0)


def added_mask(q, k, v, mask):
    penalty = (1.0 - mask[:, None, None].float()) * torch.finfo(torch.float).min
    return (q @ k.transpose(-1, -2) / math.sqrt(WIDTH // HEADS) + penalty).softmax(-1) @ v


def filled_mask(q, k, v, mask):
    scores = (q * 0.2) @ k.transpose(2, 3)
    return scores.masked_fill(mask[:, None, None] == 0, -math.inf).softmax(-1) @ v


class Block(nn.Module):
    def __init__(self, attend, activate):
        super().__init__()
        self.attend, self.activate = attend, activate
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.first_norm, self.second_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x, mask):
        shape = x.size(0), x.size(1), HEADS, -1
        heads = (layer(x).view(shape).transpose(1, 2) for layer in (self.q, self.k, self.v))
        mixed = self.attend(*heads, mask).transpose(1, 2).reshape(x.shape)
        x = self.first_norm(self.out(mixed) + x)
        return self.second_norm(self.down(self.activate(self.up(x))) + x)


class Encoder(nn.Module):
    def __init__(self, head="mean", attend=fused_attention, activate=F.gelu):
        super().__init__()
        self.embed, self.head = nn.Embedding(100, WIDTH), HEADS_OF_MODELS[head]
        self.blocks = nn.ModuleList(Block(attend, activate) for _ in range(2))

    def forward(self, ids, mask):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x, mask)
        return self.head(x, mask)


def sentences(count, length=LENGTH, padding="right"):
    lengths = torch.randint(1, length + 1, (count, 1))
    return torch.randint(100, (count, length)), MASKS[padding](torch.arange(length), lengths).long()


def save(press, model):
    ids, mask = sentences(64)
    torch.jit.trace(model.eval(), (ids[:2], mask[:2])).save(press.folder / "model.pt")
    save_file({"ids": ids, "mask": mask}, press.folder / "data.safetensors")
    return press
