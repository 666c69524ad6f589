"""Small models with the shapes that break compression tools.

Every fourth filter of every `block` and `dense` layer is dead, so pruning a quarter of the
filters has a known answer: fewer parameters and the same output.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Input = Tensor | list[Tensor] | dict[str, Tensor]


def block(cin: int, cout: int, kernel: int = 3, act: type = nn.ReLU, **conv: int) -> nn.Module:
    padding = conv.get("dilation", 1) * (kernel // 2)
    layer, norm = (
        nn.Conv2d(cin, cout, kernel, padding=padding, bias=False, **conv),
        nn.BatchNorm2d(cout),
    )
    nn.init.kaiming_normal_(layer.weight)
    for tensor in (norm.weight, norm.running_var):
        tensor.data.uniform_(0.7, 1.3)
    for tensor in (norm.bias, norm.running_mean):
        tensor.data.normal_(0, 0.2)
    for tensor in (layer.weight, norm.weight, norm.bias):
        tensor.data[3::4] = 0
    return nn.Sequential(layer, norm, act())


def dense(cin: int, cout: int) -> nn.Module:
    layer = nn.Linear(cin, cout)
    layer.weight.data[3::4] = layer.bias.data[3::4] = 0
    return layer


class Cnn(nn.Module):
    """A stem, a part under test and a 1x1 head."""

    def __init__(self, width: int = 32, **parts: nn.Module) -> None:
        super().__init__()
        self.stem, self.head = block(3, 32), nn.Conv2d(width, 10, 1)
        for name, part in parts.items():
            self.add_module(name, part)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.body(self.stem(x)))

    def body(self, y: Tensor) -> Tensor:
        return self.a(y)


class Residual(Cnn):
    def body(self, y: Tensor) -> Tensor:
        out = self.b(self.a(y))
        out += y
        return out.relu_()


class ConcatTwice(Cnn):
    def body(self, y: Tensor) -> Tensor:
        return self.a(torch.cat([y, y], 1))


class SplitMerge(Cnn):
    def body(self, y: Tensor) -> Tensor:
        left, right = self.a(y).chunk(2, 1)
        return torch.cat([left, right, right + self.b(right)], 1)


class SqueezeExcite(Cnn):
    def body(self, y: Tensor) -> Tensor:
        y = self.a(y)
        return y * F.hardsigmoid(self.b(y.mean((2, 3), keepdim=True)))


class OneChannelGate(Cnn):
    def body(self, y: Tensor) -> Tensor:
        return y * self.a(y).sigmoid()


class ChannelShuffle(Cnn):
    def body(self, y: Tensor) -> Tensor:
        n, c, h, w = y.shape
        return self.a(y.view(n, 2, c // 2, h, w).transpose(1, 2).reshape(n, c, h, w))


class SharedLayer(Cnn):
    def body(self, y: Tensor) -> Tensor:
        return self.a(self.a(y))


class UNet(Cnn):
    def body(self, y: Tensor) -> Tensor:
        low = self.a(F.max_pool2d(y, 2))
        return torch.cat([y, self.b(low), F.interpolate(low, scale_factor=2.0)], 1)


class RareOperator(Cnn):
    def body(self, y: Tensor) -> Tensor:
        return self.b(torch.fft.fft(self.a(y), dim=1, norm="ortho").real)


class WriteThroughView(Cnn):
    def body(self, y: Tensor) -> Tensor:
        y = self.a(y)
        y[:, :, :4].mul_(-2.0)
        return y


class Branching(Cnn):
    def body(self, y: Tensor) -> Tensor:
        for _ in range(y.size(0) % 2 + 1):
            y = self.a(y) if y.size(0) > 2 else self.b(y)
        return y


class NormalizedInput(Cnn):
    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.a(self.stem((x * 255 - 10) / 250)))


class LiteralView(Cnn):
    def forward(self, x: Tensor) -> Tensor:
        return self.b(self.a(F.max_pool2d(self.stem(x), 4).view(-1, 512)).relu())


class LinearToImage(Cnn):
    def body(self, y: Tensor) -> Tensor:
        return self.b(self.a(y.amax((2, 3))).view(-1, 8, 4, 4))


class Detector(Cnn):
    """Boxes in pixels and scores in 0..1 meet in one tensor."""

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        y = self.a(self.stem(x))
        both = torch.cat([self.b(y).sigmoid() * 640, self.head(y).sigmoid()], 1)
        return {"boxes": both[:, :4], "scores": both[:, 4:]}


class FrozenNorm(Cnn):
    """BatchNorm spelt out in arithmetic, as pretrained detectors have it."""

    def body(self, y: Tensor) -> Tensor:
        norm = self.b
        scale = (norm.weight * (norm.running_var + 1e-5).rsqrt()).reshape(1, -1, 1, 1)
        shift = norm.bias.reshape(1, -1, 1, 1) - norm.running_mean.reshape(1, -1, 1, 1) * scale
        return (self.a(y) * scale + shift).relu()


class DictInput(Cnn):
    def forward(self, x: dict[str, Tensor]) -> Tensor:
        return self.head(self.a(self.stem(x["image"])) * x["mask"])


class ListInput(Cnn):
    def forward(self, x: list[Tensor]) -> list[Tensor]:
        return [self.head(self.a(self.stem(x[0]))), self.head(self.stem(x[1]))]


class Attention(nn.Module):
    """Fused QKV, a mask of -inf, and an output layer tied to the embedding."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.norm = nn.Embedding(50, 32), nn.LayerNorm(32)
        self.qkv, self.up, self.down = nn.Linear(32, 96), dense(32, 64), nn.Linear(64, 32)

    def forward(self, x: Tensor) -> Tensor:
        y, length = self.embed(x), x.size(1)
        q, k, v = self.qkv(self.norm(y)).view(-1, length, 3, 4, 8).permute(2, 0, 3, 1, 4).unbind(0)
        future = torch.ones(length, length, device=x.device).triu(1) > 0
        weights = (q @ k.transpose(2, 3) / 8**0.5).masked_fill(future, float("-inf")).softmax(3)
        y = y + (weights @ v).transpose(1, 2).flatten(2)
        return F.linear(y + self.down(F.gelu(self.up(y))), self.embed.weight)


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv, self.rnn = nn.Conv1d(4, 32, 3), nn.LSTM(32, 32, batch_first=True)
        self.out = nn.Linear(32, 5)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        y = self.rnn(self.conv(x).relu().transpose(1, 2))[0]
        return self.out(y), y


@dataclass
class Case:
    build: Callable[[], nn.Module]
    sample: Callable[[int], Input] = lambda n: torch.randn(n, 3, 16, 16)
    forms: tuple[str, ...] = ("traced", "scripted", "pt2")
    cost: float = 0.62  # the share of multiply-adds that may be left after pruning
    prunes_exactly: bool = True  # False where live filters may go too
    needs_integer_kernels: bool = True


CASES = {
    "residual": Case(lambda: Residual(a=block(32, 32), b=block(32, 32, act=nn.Identity))),
    "concat_twice": Case(lambda: ConcatTwice(a=block(64, 32))),
    "split_merge": Case(lambda: SplitMerge(96, a=block(32, 64, 1, nn.SiLU), b=block(32, 32))),
    "grouped": Case(lambda: Cnn(64, a=block(32, 64, groups=4))),
    "squeeze_excite": Case(
        lambda: SqueezeExcite(
            a=block(32, 32, 3, nn.Hardswish, groups=32, dilation=2), b=block(32, 32, 1, nn.Identity)
        ),
        cost=0.76,
    ),
    "one_channel_gate": Case(lambda: OneChannelGate(a=nn.Conv2d(32, 1, 3, padding=1)), cost=0.76),
    "sigmoid_of_zero": Case(lambda: Cnn(a=block(32, 32, act=nn.Sigmoid))),
    "channel_shuffle": Case(lambda: ChannelShuffle(a=block(32, 32)), cost=0.78),
    "pixel_shuffle": Case(
        lambda: Cnn(16, a=nn.Sequential(block(32, 64), nn.PixelShuffle(2))),
        cost=0.76,
        prunes_exactly=False,
    ),
    "shared_layer": Case(lambda: SharedLayer(a=block(32, 32))),
    "unet": Case(lambda: UNet(68, a=block(32, 32), b=nn.ConvTranspose2d(32, 4, 2, 2)), cost=0.66),
    "rare_operator": Case(lambda: RareOperator(a=block(32, 32), b=block(32, 32)), cost=0.76),
    "write_through_view": Case(lambda: WriteThroughView(a=block(32, 32)), cost=0.76),
    "branching": Case(
        lambda: Branching(a=block(32, 32), b=block(32, 32)),
        forms=("scripted",),
        cost=1,
        prunes_exactly=False,
    ),
    "normalized_input": Case(lambda: NormalizedInput(a=block(32, 32))),
    "literal_view": Case(lambda: LiteralView(a=dense(512, 64), b=nn.Linear(64, 10)), cost=0.73),
    "linear_to_image": Case(lambda: LinearToImage(a=nn.Linear(32, 128), b=block(8, 32)), cost=0.76),
    "detector": Case(lambda: Detector(a=block(32, 32), b=nn.Conv2d(32, 4, 1))),
    "frozen_norm": Case(lambda: FrozenNorm(**dict(zip("ab", block(32, 32), strict=False)))),
    "dict_input": Case(
        lambda: DictInput(a=block(32, 32)),
        lambda n: {"image": torch.randn(n, 3, 16, 16), "mask": torch.rand(n, 1, 16, 16)},
    ),
    "list_input": Case(
        lambda: ListInput(a=block(32, 32)),
        lambda n: [torch.randn(n, 3, 16, 16), torch.randn(n, 3, 8, 8)],
    ),
    "attention": Case(Attention, lambda n: torch.randint(50, (n, 12)), cost=0.9),
    "recurrent": Case(Recurrent, lambda n: torch.randn(n, 4, 20), cost=1, prunes_exactly=False),
    "tiny": Case(
        lambda: nn.Sequential(nn.Conv2d(3, 2, 1), nn.Flatten(), nn.Linear(2, 2)),
        lambda n: torch.randn(n, 3, 1, 1),
        cost=1,
        needs_integer_kernels=False,
    ),
}
