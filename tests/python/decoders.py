"""Small models that generate, with their caches in the forms that people use, and text for them."""

import json
import random

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WORDS, WIDTH, HEADS, SHARED, LAYERS, CAPACITY = 48, 64, 4, 2, 2, 16
HEAD = WIDTH // HEADS
ANY = torch.export.Dim.AUTO
TEXT = ["--data", "text.txt", "--tokenizer", "tokenizer.json"]


def sentence(generator, length):
    """Each word is nearly always one of two that its predecessor allows. 0 pads, and 1 ends."""
    words = [generator.randrange(2, WORDS)]
    while len(words) < length:
        words.append(2 + (5 * words[-1] + (generator.random() < 0.3)) % (WORDS - 2))
    return words


def spell(words):
    return " ".join(f"w{word}" for word in words)


def write_text(folder, count=40):
    vocabulary = {"<pad>": 0, "</s>": 1} | {f"w{word}": word for word in range(2, WORDS)}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<pad>"}
    tokenizer = {"version": "1.0", "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer | {"added_tokens": []}))
    generator = random.Random(0)
    lines = [sentence(generator, generator.randrange(10, 24)) for _ in range(count)]
    (folder / "text.txt").write_text("\n".join(map(spell, lines)))
    return lines


class RmsNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(WIDTH) + 0.5)

    def forward(self, x):
        return self.gain * (x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-5))


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return x * cos[:, None] + torch.cat([-x[..., half:], x[..., :half]], -1) * sin[:, None]


def repeat_heads(x: Tensor) -> Tensor:
    batch, heads, tokens, width = x.shape
    return x[:, :, None].expand(batch, heads, 2, tokens, width).reshape(batch, 4, tokens, width)


class Block(nn.Module):
    """Llama's, as Hugging Face writes it."""

    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = RmsNorm(), RmsNorm()
        self.q, self.o = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.k, self.v = nn.Linear(WIDTH, SHARED * HEAD), nn.Linear(WIDTH, SHARED * HEAD)
        self.gate, self.up = nn.Linear(WIDTH, 96, bias=False), nn.Linear(WIDTH, 96, bias=False)
        self.down = nn.Linear(96, WIDTH, bias=False)

    def forward(self, x, cos, sin, mask, keys, values, places: Tensor | None = None):
        normed, shape = self.norm1(x), [x.shape[0], x.shape[1], -1, 16]
        q = rotate(self.q(normed).view(shape).transpose(1, 2), cos, sin)
        k = rotate(self.k(normed).view(shape).transpose(1, 2), cos, sin)
        v = self.v(normed).view(shape).transpose(1, 2)
        if places is None:
            keys, values = torch.cat([keys, k], 2), torch.cat([values, v], 2)
        else:
            keys, values = keys.index_copy(2, places, k), values.index_copy(2, places, v)
        mixed = F.scaled_dot_product_attention(q, repeat_heads(keys), repeat_heads(values), mask)
        x = x + self.o(mixed.transpose(1, 2).flatten(2))
        normed = self.norm2(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed)), keys, values


class Core(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(WORDS, WIDTH), RmsNorm()
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = nn.init.normal_(self.embedding.weight, std=0.2)
        self.register_buffer("rates", (0.3 ** torch.arange(HEAD // 2)).repeat(2))

    def forward(self, ids, positions, past: list[Tensor], is_buffer: bool = False):
        total = past[0].shape[2] if is_buffer else past[0].shape[2] + ids.shape[1]
        mask = torch.where(torch.arange(total) <= positions[:, None, :, None], 0.0, -1e30)
        angles = positions[..., None] * self.rates
        cos, sin, x = angles.cos(), angles.sin(), self.embedding(ids)
        present: list[Tensor] = []
        for at, block in enumerate(self.blocks):
            places = positions[0] if is_buffer else None
            x, keys, values = block(x, cos, sin, mask, past[2 * at], past[2 * at + 1], places)
            present += [keys, values]
        return self.head(self.norm(x)), present


def cache(batch, length):
    return [torch.zeros(batch, SHARED, length, HEAD) for _ in range(2 * LAYERS)]


def places(start, ids):
    return torch.arange(start, start + ids.shape[1]).repeat(len(ids), 1)


def trained_core():
    torch.manual_seed(0)
    core, generator = Core(), random.Random(1)
    optimizer = torch.optim.Adam(core.parameters(), 0.01)
    for _ in range(60):
        ids = torch.tensor([sentence(generator, 24) for _ in range(8)])
        optimizer.zero_grad()
        with torch.enable_grad():
            scores = core(ids, places(0, ids), cache(8, 0))[0]
            F.cross_entropy(scores[:, :-1].flatten(0, 1), ids[:, 1:].flatten()).backward()
        optimizer.step()
    return core.eval()


class Form(nn.Module):
    """`arguments` takes ids, their place and a flat cache; `flat` undoes the nesting."""

    capacity = 0

    def __init__(self, core):
        super().__init__()
        self.core = core

    @staticmethod
    def flat(outputs):
        return outputs


class Listed(Form):
    def forward(self, input_ids, attention_mask, position_ids, past: list[Tensor]):
        return self.core(input_ids * attention_mask.amax(1, True), position_ids, past)

    @staticmethod
    def arguments(ids, start, past):
        return ids, torch.ones(len(ids), start + ids.shape[1]).long(), places(start, ids), past


class Nested(Form):
    def forward(self, ids, positions, past_key_values):
        scores, new = self.core(ids, positions, [t for pair in past_key_values for t in pair])
        return scores, ((new[0], new[1]), (new[2], new[3]))

    @staticmethod
    def arguments(ids, start, past):
        return ids, places(start, ids), (tuple(past[:2]), tuple(past[2:]))

    @staticmethod
    def flat(outputs):
        return outputs[0], [t for pair in outputs[1] for t in pair]


class Flat(Form):
    """Its outputs are in another order than its arguments, and it scores only the last token."""

    def forward(self, ids, position_ids, key_0, key_1, value_0, value_1):
        scores, new = self.core(ids, position_ids, [key_0, value_0, key_1, value_1])
        return scores[:, -1:], *new

    @staticmethod
    def arguments(ids, start, past):
        return ids, places(start, ids), *past[::2], *past[1::2]

    @staticmethod
    def flat(outputs):
        return outputs[0], list(outputs[1:])


class Buffered(Form):
    capacity = CAPACITY

    def forward(self, ids, cache_position, kv: list[Tensor]):
        return self.core(ids, cache_position[None], kv, True)

    @staticmethod
    def arguments(ids, start, past):
        return ids, places(start, ids)[0], past


class StartsAbsent(Form):
    def forward(self, ids: Tensor, offset: int, past: list[Tensor] | None = None):
        if past is None:
            past = [torch.zeros(ids.shape[0], 2, 0, 16) for _ in range(4)]
        return self.core(ids, torch.arange(offset, offset + ids.shape[1])[None], past)

    @staticmethod
    def arguments(ids, start, past):
        return ids, start, past if start else None


def free_axes(argument):
    if not torch.is_tensor(argument):
        return type(argument)(map(free_axes, argument))
    return {0: ANY, 2: ANY} if argument.dim() == 4 else dict.fromkeys(range(argument.dim()), ANY)


def save(press, model, form):
    ids = torch.ones(2, 3).long()
    example = model.arguments(ids, 5, cache(2, model.capacity or 5))
    if form == "pt2":
        axes = free_axes(example)
        if model.capacity:
            axes = (*axes[:-1], [{0: ANY}] * 2 * LAYERS)
        press.save_program(torch.export.export(model, example, dynamic_shapes=axes))
    elif form == "stepwise":
        example = model.arguments(ids[:1, :1], 5, cache(1, model.capacity))
        press.save_program(torch.export.export(model, example))
    elif form == "traced":
        torch.jit.trace(model, example, strict=False).save(press.folder / "model.pt")
    else:
        torch.jit.script(model).save(press.folder / "model.pt")


def run(module, form, ids, prefill):
    """The scores at the end of a prefill and at each step after it."""
    past, scores = cache(len(ids), form.capacity), []
    for start, end in [(0, prefill), *((at, at + 1) for at in range(prefill, ids.shape[1]))]:
        new, past = form.flat(module(*form.arguments(ids[:, start:end], start, past)))
        scores.append(new[:, -1])
    return torch.stack(scores, 1)


class Translator(nn.Module):
    """An encoder, and a decoder that adds what it attends to there to its first layer's input."""

    def __init__(self, core):
        super().__init__()
        self.core, self.words = core, core.embedding
        self.source = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))
        self.cross = nn.Linear(WIDTH, WORDS)

    def encode(self, input_ids, attention_mask):
        return self.source(self.words(input_ids)) * attention_mask[..., None]

    def decode(self, decoder_input_ids, memory, past: list[Tensor]):
        start = past[0].shape[2]
        positions = torch.arange(start, start + decoder_input_ids.shape[1])[None]
        scores, present = self.core(decoder_input_ids, positions, past)
        return scores + self.cross(memory).amax(1, keepdim=True), present


class Method(nn.Module):
    def __init__(self, model, forward):
        super().__init__()
        self.model, self.forward = model, forward.__get__(self)


def encode(self, input_ids, attention_mask):
    return self.model.encode(input_ids, attention_mask)


def decode(self, decoder_input_ids, memory, past):
    return self.model.decode(decoder_input_ids, memory, past)


def in_one_call(self, input_ids, attention_mask, decoder_input_ids):
    memory = self.model.encode(input_ids, attention_mask)
    return self.model.decode(decoder_input_ids, memory, cache(input_ids.shape[0], 0))[0]


def in_one_call_with_cache(self, input_ids, attention_mask, decoder_input_ids, past):
    return self.model.decode(decoder_input_ids, self.model.encode(input_ids, attention_mask), past)
