"""The metrics of ranking, detection and multi-label models equal scikit-learn's and COCO's."""

import json

import numpy as np
import pytest
import torch
from checks import INT8, correlated
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from safetensors.torch import save_file
from sklearn.metrics import f1_score, ndcg_score
from test_data import TOKENIZER, Words
from torch import Tensor, nn
from torchvision.ops import batched_nms, box_convert


class Lookup(nn.Module):
    """Its input is the number of a sample."""

    def __init__(self, table):
        super().__init__()
        self.table = table

    def forward(self, x):
        return self.table[x]


def score(press, model, reference, count, *flags, status=0, **columns):
    torch.jit.script(model.eval()).save(press.folder / "model.pt")
    torch.jit.script(reference.eval()).save(press.folder / "original.pt")
    save_file({"x": torch.arange(count), **columns}, press.folder / "data.safetensors")
    flags = ["--val", "data.safetensors", "--against", "original.pt", "--json", *flags]
    printed = press.run("eval", "model.pt", *flags, status=status)
    return press.stderr if status else json.loads(printed)["metric"]


@pytest.mark.parametrize("has_labels", [True, False])
@pytest.mark.parametrize("width", [1, 2])
def test_ndcg_equals_scikit_learns(press, has_labels, width):
    queries, documents, depth = 7, 13, 5
    wanted = torch.randn(queries, documents)
    # Rounding makes ties.
    found = (wanted + torch.randn(queries, documents)).round()
    places = wanted.argsort(descending=True).argsort()
    gains = torch.randint(0, 4, wanted.shape) if has_labels else (depth - places).clamp(min=0)
    order = torch.randperm(wanted.numel())
    columns = {"groups": order // documents * 3}
    columns |= {"labels": gains.flatten()[order]} if has_labels else {}

    def reranker(scores):
        scores = scores.flatten()[order, None]
        return Lookup(scores if width == 1 else torch.cat([-scores, scores], 1))

    models = [reranker(found), reranker(wanted), len(order)]
    metric = score(press, *models, "--metric", f"ndcg@{depth}", **columns)
    assert metric["score"] == pytest.approx(100 * ndcg_score(gains, found, k=depth))
    assert metric["reference_score"] == pytest.approx(100 * ndcg_score(gains, wanted, k=depth))
    assert score(press, *models, **columns)["name"] == "ndcg@10"
    assert "no argument" not in press.stderr


class Reranker(Words):
    def __init__(self):
        super().__init__()
        self.words, self.sides = nn.Embedding(16, 32), nn.Embedding(2, 32)
        self.head = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, input_ids, attention_mask, token_type_ids):
        return self.head(super().forward(input_ids, attention_mask, token_type_ids))


def sentences(count, seed):
    words = np.random.default_rng(seed).choice(["a", "good", "bad", "film"], (count, 6))
    return [" ".join(row) for row in words]


@pytest.mark.parametrize("column", ["qid", "query"])
def test_a_reranker_is_held_to_a_budget_and_its_queries_are_held_back_whole(press, column):
    torch.jit.trace(Reranker().eval(), (torch.ones(2, 3).long(),) * 3).save(
        press.folder / "model.pt"
    )
    for seed, name in enumerate(["data.csv", "val.csv"]):
        queries = [" ".join(["film"] * (1 + at // 7)) for at in range(70)]
        rows = zip(queries, sentences(70, seed), strict=True)
        lines = [f"{len(query)},{query},{passage}\n" for query, passage in rows]
        (press.folder / name).write_text("qid,query,passage\n" + "".join(lines))
    flags = ["--data", "data.csv", *TOKENIZER, "--group-column", column]
    press.compress(INT8, *flags, data=False)
    assert "`query` with `passage`, and no labels" in press.stderr
    assert press.report["evaluation"]["samples"] == 14
    press.compress(INT8, *flags, "--val", "val.csv", "--max-drop", 2, data=False)
    metric = press.report["evaluation"]["metric"]
    assert metric["name"] == "ndcg@10" and metric["score"] >= 98
    assert "only one row" not in press.stderr
    with (press.folder / "data.csv").open("a") as file:
        file.write("n/a,bad,a film\n")
    press.run("inspect", "model.pt", *flags)
    assert "1 of its 11 queries have only one row" in press.stderr


@pytest.mark.parametrize("has_labels", [True, False])
@pytest.mark.parametrize("last", [lambda x: x, torch.sigmoid])
def test_f1_equals_scikit_learns(press, has_labels, last):
    wanted = torch.randn(50, 6) - 0.5
    found = wanted + torch.randn(50, 6)
    truth = (wanted + (torch.randn(50, 6) if has_labels else 0) > 0).long()
    columns = {"labels": truth} if has_labels else {}
    metric = score(
        press, Lookup(last(found)), Lookup(last(wanted)), 50, "--metric", "f1", **columns
    )
    assert metric["score"] == pytest.approx(100 * f1_score(truth, found > 0, average="micro"))


@pytest.mark.parametrize("last", [nn.Identity, nn.Sigmoid])
def test_multi_label_data_trains(press, last):
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 5), last()).eval()
    press.save(model, correlated)
    x = correlated(1024)
    labels = (x[:, :5] > x[:, :5].median(0).values).float()
    save_file({"x": x[:768], "labels": labels[:768]}, press.folder / "train.safetensors")
    save_file({"x": x[768:], "labels": labels[768:]}, press.folder / "val.safetensors")
    flags = ["--train", "train.safetensors", "--val", "val.safetensors", "--epochs", 10]
    result = press.compress(INT8, *flags, optimizer={"type": "Adam", "base_lr": 0.01})
    threshold = 0.5 if last is nn.Sigmoid else 0
    reached = 100 * f1_score(labels[768:], result(x[768:]) > threshold, average="micro")
    metric = press.report["evaluation"]["metric"]
    assert (metric["name"], metric["score"]) == ("f1", pytest.approx(reached, abs=0.2))
    assert reached > 85 > metric["reference_score"]


@pytest.mark.parametrize(
    ("name", "text", "columns"),
    [
        ("a.csv", "text,toxic,rude\ngood,1,0\nbad,TRUE,1\nfilm,0,0\n", ["toxic", "rude"]),
        ("a.csv", 'text,y\ngood,"[1, 0]"\nbad,"[1, 1]"\nfilm,"[0, 0]"\n', ["y"]),
        (
            "a.jsonl",
            '{"text":"good","y":[1,0]}\n{"text":"bad","y":[1,1]}\n{"text":"film","y":[0,0]}',
            ["y"],
        ),
    ],
)
def test_several_labels_in_a_table(press, name, text, columns):
    model = Words().eval()
    model.words.weight.fill_(1), model.sides.weight.zero_()
    torch.jit.trace(model, (torch.ones(2, 3).long(),) * 3).save(press.folder / "model.pt")
    (press.folder / name).write_text(text)
    flags = [flag for column in columns for flag in ("--label-column", column)]
    printed = press.run("eval", "model.pt", "--val", name, *TOKENIZER, *flags, "--json")
    assert json.loads(printed)["metric"]["score"] == pytest.approx(100 * 2 * 3 / (6 + 3))


IMAGES, BOXES, CLASSES = 9, 30, 3


class Detr(nn.Module):
    def __init__(self, boxes, logits, has_no_object=True):
        super().__init__()
        no_object = torch.full_like(logits[..., :1], 1)
        self.logits = torch.cat([logits + 1, no_object], -1) if has_no_object else logits
        self.boxes, self.has_no_object = boxes, has_no_object

    def forward(self, x):
        return self.logits[x], self.boxes[x]

    def objects(self, image):
        corners = box_convert(self.boxes[image], "cxcywh", "xyxy")
        if self.has_no_object:
            return corners, *self.logits[image].softmax(-1)[:, :-1].max(-1)
        classes = torch.arange(CLASSES).repeat(BOXES)
        return (
            corners.repeat_interleave(CLASSES, 0),
            self.logits[image].sigmoid().flatten(),
            classes,
        )


class Yolo(Lookup):
    def __init__(self, boxes, logits, version=8):
        self.corners = box_convert(boxes, "cxcywh", "xyxy")
        self.scores, self.classes = logits.sigmoid().max(-1)
        self.version = version
        root = self.scores[..., None].sqrt()
        parts = {
            5: [boxes, root, logits.sigmoid() / root],
            8: [boxes, logits.sigmoid()],
            10: [self.corners, self.scores[..., None], self.classes[..., None].float()],
        }
        table = torch.cat(parts[version], -1)
        super().__init__(table.mT.contiguous() if version == 8 else table)

    def objects(self, image):
        found = self.corners[image], self.scores[image], self.classes[image]
        kept = slice(None) if self.version == 10 else batched_nms(*found, 0.7)
        return [part[kept] for part in found]


class Torchvision(Yolo):
    def __init__(self, boxes, logits):
        super().__init__(boxes, logits, 10)

    def forward(self, x):
        found: list[dict[str, Tensor]] = []
        for image in x:
            kept = self.scores[image] > 0.2
            boxes, scores = self.corners[image][kept], self.scores[image][kept]
            found.append({"boxes": boxes, "labels": self.classes[image][kept], "scores": scores})
        return torch.jit.annotate(dict[str, Tensor], {}), found

    def objects(self, image):
        return [part[self.scores[image] > 0.2] for part in super().objects(image)]


def coco_map(found, truth):
    def rows(images):
        return [
            {"image_id": at, "category_id": int(kind), "bbox": box.tolist(), "score": float(sure)}
            for at, (boxes, scores, classes) in enumerate(images)
            for box, sure, kind in zip(
                box_convert(boxes, "xyxy", "xywh"), scores, classes, strict=True
            )
            if sure >= 0.001
        ]

    labelled = COCO()
    labelled.dataset = {
        "info": {},
        "images": [{"id": at} for at in range(IMAGES)],
        "categories": [{"id": at} for at in range(CLASSES)],
        "annotations": [
            row | {"id": at, "area": 1, "iscrowd": 0} for at, row in enumerate(rows(truth), 1)
        ],
    }
    labelled.createIndex()
    evaluation = COCOeval(labelled, labelled.loadRes(rows(found)), "bbox")
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    return 100 * evaluation.stats[0]


@pytest.mark.parametrize("has_labels", [True, False])
@pytest.mark.parametrize(
    "detector",
    [
        Detr,
        lambda *parts: Detr(*parts, has_no_object=False),
        Yolo,
        lambda *parts: Yolo(*parts, version=5),
        lambda *parts: Yolo(*parts, version=10),
        Torchvision,
    ],
    ids=["detr", "sigmoid-detr", "yolov8", "yolov5", "yolov10", "torchvision"],
)
def test_map_equals_cocos(press, detector, has_labels):
    boxes = torch.rand(IMAGES, BOXES, 4) * 0.2 + 0.3
    logits = 2 * torch.randn(IMAGES, BOXES, CLASSES) - 2.5
    original = detector(boxes, logits)
    model = detector(boxes + 0.01 * torch.randn_like(boxes), logits + torch.randn_like(logits))
    truth, labels = [], torch.full((IMAGES, BOXES * CLASSES, 5), -1.0)
    for image in range(IMAGES):
        corners, scores, classes = original.objects(image)
        is_there = scores >= (0.3 if has_labels else 0.5)
        truth.append((corners[is_there], scores[is_there], classes[is_there]))
        labels[image, : is_there.sum()] = torch.cat([classes[:, None], corners], 1)[is_there]
    columns = {"labels": labels} if has_labels else {}
    metric = score(press, model, original, IMAGES, "--metric", "map", **columns)
    expected = coco_map([model.objects(image) for image in range(IMAGES)], truth)
    assert 20 < expected < 90
    assert metric["score"] == pytest.approx(expected, abs=1e-3)
    assert metric["reference_score"] == pytest.approx(100)
    if detector is Torchvision:
        assert score(press, model, original, IMAGES, **columns) == metric


@pytest.mark.parametrize(
    ("metric", "width", "columns", "cause"),
    [
        ("ndcg@3", 1, {"groups": torch.arange(8)}, "no query has documents"),
        ("ndcg@3", 5, {"groups": torch.arange(8)}, "one score for each sample"),
        ("ndcg@3", 1, {"groups": torch.ones(8).long(), "labels": -torch.ones(8)}, "from 0 up"),
        ("f1", 5, {"labels": torch.arange(8)}, "a 0 or a 1 for each class"),
        ("f1", 1, {"labels": torch.arange(8)}, "a label is 2"),
    ],
)
def test_data_that_does_not_fit_a_metric(press, metric, width, columns, cause):
    model = Lookup(torch.randn(8, width))
    assert cause in score(press, model, model, 8, "--metric", metric, status=1, **columns)
