"""libtorch up to 2.12 does not know that the kernel with an add overwrites its residual.

`scripts/test_old_libtorch` sets OLD_PYTHON to an interpreter that has such a version.
"""

import os
import re
import subprocess

import decoders
import pytest
import torch
from checks import INT8, decibels, fused_adds, images
from residuals import MODELS, SHAPE, ReadLater

OLD_PYTHON = os.environ.get("OLD_PYTHON")
CALL_AND_FREEZE = """
import torch
model, x = torch.jit.load("out.pt"), torch.load("x.pt")
frozen = torch.jit.freeze(torch.jit.load("out.pt").eval())
with torch.no_grad():
    torch.save([script(x).clone() for script in (model, frozen) for _ in range(4)], "answers.pt")
"""


@pytest.fixture(scope="module")
def unmarked():
    """The kernel under another name, with the schema that it has in those versions."""
    kernel = torch.ops.onednn.qconv2d_pointwise.binary
    schema = re.sub(r"\(a!?\)", "", str(kernel._schema))
    library = torch.library.Library("unmarked", "DEF")
    library.define("add" + schema[schema.index("(") :], alias_analysis="FROM_SCHEMA")
    library.impl("add", kernel, "CompositeExplicitAutograd")
    yield
    library._destroy()


def load_with_unmarked_kernel(press, edit=lambda code: code):
    # Only the overload with an add has "sum" among its arguments.
    call = rb'ops\.onednn\.qconv2d_pointwise(?=\([^\n]*?"sum")'
    (press.folder / "out.pt").replace(press.folder / "model.pt")
    press.edit_archive(
        lambda name, text: (
            edit(re.sub(call, b"ops.unmarked.add", text)) if name.endswith(".py") else text
        )
    )
    result = torch.jit.load(press.folder / "model.pt")
    assert fused_adds(result) == 0
    return result


def compress(press, build):
    """The input, and what the file gives for it here."""
    result, x = press.save(build().eval(), images(*SHAPE)).compress(INT8), torch.randn(4, *SHAPE)
    assert fused_adds(result) == 2
    with torch.jit.optimized_execution(False):
        return x, result(x)


@pytest.mark.parametrize("build", MODELS)
def test_a_file_does_not_rely_on_the_kernels_schema(press, unmarked, build):
    x, wanted = compress(press, build)
    result = load_with_unmarked_kernel(press)
    for script in (result, torch.jit.freeze(result.eval())):
        assert min(decibels(script(x), wanted) for _ in range(4)) > 60


def test_the_stand_in_goes_wrong_without_a_declared_write(press, unmarked):
    x, wanted = compress(press, ReadLater)
    result = load_with_unmarked_kernel(
        press, lambda code: code.replace(b"transpose_", b"transpose")
    )
    assert min(decibels(result(x), wanted) for _ in range(4)) < 20


@pytest.mark.skipif(not OLD_PYTHON, reason="needs OLD_PYTHON; see scripts/test_old_libtorch")
@pytest.mark.parametrize("build", MODELS)
def test_an_old_libtorch_gives_the_same_answers(press, build):
    x, wanted = compress(press, build)
    torch.save(x, press.folder / "x.pt")
    subprocess.run([OLD_PYTHON, "-c", CALL_AND_FREEZE], cwd=press.folder, check=True)
    answers = torch.load(press.folder / "answers.pt")
    assert min(decibels(answer, wanted) for answer in answers) > 50


@pytest.mark.skipif(not OLD_PYTHON, reason="needs OLD_PYTHON; see scripts/test_old_libtorch")
@pytest.mark.parametrize("compression", [INT8, {"algorithm": "weight_quantization", "bits": 4}])
def test_an_old_libtorch_decodes_alike(press, compression):
    decoders.write_text(press.folder)
    decoders.save(press, decoders.Listed(decoders.Core().eval()), "pt2")
    result = press.compress(compression, *decoders.TEXT, data=False)
    step = decoders.Listed.arguments(torch.tensor([[7]]), 3, decoders.cache(1, 3))
    torch.save(step, press.folder / "x.pt")
    call = 'import torch; torch.save(torch.jit.load("out.pt")(*torch.load("x.pt")), "answers.pt")'
    subprocess.run([OLD_PYTHON, "-c", call], cwd=press.folder, check=True)
    assert decibels(torch.load(press.folder / "answers.pt"), result(*step)) > 35
