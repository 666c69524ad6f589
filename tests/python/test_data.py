"""Arrays, folders, images and text reach the model as they would from Python."""

import json
import shutil
import struct
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from checks import INT8, images, integer_kernels
from PIL import Image, ImageOps
from safetensors.torch import save_file
from torch import Tensor, nn
from torchvision import transforms

TOKENIZER = ["--tokenizer", Path(__file__).parents[1] / "fixtures/tokenizer.json"]
IMAGENET = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


class Answers(nn.Module):
    def __init__(self, answers):
        super().__init__()
        self.answers = answers

    def forward(self, x: Tensor, mask: Tensor | None = None, token_types: Tensor | None = None):
        return self.answers[: x.size(0)]


def compare(press, data, answers, *flags, arguments=None):
    """Scores `model.pt` on one batch of `data`, against the answers that it should give."""
    reference = torch.jit.script(Answers(answers).eval())
    arguments = (
        arguments or len(torch.jit.load(press.folder / "model.pt").forward.schema.arguments) - 1
    )
    reference = torch.jit.trace(reference, (answers,) * arguments)
    reference.save(press.folder / "answers.pt")
    flags = ["--val", data, "--against", "answers.pt", "--batch-size", 16, "--json", *flags]
    scores = json.loads(press.run("eval", "model.pt", *flags))
    assert scores["samples"] == len(answers)
    return scores


def each(save):
    return lambda folder, x: [save(folder / f"{at}", row) for at, row in enumerate(x)]


@pytest.mark.parametrize(
    "write",
    [
        lambda folder, x: np.save(folder / "a", x.astype(np.float64)),
        lambda folder, x: np.save(folder / "a", np.asfortranarray(x.astype(">f4"))),
        lambda folder, x: np.save(folder / "a", x.transpose(0, 2, 3, 1)),
        lambda folder, x: np.savez(folder / "a", x, names=np.array(["n"] * 6)),
        lambda folder, x: np.savez_compressed(folder / "a", input=x, labels=np.zeros(6, np.uint16)),
        lambda folder, x: (np.save(folder / "pics", x), np.save(folder / "labels", np.zeros(6))),
        each(np.save),
        each(lambda path, row: np.savez_compressed(path, input=row[None], labels=[1])),
        each(lambda path, row: np.savez(path, input=row, labels=1)),
    ],
)
def test_arrays_in_any_form(press, write):
    model, x = nn.Sequential(nn.Conv2d(3, 2, 5), nn.Flatten()).eval(), torch.randn(6, 3, 5, 5)
    (press.save(model, images(3, 5, 5)).folder / "data").mkdir()
    write(press.folder / "data", x.numpy())
    (press.folder / "data/.DS_Store").write_text("litter")
    assert compare(press, "data", model(x))["snr_db"] > 100


class GraphNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, nodes: Tensor, edges: Tensor, steps: int):
        return self.layer(nodes).index_add(0, edges[0], nodes[edges[1]]) * steps


def test_a_file_may_be_one_whole_call(press):
    torch.jit.script(GraphNet().eval()).save(press.folder / "model.pt")
    (press.folder / "calls").mkdir()
    for count in (5, 9, 30):
        edges = torch.randint(count, (2, 3 * count), dtype=torch.int32)
        call = {"nodes": torch.randn(count, 8), "edges": edges, "steps": torch.tensor(2)}
        save_file(call, press.folder / f"calls/{count}.safetensors")
    assert integer_kernels(press.compress(INT8, "--data", "calls", data=False)) == 1
    assert press.report["evaluation"]["samples"] == 3


def test_files_may_differ_in_shape_even_in_training(press):
    (press.save(nn.Conv1d(2, 8, 3).eval(), images(2, 9)).folder / "data").mkdir()
    for at, (count, length) in enumerate([(5, 9), (7, 20), (6, 9)]):
        np.save(
            press.folder / f"data/{at}", np.random.default_rng(at).normal(size=(count, 2, length))
        )
    press.compress(INT8, "--train", "data", "--batch-size", 4, "--epochs", 1, data=False)
    assert press.report["evaluation"]["samples"] == 18
    np.save(press.folder / "data/wrong", np.zeros((2, 3, 9)))
    assert "wrong.npy" in press.compress(INT8, "--data", "data", data=False, status=1)


def photo(width=48, height=40):
    noise = np.random.default_rng(0).integers(0, 256, (5, 6, 3), np.uint8)
    return Image.fromarray(noise).resize((width, height), Image.Resampling.BICUBIC)


def rotated():
    exif = Image.Exif()
    exif[0x0112] = 6
    return exif


def prepared(files):
    steps = transforms.Compose(
        [transforms.Resize(20), transforms.CenterCrop(16), transforms.ToTensor()]
    )
    return torch.stack([steps(ImageOps.exif_transpose(image).convert("RGB")) for image in files])


def test_images_of_every_kind_equal_torchvision(press):
    model = nn.Conv2d(3, 3, 1, bias=False).eval()
    root = press.save(model, images(3, 16, 16)).folder / "photos"
    for name in ("cat", "dog", ".cache"):
        (root / name).mkdir(parents=True)
    photo().save(root / "cat/0.JPG", quality=95, exif=rotated())
    photo().convert("CMYK").save(root / "cat/1.jpeg", quality=95)
    photo(31, 77).convert("RGBA").save(root / "cat/2.png")
    photo().convert("P").save(root / "cat/3.png")
    photo().save(root / "dog/4.webp", lossless=True)
    photo().convert("LA").save(root / "dog/5.jpg", "PNG")
    files = [Image.open(path) for path in sorted(root.glob("*/*"))] + [photo().convert("L")]
    Image.fromarray(np.array(files[-1], np.uint16) * 257).save(root / "dog/6.png")
    for stray in (".DS_Store", "cat/._0.JPG", ".cache/7.png", "notes.md"):
        (root / stray).write_text("litter")
    sizes = ["--resize", 20, "--crop", 16]
    assert compare(press, "photos", model(IMAGENET(prepared(files))), *sizes)["snr_db"] > 35
    assert "7 images, with --resize 20 --crop 16 --mean 0.485,0.456,0.406" in press.stderr
    assert "2 subfolders are the classes" in press.stderr
    flags = [*sizes, "--mean", 0.5, "--std", "0.5,0.5,0.5"]
    assert compare(press, "photos", model(prepared(files) * 2 - 1), *flags)["snr_db"] > 35


class Preparing(nn.Module):
    def __init__(self, prepare, channels=3):
        super().__init__()
        self.prepare, self.layer = prepare, nn.Conv2d(channels, 3, 1)

    def forward(self, x):
        return self.layer(self.prepare(x))


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (lambda: Preparing(lambda x: (x - 0.45) / 0.22), lambda x: x),
        (lambda: Preparing(lambda x: x / 127.5 - 1), lambda x: x * 255),
        (lambda: Preparing(lambda x: x - 115), lambda x: x * 255),
        (lambda: Preparing(lambda x: x * 0.45 - 0.03), IMAGENET),
        (lambda: Preparing(lambda x: x.movedim(3, 1)), lambda x: IMAGENET(x).movedim(1, 3)),
        (lambda: Preparing(lambda x: 2 * x - 1, 1), transforms.Grayscale()),
    ],
)
def test_images_suit_the_model(press, model, expected):
    model, x = model().eval(), expected(prepared([photo()]))
    (press.save(model, images(*x.shape[1:])).folder / "photos").mkdir()
    photo().save(press.folder / "photos/0.png")
    assert compare(press, "photos", model(x), "--resize", 20, "--crop", 16)["snr_db"] > 35


def png_of_size(side):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = chunk(b"IHDR" + struct.pack(">IIBBBBB", side, side, 1, 0, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT" + zlib.compress(bytes(9)))


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"<html>", "not a whole JPEG"), (png_of_size(30), "damaged"), (png_of_size(50000), "limit")],
)
def test_a_bad_image_is_named(press, content, cause):
    (press.save(nn.Conv2d(3, 3, 1).eval(), images(3, 4, 4)).folder / "photos").mkdir()
    (press.folder / "photos/bad.png").write_bytes(content)
    message = press.compress(INT8, "--data", "photos", data=False, status=1)
    assert "bad.png" in message and cause in message


def test_an_archive_that_expands_too_far_is_refused(press):
    press.save(nn.Linear(2, 2).eval(), images(2))
    with zipfile.ZipFile(press.folder / "bomb.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", b"0")
        archive.getinfo("x.npy").file_size = 3 << 30
    assert "past the limit" in press.compress(INT8, "--data", "bomb.npz", data=False, status=1)
    assert "past the limit" in press.compress(INT8, model="bomb.npz", status=1)


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.sides = nn.Embedding(16, 2), nn.Embedding(2, 2)

    def forward(self, input_ids, attention_mask, token_type_ids):
        return (
            (self.words(input_ids) + self.sides(token_type_ids)) * attention_mask[..., None]
        ).sum(1)


TSV = 'a good film\t1\n"bad" , bad\t0\ngood\t1\nfilm\t0\n'
CSV = 'idx,Sentence,label\n0,a good film,1\n1,"""bad"" , bad",0\n2,good,1\n3,film,0\n'
IDS = [[2, 4, 5, 7], [2, 1, 6, 1, 1, 6], [2, 5], [2, 7]]


@pytest.fixture
def words(press):
    model = Words().eval()
    torch.jit.trace(model, (torch.ones(2, 3).long(),) * 3).save(press.folder / "model.pt")

    def answer(ids, sides=None):
        ids = torch.tensor([ids])
        return model(ids, torch.ones_like(ids), torch.tensor([sides]) if sides else ids * 0)

    return answer


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", TSV.encode()),
        ("a.txt", TSV.replace("\t1", "\tpos").replace("\t0", "\tneg").encode()),
        ("a.TSV", ("\n" + TSV).replace("\n", "\r\n\r\n").encode("utf-16")),
        ("a.csv", CSV.encode("utf-8-sig")),
        ("a.csv", ("# from a survey\n" + CSV.replace("\n", ",\n")).encode()),
        ("a.csv", CSV.replace(",", ";").replace(" ; ", " , ").encode()),
        (
            "a.jsonl",
            "\n".join(
                json.dumps({"label": int(row[-1]), "text": row[:-2]}) for row in TSV.splitlines()
            ).encode(),
        ),
    ],
)
def test_text_however_it_was_saved(press, words, name, content):
    (press.folder / name).write_bytes(content)
    answers = torch.cat([words(ids) for ids in IDS])
    scores = compare(press, name, answers, *TOKENIZER)
    assert scores["snr_db"] > 100
    assert scores["accuracy"] == (answers.argmax(1) == torch.tensor([1, 0, 1, 0])).float().mean()


def test_lines_pairs_and_a_greatest_length(press, words):
    (press.folder / "lines.txt").write_text("a good film\n\n# bad\n")
    answers = torch.cat([words([2, 4, 5]), words([2, 1, 6])])
    assert compare(press, "lines.txt", answers, *TOKENIZER, "--max-length", 3)["snr_db"] > 100
    (press.folder / "pairs.csv").write_text("left,note,right\na film,x y,good\n")
    flags = ["eval", "model.pt", "--val", "pairs.csv", *TOKENIZER]
    press.run(*flags, status=1)
    assert "--text-column" in press.stderr
    columns = ["--text-column", "left", "--text-column", "right"]
    answers = words([2, 4, 7, 3, 5], [0, 0, 0, 1, 1])
    assert compare(press, "pairs.csv", answers, *TOKENIZER, *columns)["snr_db"] > 100


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", b"text,label\ngood,1\ngood, bad,0\n", "line 3 has 3 cells"),
        ("a.csv", b"text,label\ngood,1\nbad,\n", "line 3 has nothing in the column `label`"),
        ("a.txt", b"good\ncaf\xe9\n", "line 2 is not text in UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n{"text": \n', "line 2 is not JSON"),
        ("a.txt", b"\n\n", "holds no text"),
    ],
)
def test_bad_text_gets_its_line(press, words, name, content, cause):
    (press.folder / name).write_bytes(content)
    assert cause in press.compress(INT8, "--data", name, *TOKENIZER, data=False, status=1)


def test_a_language_model_is_scored_on_its_next_tokens(press):
    model = nn.Embedding(1000, 1000).eval()
    torch.jit.trace(model, torch.ones(2, 3).long()).save(press.folder / "model.pt")
    (press.folder / "lines.txt").write_text("a good film\nbad\n")
    scores = json.loads(press.run("eval", "model.pt", "--val", "lines.txt", *TOKENIZER, "--json"))
    loss = nn.functional.cross_entropy(
        model(torch.tensor([2, 4, 5, 2])), torch.tensor([4, 5, 7, 6])
    )
    assert scores["metric"]["score"] == pytest.approx(loss.exp().item(), 1e-4)


def test_data_is_never_overwritten(press):
    (press.save(nn.Linear(2, 2).eval(), images(2)).folder / "data").mkdir()
    shutil.copy(press.folder / "data.safetensors", press.folder / "data")
    press.run("compress", "model.pt", "--data", "data", "-o", "data/data.safetensors", status=1)
    assert "already reads" in press.stderr


def test_left_padding_keeps_the_labels_of_a_language_model(press):
    class Causal(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.places = nn.Embedding(1000, 1000), nn.Embedding(6, 1000)

        def forward(self, input_ids, attention_mask, position_ids):
            x = (self.words(input_ids) + self.places(position_ids)) * attention_mask[..., None]
            return x.view(-1, 6, 1000).cumsum(1)

    class Peeking(Causal):
        """The padding sees nothing, but each token sees those that follow it."""

        def forward(self, input_ids, attention_mask, position_ids):
            whole = super().forward(input_ids, attention_mask, position_ids)[:, -1:]
            return whole * attention_mask[..., None]

    padding = {"strategy": {"Fixed": 6}, "direction": "Left", "pad_id": 0, "pad_type_id": 0}
    settings = json.loads(TOKENIZER[1].read_text()) | {"padding": padding | {"pad_token": "[PAD]"}}
    (press.folder / "left.json").write_text(json.dumps(settings))
    (press.folder / "lines.txt").write_text("a good film\nbad\n")
    ids = torch.tensor([[0, 0, 2, 4, 5, 7], [0, 0, 0, 0, 2, 6]])
    mask = (ids > 0).long()
    call = ids, mask, (mask.cumsum(1) - 1).clamp_min(0)
    flags = ["eval", "model.pt", "--val", "lines.txt", "--tokenizer", "left.json", "--json"]
    model = Causal().eval()
    torch.jit.trace(model, call).save(press.folder / "model.pt")
    is_scored = mask[:, :-1].bool()
    loss = nn.functional.cross_entropy(model(*call)[:, :-1][is_scored], ids[:, 1:][is_scored])
    score = json.loads(press.run(*flags))["metric"]["score"]
    assert score == pytest.approx(loss.exp().item(), 1e-4)
    torch.jit.trace(Peeking().eval(), call).save(press.folder / "model.pt")
    assert "perplexity" not in press.run(*flags, "--against", "model.pt")


SAVERS = {
    "a.safetensors": lambda path, arrays: save_file(
        {name: torch.from_numpy(array) for name, array in arrays.items()}, path
    ),
    "a.npz": lambda path, arrays: np.savez(path, **arrays),
    "arrays": lambda path, arrays: (
        path.mkdir(exist_ok=True),
        [np.save(path / name, arrays[name]) for name in ("input", "labels")],
    ),
}


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize("dtype", [np.uint16, np.uint32, np.uint64])
def test_unsigned_integers_keep_their_values(press, name, dtype):
    class Digits(nn.Module):
        def forward(self, input):
            return torch.stack([input % 7, input % 11], 1).float()

    highest = min(np.iinfo(dtype).max, np.iinfo(np.int64).max)
    x = torch.tensor([0, 5, highest // 2 + 1, highest])
    torch.jit.trace(Digits().eval(), x).save(press.folder / "model.pt")
    arrays = {
        "input": x.numpy().astype(dtype),
        "labels": Digits()(x).argmax(1).numpy().astype(dtype),
        "hashes": np.full(4, np.iinfo(dtype).max, dtype),
    }
    SAVERS[name](press.folder / name, arrays)
    scores = compare(press, name, Digits()(x))
    assert scores["snr_db"] > 100 and scores["accuracy"] == 1
    if dtype == np.uint64:
        SAVERS[name](press.folder / name, arrays | {"labels": arrays["hashes"].copy()})
        press.run("eval", "model.pt", "--val", name, status=1)
        assert f"`labels` holds {2**64 - 1}, which does not fit in int64" in press.stderr


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_that_is_cut_short_is_named_once(press, progressive):
    root = press.save(nn.Conv2d(3, 3, 1).eval(), images(3, 16, 16)).folder / "photos"
    root.mkdir()
    photo(200, 200).save(root / "whole.jpg", progressive=progressive)
    (root / "cut.jpg").write_bytes((root / "whole.jpg").read_bytes()[:-200])
    press.compress(INT8, "--data", "photos", "--val", "photos", "--crop", 16, data=False)
    assert press.stderr.count("cut.jpg") == 1 and "whole.jpg" not in press.stderr


@pytest.mark.parametrize("extension", ["png", "npy", "txt"])
def test_a_dangling_link_matters_only_if_it_would_be_read(press, words, extension):
    root = press.folder / "data"
    root.mkdir()
    flags = {"png": ["--crop", 4], "npy": [], "txt": TOKENIZER}[extension]
    if extension == "txt":
        (root / "a.txt").write_text("good\n")
    else:
        press.save(nn.Conv2d(3, 3, 1).eval(), images(3, 4, 4))
        photo().save(root / "a.png") if flags else np.save(root / "a", np.ones((1, 3, 4, 4)))
    for name in ("notes.md", "latest", f".#a.{extension}"):
        (root / name).symlink_to("gone")
    (root / "circle").symlink_to("circle")
    command = ["eval", "model.pt", "--val", "data", "--against", "model.pt", "--json", *flags]
    assert json.loads(press.run(*command))["samples"] == 1
    (root / f"b.{extension}").symlink_to("gone")
    press.run(*command, status=1)
    assert f"b.{extension}: it links to gone, which is missing" in press.stderr


@pytest.mark.parametrize(
    "entry",
    [
        {"dtype": "F32", "shape": [-1], "data_offsets": [0, 4]},
        {"dtype": "F32", "shape": [1], "data_offsets": [0]},
        {"dtype": "float", "shape": [1], "data_offsets": [0, 4]},
        7,
    ],
)
def test_a_bad_safetensors_header_is_told_in_plain_words(press, entry):
    header = json.dumps({"x": entry}).encode()
    press.save(nn.Linear(2, 2).eval(), images(2))
    (press.folder / "data.safetensors").write_bytes(struct.pack("<Q", len(header)) + header)
    assert press.compress(INT8, status=1).strip().endswith("a shape and offsets that agree")
