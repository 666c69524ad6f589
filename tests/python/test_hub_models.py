"""A Hugging Face model goes from its folder to a compressed file with no code of the user's."""

import runpy

import decoders
import pytest
import torch
import transformers
from checks import INT8, decibels
from conftest import ROOT
from test_images import with_photos
from test_sound import chord, with_sounds

SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
PREPROCESSOR = ["--preprocessor", "exported/preprocessor_config.json"]


@pytest.fixture
def export(press, monkeypatch):
    def run(model, *parts, flags=()):
        for part in (model.eval(), *parts):
            part.save_pretrained(press.folder / "hub")
        monkeypatch.chdir(press.folder)
        monkeypatch.syspath_prepend(ROOT / "scripts")
        monkeypatch.setattr("sys.argv", ["export", *flags, "hf:hub", "exported"])
        runpy.run_path(ROOT / "scripts/export_model.py", run_name="__main__")

    return run


def compress(press, *flags):
    return press.compress(INT8, *flags, model="exported/model.pt2", data=False)


def tokenizer(press):
    decoders.write_text(press.folder, 12)
    file = str(press.folder / "tokenizer.json")
    return transformers.PreTrainedTokenizerFast(tokenizer_file=file, pad_token="w0")


def test_an_embedder(press, export):
    config = transformers.BertConfig(vocab_size=decoders.WORDS, intermediate_size=32, **SMALL)
    model = transformers.BertModel(config)
    export(model, tokenizer(press), flags=["--embed"])
    result = compress(press, "--data", "text.txt", "--tokenizer", "exported/tokenizer.json")
    ids = torch.tensor([[5, 9, 7]])
    expected = torch.nn.functional.normalize(model(ids)[0].mean(1))
    assert decibels(result(ids, torch.ones_like(ids)), expected) > 25


def test_a_model_of_images_takes_any_size_if_its_processor_gives_many(press, export):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])
    processor = transformers.ViTImageProcessor(size={"shortest_edge": 32, "longest_edge": 64})
    export(transformers.ResNetForImageClassification(config), processor)
    with_photos(press, (48, 40), (40, 70), (50, 50))
    result = compress(press, "--data", "photos", *PREPROCESSOR)
    assert "--resize 32 (the longer side at most 64) --crop none" in press.stderr
    assert result(torch.randn(3, 3, 50, 33))["logits"].shape == (3, 2)


def test_sound_goes_to_the_encoder_of_a_model_that_generates(press, export):
    layers = {
        f"{side}_{key}": size
        for side in ("encoder", "decoder")
        for key, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 32}.items()
    }
    tokens = {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")}
    sizes = {"vocab_size": decoders.WORDS, "d_model": 32, "max_source_positions": 50}
    config = transformers.WhisperConfig(**layers, **tokens, **sizes, begin_suppress_tokens=None)
    model = transformers.WhisperForConditionalGeneration(config)
    words = transformers.WhisperTokenizer(vocab={"a": 0}, merges=[])
    export(model, words, transformers.WhisperFeatureExtractor(chunk_length=1), flags=["--cache"])
    with_sounds(press, chord(0.3), chord(0.6) / 2)
    for flags in (PREPROCESSOR, []):
        compress(press, "--data", "sound", "--start-token", 2, *flags)
        assert "--mel-bins 80 --sample-rate 16000 --duration 1" in press.stderr
        assert press.report["evaluation"]["metric"]["name"] == "perplexity"
