"""Images of any shape, and Hugging Face's settings for them, reach the model as from Python."""

import json

import pytest
import torch
import transformers
from checks import INT8, images
from PIL import Image, ImageOps
from test_data import IMAGENET, compare, photo
from torch import Tensor, nn
from torchvision.transforms import functional

PLAIN = ["--mean", 0, "--std", 1]
BILINEAR = Image.Resampling.BILINEAR


def with_photos(press, *sizes):
    (press.folder / "photos").mkdir()
    photos = [photo(*size) for size in sizes]
    for at, one in enumerate(photos):
        one.save(press.folder / f"photos/{at}.png")
    return photos


def letterboxed(image):
    small = ImageOps.contain(image, (32, 16), BILINEAR)
    whole = Image.new("RGB", (32, 16), (114, 114, 114))
    whole.paste(small, ((32 - small.width) // 2, (16 - small.height) // 2))
    return whole


@pytest.mark.parametrize(
    ("flags", "prepare"),
    [
        (["--crop", "12x24"], lambda x: functional.center_crop(x.resize((24, 20), 2), [12, 24])),
        (
            ["--resize", 20, "--crop", "12x30"],
            lambda x: functional.center_crop(functional.resize(x, 20), [12, 30]),
        ),
        (["--resize", "10x30"], lambda x: x.resize((30, 10), BILINEAR)),
        (["--resize", 20, "--crop", "none"], lambda x: functional.resize(x, 20)),
        (["--crop", "none"], lambda x: x),
        (["--letterbox", "--crop", "16x32"], letterboxed),
    ],
)
def test_a_geometry_equals_that_of_torchvision(press, flags, prepare):
    model = nn.Conv2d(3, 3, 1, bias=False).eval()
    (one,) = with_photos(press.save(model, images(3, 8, 8)), (48, 40))
    x = functional.to_tensor(prepare(one))[None]
    assert compare(press, "photos", model(x), *flags, *PLAIN)["snr_db"] > 40


class Exported(nn.Module):
    def __init__(self, is_channels_last):
        super().__init__()
        self.layer, self.is_channels_last = nn.Conv2d(3, 3, 1), is_channels_last

    def forward(self, x):
        x = x.permute(0, 3, 1, 2) if self.is_channels_last else x
        return self.layer(x / 255 if x.dtype == torch.uint8 else x)


@pytest.mark.parametrize("is_channels_last", [False, True])
@pytest.mark.parametrize("is_bytes", [False, True])
def test_an_export_gives_the_shape_the_layout_and_the_type(press, is_channels_last, is_bytes):
    model = Exported(is_channels_last).eval()
    (one,) = with_photos(press, (48, 24))
    small = one.resize((24, 12), BILINEAR)
    x = (functional.pil_to_tensor(small) if is_bytes else IMAGENET(functional.to_tensor(small)))[
        None
    ]
    x = x.movedim(1, 3).contiguous() if is_channels_last else x
    press.save(model, lambda count: x.repeat(count, 1, 1, 1), "pt2")
    assert compare(press, "photos", model(x), arguments=1)["snr_db"] > 35
    assert "--crop 12x24" in press.stderr
    assert press.compress(INT8, "--data", "photos", data=False)(x).shape == (1, 3, 12, 24)


class OnlyBytes(Exported):
    def forward(self, x):
        assert x.dtype == torch.uint8
        return self.layer(x / 255)


def test_a_script_that_insists_on_uint8_gets_it(press):
    model = OnlyBytes(False).eval()
    x = functional.pil_to_tensor(with_photos(press, (8, 8))[0])[None]
    press.save(model, lambda count: x.repeat(count, 1, 1, 1), "scripted")
    assert compare(press, "photos", model(x), "--crop", "none")["snr_db"] > 100
    flags = ["--data", "photos", "--mean", 0.5]
    assert "uint8" in press.compress(INT8, *flags, data=False, status=1)


def test_images_of_many_shapes_are_compressed_and_trained_on(press):
    layers = [nn.Conv2d(3, 16, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    press.save(nn.Sequential(*layers, nn.Linear(16, 4)).eval(), images(3, 8, 8))
    with_photos(press, *[(20 + at, 30 - at % 3) for at in range(12)])
    press.compress(INT8, "--data", "photos", "--crop", "none", data=False)
    assert press.report["evaluation"]["samples"] == 12
    flags = ["--train", "photos", "--crop", "none", "--epochs", 1, "--batch-size", 4]
    press.compress(INT8, *flags, data=False)
    assert len(press.report["training"]) == 1


PROCESSORS = {
    "vit": lambda: transformers.ViTImageProcessor(size={"height": 12, "width": 20}),
    "clip": lambda: transformers.CLIPImageProcessor(size={"shortest_edge": 21}, crop_size=16),
    "convnext": lambda: transformers.ConvNextImageProcessor(size={"shortest_edge": 16}),
    "deit": lambda: transformers.DeiTImageProcessor(size=20, crop_size=17),
    "detr": lambda: transformers.DetrImageProcessor(size={"shortest_edge": 24, "longest_edge": 30}),
    "raw": lambda: transformers.ViTImageProcessor(size=16, do_rescale=False, do_normalize=False),
}


@pytest.mark.parametrize("name", PROCESSORS)
def test_a_preprocessor_file_gives_what_its_processor_does(press, name):
    model, processor = nn.Conv2d(3, 3, 1, bias=False).eval(), PROCESSORS[name]()
    photos = with_photos(press.save(model, images(3, 8, 8)), (61, 40))
    processor.save_pretrained(press.folder)
    x = processor(photos, return_tensors="pt").pixel_values.float()
    flags = ["--preprocessor", "preprocessor_config.json"]
    assert compare(press, "photos", model(x), *flags)["snr_db"] > 35


class Masked(nn.Module):
    def forward(self, pixel_mask: Tensor, pixel_values: Tensor):
        return pixel_values + pixel_mask[:, None]


def test_a_model_with_a_mask_gets_padded_batches(press):
    torch.jit.script(Masked().eval()).save(press.folder / "model.pt")
    processor = PROCESSORS["detr"]()
    processor.save_pretrained(press.folder)
    inputs = processor(with_photos(press, (61, 40), (30, 44)), return_tensors="pt")
    flags = ["--preprocessor", "preprocessor_config.json"]
    assert compare(press, "photos", Masked()(**inputs), *flags)["snr_db"] > 35


@pytest.mark.parametrize(
    ("settings", "flags", "printed"),
    [
        ({"size": 8}, [], "--resize 8x8 --crop none"),
        ({"size": 8, "max_size": 9}, [], "--resize 8 (the longer side at most 9) --crop none"),
        ({"size": {"shortest_edge": 8}}, ["--resize", 6], "--resize 6 --crop none"),
        ({"size": 8, "image_mean": 0.5, "image_std": 0.5}, ["--std", 2], "--mean 0.5 --std 2"),
        ({"image_processor": {"size": [4, 6]}}, [], "--resize 4x6"),
    ],
)
def test_older_files_and_flags_beside_them(press, settings, flags, printed):
    with_photos(press.save(nn.Conv2d(3, 3, 1).eval(), images(3, 8, 8)), (16, 16))
    (press.folder / "settings.json").write_text(json.dumps(settings), "utf-8-sig")
    press.run("inspect", "model.pt", "--data", "photos", "--preprocessor", "settings.json", *flags)
    assert printed in press.stderr


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ('{"size": 8, "do_flip_channel_order": true}', "`do_flip_channel_order`"),
        ('{"size": 99999}', "from 1 to 8192"),
        ('{"size": "large"}', "size: the value has none of the forms"),
        ('{"size": 8, "image_mean": 0, "image_std": 0}', "above 0"),
        ('{"size": 8, "do_normalize": true}', "needs `image_mean`"),
        ('{"sampling_rate": 16000, "feature_size": 1}', "no settings for images"),
        ('{"size": 8', "line 1"),
    ],
)
def test_a_bad_preprocessor_file_gets_one_line(press, settings, cause):
    with_photos(press.save(nn.Conv2d(3, 3, 1).eval(), images(3, 8, 8)), (16, 16))
    (press.folder / "settings.json").write_text(settings)
    flags = ["--data", "photos", "--preprocessor", "settings.json"]
    (line,) = press.compress(INT8, *flags, data=False, status=1).splitlines()
    assert "settings.json" in line and cause in line
