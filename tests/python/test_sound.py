"""Folders of sound reach the model as they would from Hugging Face's feature extractors."""

import numpy as np
import pytest
import soundfile
import torch
import transformers
from checks import INT8, images
from test_data import compare
from torch import Tensor, nn

RATE = 16_000
PREPROCESSOR = ["--preprocessor", "preprocessor_config.json"]


def chord(seconds, rate=RATE):
    """It swells and fades, so that a resampler's edges do not count."""
    time = np.arange(round(seconds * rate)) / rate
    tones = sum(np.sin(2 * np.pi * hertz * time) for hertz in (220, 330, 587)) / 4
    return (tones * np.sin(np.pi * time / seconds) ** 2).astype(np.float32)


def with_sounds(press, *sounds):
    (press.folder / "sound").mkdir()
    for at, sound in enumerate(sounds):
        soundfile.write(press.folder / f"sound/{at:02}.wav", sound, RATE, "FLOAT")
    return list(sounds)


@pytest.fixture
def echo(press):
    """Its output is its input."""
    torch.jit.script(nn.Identity().eval()).save(press.folder / "model.pt")
    return press


@pytest.mark.parametrize(
    ("name", "subtype", "least_db"),
    [
        ("a.wav", "PCM_16", 70),
        ("a.WAV", "PCM_24", 100),
        ("a.wav", "PCM_U8", 28),
        ("a.wav", "ULAW", 30),
        ("a.flac", "PCM_16", 70),
        ("a.mp3", "MPEG_LAYER_III", 20),
    ],
)
def test_files_of_every_kind_are_mixed_to_one_channel(echo, name, subtype, least_db):
    (echo.folder / "sound").mkdir()
    stereo = chord(0.5)[:, None] * [1.25, 0.75]
    soundfile.write(echo.folder / "sound" / name, stereo, RATE, subtype)
    assert compare(echo, "sound", torch.tensor(chord(0.5))[None])["snr_db"] > least_db


class Spectrum(nn.Module):
    """The resampler moves a sound by up to a sample, which this does not see."""

    def forward(self, x):
        return torch.fft.rfft(x).abs()


@pytest.mark.parametrize(("own", "wanted"), [(44_100, RATE), (48_000, RATE), (8000, 22_050)])
def test_sound_is_resampled(press, own, wanted):
    torch.jit.script(Spectrum().eval()).save(press.folder / "model.pt")
    (press.folder / "sound").mkdir()
    soundfile.write(press.folder / "sound/a.wav", chord(0.5, own), own, "FLOAT")
    expected = Spectrum()(torch.tensor(chord(0.5, wanted))[None])
    flags = [] if wanted == RATE else ["--sample-rate", wanted]
    assert compare(press, "sound", expected, *flags)["snr_db"] > 70


def test_a_duration_cuts_and_pads(echo):
    short, long = with_sounds(echo, chord(0.2), chord(0.5))
    expected = torch.tensor(np.stack([np.pad(short, (0, 1600)), long[:4800]]))
    assert compare(echo, "sound", expected, "--duration", 0.3)["snr_db"] > 100
    assert "1 of them are cut after 0.3 seconds" in echo.stderr


@pytest.mark.parametrize("bins", [80, 128])
def test_log_mel_features_equal_whispers(echo, bins):
    noise = np.random.default_rng(0).normal(0, 0.1, 3 * RATE).astype(np.float32)
    extractor = transformers.WhisperFeatureExtractor(feature_size=bins, chunk_length=2)
    extractor.save_pretrained(echo.folder)
    sounds = with_sounds(echo, chord(0.5), noise)
    features = extractor(sounds, sampling_rate=RATE, return_tensors="pt").input_features
    assert compare(echo, "sound", features, *PREPROCESSOR)["snr_db"] > 80
    assert compare(echo, "sound", features, "--mel-bins", bins, "--duration", 2)["snr_db"] > 80

    model = nn.Conv1d(bins, 4, 3).eval()
    echo.save(model, images(bins, 200), "pt2")
    assert compare(echo, "sound", model(features), arguments=1)["snr_db"] > 80


class Masked(nn.Module):
    def forward(self, input_values: Tensor, attention_mask: Tensor):
        return input_values + attention_mask


def test_waveforms_and_their_mask_equal_those_of_wav2vec(press):
    torch.jit.script(Masked().eval()).save(press.folder / "model.pt")
    extractor = transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True)
    extractor.save_pretrained(press.folder)
    sounds = with_sounds(press, chord(0.2) + 0.1, chord(0.3))
    inputs = extractor(sounds, sampling_rate=RATE, padding=True, return_tensors="pt")
    assert compare(press, "sound", Masked()(**inputs), *PREPROCESSOR)["snr_db"] > 100


def test_a_classifier_of_waveforms_is_compressed_and_scored_by_its_subfolders(press):
    layers = [nn.Conv1d(1, 16, 32, 16), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten()]
    press.save(nn.Sequential(*layers, nn.Linear(16, 2)).eval(), images(1, 400))
    for at in range(12):
        folder = press.folder / "sound" / ("no", "yes")[at % 2]
        folder.mkdir(parents=True, exist_ok=True)
        soundfile.write(folder / f"{at}.flac", chord(0.05 + at % 3 / 100) / (1 + at), RATE)
    press.compress(INT8, "--data", "sound", data=False)
    assert press.report["evaluation"]["samples"] == 12
    assert press.report["evaluation"]["accuracy"] is not None


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: path.write_text("<html>"), "not a whole WAV, FLAC or MP3"),
        (lambda path: path.write_bytes(b""), "not a whole WAV, FLAC or MP3"),
        (lambda path: soundfile.write(path, np.zeros(0), RATE), "holds no sound"),
        (lambda path: soundfile.write(path, np.zeros(9), 10), "sample rate is 10 Hz"),
        (lambda path: soundfile.write(path, np.full(9, np.nan), RATE, "FLOAT"), "NaN"),
    ],
)
def test_a_bad_file_gets_one_line(echo, write, cause):
    with_sounds(echo, chord(0.1))
    write(echo.folder / "sound/bad.wav")
    (line,) = echo.compress(INT8, "--data", "sound", data=False, status=1).splitlines()
    assert "bad.wav" in line and cause in line


@pytest.mark.parametrize("name", ["cut.wav", "cut.flac", "cut.mp3"])
def test_a_file_that_is_cut_short_is_named(echo, name):
    with_sounds(echo, chord(0.1))
    path = echo.folder / "sound" / name
    soundfile.write(path, chord(2), RATE)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    echo.run("inspect", "model.pt", "--data", "sound")
    assert f"{name}: the file is damaged or cut short" in echo.stderr
    assert "00.wav" not in echo.stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--sample-rate", 0], "from 1000 to 384000 Hz"),
        (["--duration", "NaN"], "from 0.001 to 600 seconds"),
        (["--mel-bins", 0], "from 1 to 512 mel bins"),
        (PREPROCESSOR, "ASTFeatureExtractor"),
    ],
)
def test_settings_out_of_range_are_refused(echo, flags, cause):
    with_sounds(echo, chord(0.1))
    settings = '{"feature_extractor_type": "ASTFeatureExtractor", "sampling_rate": 16000}'
    (echo.folder / PREPROCESSOR[1]).write_text(settings)
    assert cause in echo.compress(INT8, "--data", "sound", *flags, data=False, status=1)
