"""Exports Hugging Face's causal and encoder-decoder models with their key-value caches.

A cache is a list of tensors: each layer's keys and then its values, as
`[batch, heads, tokens, width of a head]`.
"""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.export.pt2_archive._package import package_pt2

SETTINGS = "generation_config.json"
ANY = torch.export.Dim.AUTO
# torch.export takes sizes of 0 and 1 for fixed, and sizes that are equal for one and the same.
BATCH, NEW, OLD, SOURCE = 2, 3, 5, 7
# By its name in the file, a module and an example of its arguments.
Methods = dict[str, tuple[nn.Module, tuple[Any, ...]]]


def to_cache(tensors: list[Tensor]) -> Any:
    cache = transformers.DynamicCache()
    for layer, (keys, values) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
        cache.update(keys, values, layer)
        # That made copies, which would be made again at each step.
        cache.layers[layer].keys, cache.layers[layer].values = keys, values
    return cache


def to_tensors(cache: Any) -> list[Tensor]:
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


def causal_mask(new: int, is_real: Tensor) -> Tensor:
    """Built here, as transformers' own depends on the example's lengths."""
    total = is_real.shape[1]
    is_earlier = torch.arange(total) <= torch.arange(total - new, total)[:, None]
    return torch.where(is_earlier & is_real.bool()[:, None, None, :], 0.0, -1e30)


class Wrapper(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model


class Causal(Wrapper):
    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, position_ids: Tensor, past: list[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        output = self.model(
            input_ids=input_ids,
            attention_mask=causal_mask(input_ids.shape[1], attention_mask),
            position_ids=position_ids,
            past_key_values=to_cache(past),
            use_cache=True,
        )
        return output.logits, to_tensors(output.past_key_values)


class Encoder(Wrapper):
    """Gives the keys and values that the decoder attends to, so that no step computes them."""

    def cross_cache(self, hidden: Tensor) -> list[Tensor]:
        cache = transformers.EncoderDecoderCache(to_cache([]), to_cache([]))
        start = torch.zeros(hidden.shape[0], 1, dtype=torch.long)
        self.model.get_decoder()(
            input_ids=start, encoder_hidden_states=hidden, past_key_values=cache, use_cache=True
        )
        return [tensor.contiguous() for tensor in to_tensors(cache.cross_attention_cache)]


class TextEncoder(Encoder):
    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> list[Tensor]:
        encoder = self.model.get_encoder()
        return self.cross_cache(encoder(input_ids=input_ids, attention_mask=attention_mask)[0])


class SpeechEncoder(Encoder):
    def forward(self, input_features: Tensor) -> list[Tensor]:
        return self.cross_cache(self.model.get_encoder()(input_features)[0])


class Decoder(Wrapper):
    def step(
        self, ids: Tensor, cross: list[Tensor], past: list[Tensor], **source_mask: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        cache = transformers.EncoderDecoderCache(to_cache(past), to_cache(cross))
        batch, new = ids.shape
        # Only its shape is read, as the cache has all that is computed from it.
        hidden = torch.empty(batch, cross[0].shape[2], self.model.config.hidden_size)
        output = self.model(
            decoder_input_ids=ids,
            decoder_attention_mask=causal_mask(new, torch.ones(1, past[0].shape[2] + new)),
            encoder_outputs=(hidden,),
            past_key_values=cache,
            use_cache=True,
            **source_mask,
        )
        return output.logits, to_tensors(cache.self_attention_cache)


class TextDecoder(Decoder):
    def forward(
        self,
        decoder_input_ids: Tensor,
        attention_mask: Tensor,
        cross: list[Tensor],
        past: list[Tensor],
    ) -> tuple[Tensor, list[Tensor]]:
        return self.step(decoder_input_ids, cross, past, attention_mask=attention_mask)


class SpeechDecoder(Decoder):
    def forward(
        self, decoder_input_ids: Tensor, cross: list[Tensor], past: list[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        return self.step(decoder_input_ids, cross, past)


def tokens(length: int) -> Tensor:
    return torch.ones(BATCH, length, dtype=torch.long)


def export(module: nn.Module, example: tuple[Any, ...]) -> ExportedProgram:
    """The batch and all lengths are free, except that of sound."""

    def free_axes(argument: Tensor | list[Tensor]) -> Any:
        if isinstance(argument, list):
            return [{0: ANY, 2: ANY} for _ in argument]
        return {0: ANY} if argument.is_floating_point() else {0: ANY, 1: ANY}

    axes = tuple(free_axes(argument) for argument in example)
    program = torch.export.export(module.eval(), example, dynamic_shapes=axes)
    program.example_inputs = None
    return without_unused_weights(program)


def without_unused_weights(program: ExportedProgram) -> ExportedProgram:
    """A program holds all of the model's weights, which would make the file twice as large."""
    graph = program.graph
    for node in list(graph.nodes):
        if node.target == torch.ops.aten._assert_tensor_metadata.default:
            graph.erase_node(node)
    graph.eliminate_dead_code(lambda node: node.is_impure(impure_random=False))
    unused = {node.name: node for node in graph.find_nodes(op="placeholder") if not node.users}
    specs = program.graph_signature.input_specs
    for spec in list(specs):
        if spec.arg.name in unused and spec.target in program.state_dict:
            graph.erase_node(unused[spec.arg.name])
            del program.state_dict[spec.target]
            specs.remove(spec)
    program.graph_module.recompile()
    return program


def causal_methods(model: Any) -> Methods:
    past = [tensor.contiguous() for tensor in to_tensors(model(tokens(OLD)).past_key_values)]
    positions = torch.arange(OLD, OLD + NEW).repeat(BATCH, 1)
    return {"model": (Causal(model), (tokens(NEW), tokens(OLD + NEW), positions, past))}


def encoder_decoder_methods(model: Any) -> Methods:
    if model.main_input_name == "input_features":
        frames = 2 * model.config.max_source_positions
        source = [torch.zeros(BATCH, model.config.num_mel_bins, frames)]
        encoder: nn.Module = SpeechEncoder(model)
        decoder: nn.Module = SpeechDecoder(model)
    else:
        source = [tokens(SOURCE), tokens(SOURCE)]
        encoder = TextEncoder(model)
        decoder = TextDecoder(model)
    cross = encoder(*source)
    past = [tensor[:, :, :OLD].contiguous() for tensor in cross]
    return {
        "encode": (encoder, tuple(source)),
        "decode": (decoder, (tokens(NEW), *source[1:], cross, past)),
    }


def methods(model: Any) -> Methods:
    return (encoder_decoder_methods if model.config.is_encoder_decoder else causal_methods)(model)


def load(name: str) -> Any:
    kind = (
        transformers.AutoConfig.from_pretrained(name).architectures or ["AutoModelForCausalLM"]
    )[0]
    model = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32).eval()
    if not model.can_generate():
        raise SystemExit(f"{name} is a {kind}, which does not generate; leave out --cache")
    return model


def as_list(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else ids or []


def generation_settings(model: Any, tokenizer: Any, step: ExportedProgram) -> str:
    """What a program needs to start and to end an answer. tchpress reads the tokens too."""
    config = model.generation_config
    start = config.decoder_start_token_id if model.config.is_encoder_decoder else None
    if model.main_input_name == "input_features":
        # Whisper's first tokens also say the language and the task.
        if getattr(config, "is_multilingual", False):
            tokenizer.set_prefix_tokens(language="english", task="transcribe")
        start = tokenizer.prefix_tokens
    inputs = step.graph.find_nodes(op="placeholder")
    shapes = [node.meta["val"].shape for node in inputs if node.name.startswith("past_")]
    settings = {
        "decoder_start_token_id": as_list(start),
        "eos_token_id": as_list(config.eos_token_id),
        "cache_shapes": [[1, int(heads), 0, int(width)] for _, heads, _, width in shapes],
    }
    return json.dumps(settings)


@torch.no_grad()
def export_with_cache(name: str, out: Path) -> None:
    """Writes the model and the files that go with it. `name` may be a folder too."""
    model = load(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    programs = {name: export(*method) for name, method in methods(model).items()}
    settings = generation_settings(model, tokenizer, [*programs.values()][-1])
    package_pt2(
        str(out / "model.pt2"), exported_programs=programs, extra_files={SETTINGS: settings}
    )
    (out / SETTINGS).write_text(settings)
    tokenizer.backend_tokenizer.save(str(out / "tokenizer.json"))
    if model.main_input_name == "input_features":
        transformers.AutoFeatureExtractor.from_pretrained(name).save_pretrained(out)
