"""Models with a cache or another state, and encoder-decoder models."""

import json
import math
import random
import subprocess
import sys

import decoders
import pytest
import torch
import torch.nn.functional as F
from checks import INT8, decibels, operators
from conftest import ROOT, TARGET
from decoders import ANY, TEXT, Buffered, Flat, Listed, Nested, StartsAbsent
from safetensors.torch import save_file
from torch import nn
from torch.export.pt2_archive._package import package_pt2

WEIGHTS = {"algorithm": "weight_quantization"}
INT4 = WEIGHTS | {"bits": 4, "sensitive_share": 0.2}
VALIDATION = ["--val", "text.txt", "--tokenizer", "tokenizer.json"]


@pytest.fixture(scope="module")
def core():
    torch.ops.load_library(TARGET / "debug" / "libtchpress_kernels.so")
    return decoders.trained_core()


@pytest.fixture
def lines(press):
    return decoders.write_text(press.folder)


def unseen(rows, length=14):
    return torch.tensor([decoders.sentence(random.Random(90 + at), length) for at in range(rows)])


def layers_without_kernels(report):
    linear = [layer for layer in report["layers"] if layer["operator"] == "linear"]
    return [layer["name"] for layer in linear if "onednn::" not in layer["kernel"]]


@pytest.mark.parametrize(
    ("kind", "form", "found"),
    [
        (Listed, "pt2", "`output.1.3` feeds `past.3` (zeros of 1x2x0x16:f32 at first, growing"),
        (Listed, "traced", "(zeros of 1x2x0x16:f32 at first, growing along axis 2)"),
        (Listed, "scripted", "(zeros of 1x2x0x16:f32 at first, growing along axis 2)"),
        (Nested, "pt2", "`output.1.1.0` feeds `past_key_values.1.0`"),
        (Nested, "traced", "`output.1.1.0` feeds `past_key_values.1.0`"),
        (Flat, "pt2", "`output.3` feeds `key_1`, `output.2` feeds `value_0`"),
        (Flat, "traced", "`output.3` feeds `key_1`, `output.2` feeds `value_0`"),
        (Buffered, "pt2", "(zeros of 1x2x16x16:f32 at first, of fixed size)"),
        (Buffered, "stepwise", "of fixed size"),
        (StartsAbsent, "scripted", "(absent at first, growing along axis 2)"),
    ],
)
def test_a_cache_is_found_and_calibrated_from_text(press, core, lines, kind, form, found):
    model = kind(core).eval()
    decoders.save(press, model, form)
    result = press.compress(INT8, *TEXT, data=False)
    assert found in press.stderr and "warning: the model scores" not in press.stderr
    assert not layers_without_kernels(press.report)
    evaluation = press.report["evaluation"]
    assert evaluation["metric"]["name"] == "perplexity" and len(evaluation["outputs"]) == 1
    assert evaluation["metric"]["reference_score"] < 4 and evaluation["kl_divergence"] < 0.01

    ids, prefill = unseen(1), 1 if form == "stepwise" else 6
    want, got = (decoders.run(module, kind, ids, prefill) for module in (model, result))
    assert decibels(got, want) > 25


def test_the_perplexity_is_that_of_the_whole_texts(press, core, lines):
    decoders.save(press, Listed(core), "pt2")
    scores = json.loads(press.run("eval", "model.pt", *VALIDATION, "--json"))
    losses = []
    for ids in (torch.tensor([line]) for line in lines):
        logits = core(ids, decoders.places(0, ids), decoders.cache(1, 0))[0][0, :-1]
        losses += F.cross_entropy(logits, ids[0, 1:], reduction="none").tolist()
    assert scores["metric"]["score"] == pytest.approx(math.exp(sum(losses) / len(losses)), 1e-4)


def test_a_cache_that_cannot_be_empty_is_refused_with_the_cause(press, core, lines):
    class Sliced(Listed):
        def forward(self, ids, attention_mask, position_ids, past):
            return self.core(ids * attention_mask[:, -ids.shape[1] :], position_ids, past)

    decoders.save(press, Sliced(core), "pt2")
    error = press.compress(INT8, *TEXT, data=False, status=1)
    assert "`attention_mask.size(1) != ids.size(1)` must hold" in error


def test_a_result_is_scored_on_its_own_cache(press, core, lines):
    class Forgetful(Listed):
        def forward(self, input_ids, attention_mask, position_ids, past):
            scores, present = super().forward(input_ids, attention_mask, position_ids, past)
            return scores, [-3 * tensor for tensor in present]

    decoders.save(press, Forgetful(core), "traced")
    (press.folder / "model.pt").rename(press.folder / "forgetful.pt")
    decoders.save(press, Listed(core), "traced")
    scores = press.run("eval", "forgetful.pt", *VALIDATION, "--against", "model.pt", "--json")
    assert json.loads(scores)["kl_divergence"] > 0.01


@pytest.mark.parametrize(
    ("compression", "export", "kernels", "least_db"),
    [
        (INT8, "cpu", ["onednn::qlinear_pointwise", "quantized::embedding_bag_byte"], 25),
        (INT8, "native", ["tchpress::linear_int8_v1", "tchpress::rotate_v1"], 25),
        (WEIGHTS, "cpu", ["quantized::embedding_bag_byte", "aten::roll"], 35),
        (WEIGHTS, "native", ["tchpress::linear_int8_weights_v1", "tchpress::rms_norm_v1"], 35),
        (INT4, "cpu", ["aten::_weight_int4pack_mm_for_cpu", "quantized::embedding_bag_4bit"], 18),
        (INT4, "native", ["tchpress::linear_int4_v1", "tchpress::linear_int8_weights_v1"], 18),
        (INT4, "portable", ["aten::linear"], 18),
        (INT4, "cuda", ["aten::_weight_int4pack_mm"], 18),
    ],
)
def test_any_number_of_rows_gives_the_same(
    press, core, lines, compression, export, kernels, least_db
):
    model = Listed(core)
    decoders.save(press, model, "pt2")
    result = press.compress(compression, *TEXT, "--export", export, data=False)
    names = " ".join(operators(result))
    assert all(kernel in names for kernel in kernels), names
    assert "shortened_step" in press.report["optimizations"]
    ids = unseen(10, 20)
    steps = decoders.run(result, Listed, ids[:1], 1)
    assert decibels(steps, decoders.run(model, Listed, ids[:1], 1)) > least_db
    for rows, prefill in [(1, 4), (3, 2), (10, 12)]:
        batched = decoders.run(result, Listed, ids[:rows], prefill)
        assert decibels(batched[:1], steps[:, prefill - 1 :]) > 28


@pytest.mark.parametrize("form", ["pt2", "traced"])
def test_a_shorter_step_computes_the_same(press, core, lines, form):
    model = Listed(core)
    decoders.save(press, model, form)
    result = press.compress([], *TEXT, data=False)
    found = operators(result)
    assert (found["aten::neg"], found["aten::rsqrt"], found["aten::expand"]) == (0, 0, 0)
    # One for the sines and one for the cosines, and four for the mask and the angles.
    assert found["aten::unsqueeze"] <= 6 and found["aten::sign"] == 1
    ids = unseen(3)
    assert decibels(*(decoders.run(m, Listed, ids, 5) for m in (result, model))) > 100


def test_prefill_and_decoding_are_timed_apart(press, core, lines):
    decoders.save(press, Listed(core), "pt2")
    table = press.run("compress", "model.pt", *TEXT, "-o", "out.pt", "--report", "report.json")
    rows = [line for line in table.splitlines() if line.count("tokens/s") == 2]
    assert [row.split()[0] for row in rows] == ["prefill", "decoding"]
    assert all(label in table for label in ("perplexity", "KL divergence", "agreement"))
    after = json.loads((press.folder / "report.json").read_text())["after"]
    speed = after["generation"]
    assert speed["decode_tokens_per_second"] == pytest.approx(1000 / after["latency_ms"])
    assert press.run("bench", "model.pt", "out.pt", *TEXT, "--batch-size", 3).count("tokens/s") == 4


def test_tensors_of_tokens_do_as_well_as_text(press, core):
    decoders.save(press, Listed(core), "pt2")
    mask = (torch.arange(14) < torch.randint(6, 15, (40, 1))).long()
    data = {"input_ids": unseen(40) * mask, "attention_mask": mask}
    save_file(data, press.folder / "data.safetensors")
    press.compress(INT8)
    assert press.report["evaluation"]["metric"]["reference_score"] < 4


def test_the_flag_gives_a_shape_that_cannot_be_found(press, core, lines):
    decoders.save(press, Buffered(core), "traced")
    assert "--state kv=OUTPUT:SHAPE" in press.compress(INT8, *TEXT, data=False, status=1)
    press.compress(INT8, *TEXT, "--state", "kv=1:1x2x16x16", data=False)
    assert "cut to 16 tokens" in press.stderr
    assert press.report["evaluation"]["metric"]["reference_score"] < 4


@pytest.mark.parametrize(
    ("spec", "cause"),
    [("pest", "did you mean `past`"), ("past=7", "no output `output.7."), ("past:1,2", "ARGUMENT")],
)
def test_a_wrong_flag_is_explained(press, core, lines, spec, cause):
    decoders.save(press, Listed(core), "traced")
    assert cause in press.compress(INT8, *TEXT, "--state", spec, data=False, status=1)


class Streaming(nn.Module):
    """Its state grows far beyond what it is after one call."""

    def __init__(self):
        super().__init__()
        self.lstm, self.out = nn.LSTM(8, 32, 2, batch_first=True), nn.Linear(32, 4)
        self.lstm.bias_hh_l1.data += 2

    def forward(self, x, h, c):
        _, (h, c) = self.lstm(x, (h, c))
        return self.out(c[-1]), h, c


@pytest.mark.parametrize("form", ["pt2", "traced", "scripted"])
def test_a_stream_is_calibrated_on_the_state_that_it_reaches(press, form):
    model = Streaming().eval()
    example = torch.randn(2, 1, 8), torch.zeros(2, 2, 32), torch.zeros(2, 2, 32)
    if form == "pt2":
        axes = {0: ANY}, {1: ANY}, {1: ANY}
        press.save_program(torch.export.export(model, example, dynamic_shapes=axes))
    else:
        script = torch.jit.trace(model, example) if form == "traced" else torch.jit.script(model)
        script.save(press.folder / "model.pt")
    save_file({"x": torch.randn(160, 1, 8)}, press.folder / "data.safetensors")
    result = press.compress(INT8)
    assert "`output.1` feeds `h`, `output.2` feeds `c` (zeros of 2x1x32" in press.stderr

    def last_output(module):
        state = [torch.zeros(2, 1, 32)] * 2
        for frame in torch.randn(24, 1, 1, 8, generator=torch.Generator().manual_seed(1)):
            output, *state = module(frame, *state)
        return output

    assert decibels(last_output(result), last_output(model)) > 25


def test_a_forgotten_input_is_not_taken_for_state(press):
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(8, 8)

        def forward(self, left, right):
            return self.layer(left), self.layer(right)

    torch.jit.script(Pair()).save(press.folder / "model.pt")
    save_file({"left": torch.randn(40, 8)}, press.folder / "data.safetensors")
    assert "the model needs `right`" in press.compress(INT8, status=1)


def save_translator(press, model, form):
    ids, memory, past = torch.ones(2, 7).long(), torch.zeros(2, 7, 64), decoders.cache(2, 5)
    examples = {
        decoders.encode: (ids, ids.clone()),
        decoders.decode: (ids[:, :3].clone(), memory, past),
        decoders.in_one_call: (ids, ids.clone(), ids[:, :3].clone()),
        decoders.in_one_call_with_cache: (ids, ids.clone(), ids[:, :3].clone(), past),
    }

    def export(method):
        axes = decoders.free_axes(examples[method])
        return torch.export.export(
            decoders.Method(model, method), examples[method], dynamic_shapes=axes
        )

    if form == "programs":
        programs = {"encode": export(decoders.encode), "decode": export(decoders.decode)}
        package_pt2(str(press.folder / "model.pt2"), exported_programs=programs)
        (press.folder / "model.pt2").rename(press.folder / "model.pt")
    elif form == "methods":
        inputs = {"encode": examples[decoders.encode], "decode": examples[decoders.decode]}
        torch.jit.trace_module(model, inputs, strict=False).save(press.folder / "model.pt")
    else:
        press.save_program(export(getattr(decoders, form)))


@pytest.mark.parametrize("form", ["programs", "methods", "in_one_call", "in_one_call_with_cache"])
def test_a_decoder_gets_targets_or_its_own_answers(press, core, lines, form):
    model = decoders.Translator(core).eval()
    save_translator(press, model, form)
    press.compress(INT8, *TEXT, data=False)
    assert "what the original model generates, after the tokens [0]" in press.stderr
    assert not layers_without_kernels(press.report)
    # The original agrees with its own greedy answers, as it would not with a copy of the source.
    assert press.report["evaluation"]["reference_accuracy"] == 1

    pairs = list(zip(lines[:8], lines[8:16], strict=True))
    rows = [f"{decoders.spell(source)},{decoders.spell(target)}" for source, target in pairs]
    (press.folder / "pairs.csv").write_text("\n".join(["source,target", *rows]))
    flags = ["--val", "pairs.csv", "--tokenizer", "tokenizer.json", "--start-token", 9]
    scores = json.loads(press.run("eval", "out.pt", *flags, "--against", "model.pt", "--json"))
    losses = []
    for source, target in pairs:
        memory = model.encode(torch.tensor([source]), torch.ones(1, len(source)))
        logits = model.decode(torch.tensor([[9, *target[:-1]]]), memory, decoders.cache(1, 0))[0]
        losses += F.cross_entropy(logits[0], torch.tensor(target), reduction="none").tolist()
    expected = math.exp(sum(losses) / len(losses))
    assert scores["metric"]["reference_score"] == pytest.approx(expected, 1e-4)
    assert scores["kl_divergence"] < 0.02


@pytest.mark.parametrize("bits", [2, 3])
def test_learned_rounding_is_kept_only_where_it_beats_gptq(press, core, bits):
    decoders.write_text(press.folder, 96)
    model, errors = Listed(core), []
    decoders.save(press, model, "pt2")
    ids = unseen(32)
    for settings in ({"learning_steps": 0}, {}):
        result = press.compress(WEIGHTS | {"bits": bits} | settings, *TEXT, data=False)
        got, want = (decoders.run(m, Listed, ids, 2).log_softmax(-1) for m in (result, model))
        errors.append((want.exp() * (want - got)).sum(-1).mean())
    # At 3 bits, each block gets closer to its float self, but the scores do not.
    assert ("learned rounding is kept in 0 of" in press.stderr) == (bits == 3)
    assert errors[1] == errors[0] if bits == 3 else errors[1] < 0.9 * errors[0]
    stored = {layer["stored_as"] for layer in press.report["layers"]}
    assert f"int{bits}" in " ".join(stored)


@pytest.mark.parametrize("kind", ["Llama", "T5"])
def test_from_hugging_face_to_streamed_text(press, lines, kind):
    import transformers

    sizes = {"vocab_size": decoders.WORDS, "eos_token_id": 1, "pad_token_id": 0}
    if kind == "Llama":
        sizes |= {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
        config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
        model = transformers.LlamaForCausalLM(config)
    else:
        sizes |= {"d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 2, "num_heads": 4}
        config = transformers.T5Config(**sizes, decoder_start_token_id=0)
        model = transformers.T5ForConditionalGeneration(config)
    model.eval().save_pretrained(press.folder / "hub")
    file = str(press.folder / "tokenizer.json")
    transformers.PreTrainedTokenizerFast(tokenizer_file=file).save_pretrained(press.folder / "hub")
    export = [sys.executable, ROOT / "scripts/export_model.py", "--cache", "hf:hub", "exported"]
    subprocess.run(export, cwd=press.folder, check=True)
    press.compress([], *TEXT, "--export", "native", model="exported/model.pt2", data=False)

    program = [TARGET / "debug/examples/generate", "out.pt", "exported", "w5 w9"]
    text = subprocess.run(program, cwd=press.folder, check=True, capture_output=True, text=True)
    answer = model.generate(torch.tensor([[5, 9]]), max_new_tokens=48, do_sample=False)[0]
    answer = answer[2 if kind == "Llama" else 1 :].tolist()
    assert text.stdout.replace("<pad>", "w0").split() == [f"w{id}" for id in answer if id != 1]


def test_an_optional_state_leaves_independent_samples_alone(press):
    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.gru, self.out = nn.GRU(8, 16, batch_first=True), nn.Linear(16, 4)

        def forward(self, x, hidden: torch.Tensor | None = None):
            _, last = self.gru(x, hidden)
            return self.out(last[0]), last

    model, x = Classifier().eval(), torch.randn(64, 1, 8)
    torch.jit.script(model).save(press.folder / "model.pt")
    save_file({"x": x, "labels": model(x)[0].argmax(1)}, press.folder / "data.safetensors")
    flags = ["eval", "model.pt", "--val", "data.safetensors", "--json"]
    assert json.loads(press.run(*flags))["accuracy"] == 1
    assert json.loads(press.run(*flags, "--state", "hidden"))["accuracy"] < 1


def test_a_model_with_a_cache_trains_on_its_text(press, core, lines):
    decoders.save(press, Listed(core), "pt2")
    flags = ["--train", "text.txt", "--tokenizer", "tokenizer.json", "--epochs", 1]
    press.compress(INT8, *flags, data=False)
    assert press.report["training"][0]["loss"] < math.log(4)


def test_an_output_of_another_type_cannot_be_named_as_state(press, core, lines):
    decoders.save(press, StartsAbsent(core), "scripted")
    error = press.compress(INT8, *TEXT, "--state", "past=output.0", data=False, status=1)
    assert "the output that is to feed `past` is no Optional[List[Tensor]]" in error


def test_steps_that_differ_from_a_prefill_are_never_called_good(press, core, lines):
    class Shifted(Listed):
        def forward(self, ids, attention_mask, position_ids, past):
            return self.core(ids + past[0].shape[2], position_ids, past)

    decoders.save(press, Shifted(core), "traced")
    press.compress(WEIGHTS, *TEXT, "--max-length", 1, data=False)
    assert "differently in a step" in " ".join(press.report["verdict"]["reasons"])
    assert press.report["verdict"]["level"] == "unmeasured"


def test_a_second_output_that_could_be_the_state_is_named(press):
    class Cell(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.out = nn.GRUCell(8, 16), nn.Linear(16, 16)

        def forward(self, x, h):
            h = self.cell(x, h)
            return h, self.out(h)

    torch.jit.trace(Cell(), (torch.ones(1, 8), torch.ones(1, 16))).save(press.folder / "model.pt")
    save_file({"x": torch.randn(64, 8)}, press.folder / "data.safetensors")
    press.compress(INT8)
    assert "--state h=output.0" in press.stderr
    press.compress(INT8, "--state", "h=output.0")
    assert [output["name"] for output in press.report["evaluation"]["outputs"]] == ["output.1"]
    assert press.report["evaluation"]["output"] == "output.1"
