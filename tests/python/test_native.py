"""`--export native`, and the operators of `libtchpress_kernels.so`."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from checks import INT8, TRAIN, assert_close, correlated, decibels, images, operators
from conftest import TARGET
from encoders import MASKS, Encoder, save, sentences
from torch import nn
from zoo import CASES

NATIVE = ["--export", "native"]
INT4 = {"algorithm": "weight_quantization", "bits": 4}
OPS = torch.ops.tchpress
# Files name these, so none may change or go.
SCHEMAS = """\
first_call_register_from_the_crate_tchpress_kernels_v1() -> bool
pack_int8_v1(Tensor codes, Tensor scales, Tensor bias, Tensor? input_factors) -> Tensor
linear_int8_v1(Tensor input, Tensor packed, int max_code, str activation, \
Tensor? residual) -> Tensor
pack_int4_v1(Tensor codes, Tensor scales, Tensor zero_points, Tensor bias, int inputs) -> Tensor
linear_int4_v1(Tensor input, Tensor packed, str activation, Tensor? residual) -> Tensor
pack_int8_weights_v1(Tensor codes, Tensor scales, Tensor bias) -> Tensor
linear_int8_weights_v1(Tensor input, Tensor packed, str activation, Tensor? residual) -> Tensor
attention_v1(Tensor query, Tensor key, Tensor value, Tensor? mask, float? scale) -> Tensor
rms_norm_v1(Tensor input, Tensor gain, float epsilon) -> Tensor
rotate_v1(Tensor input, Tensor cosines, Tensor sines, int shift) -> Tensor
pack_pointwise_v1(Tensor codes, Tensor scales, Tensor bias) -> Tensor
conv_pointwise_v1(Tensor input, Tensor packed, bool gives_codes, Tensor? residual, \
float residual_scale) -> Tensor
pack_depthwise_v1(Tensor codes, Tensor scales, Tensor bias) -> Tensor
conv_depthwise_v1(Tensor input, Tensor packed, bool gives_codes, int[] stride, \
int[] padding) -> Tensor
"""


@pytest.fixture(scope="module", autouse=True)
def library():
    torch.ops.load_library(TARGET / "debug" / "libtchpress_kernels.so")


def codes(*shape):
    return torch.ones(shape, dtype=torch.int8)


def linear(x, packed=None, max_code=255, activation="none", residual=None):
    if packed is None:
        packed = OPS.pack_int8_v1(codes(3, 4), torch.ones(3), torch.ones(3), None)
    return OPS.linear_int8_v1(x, packed, max_code, activation, residual)


def depthwise(*shape, stride=(1, 1)):
    packed = OPS.pack_depthwise_v1(codes(16, 1, 3, 3), torch.ones(16), torch.ones(16))
    return OPS.conv_depthwise_v1(codes(*shape).byte(), packed, True, stride, [0, 0])


@pytest.mark.parametrize("schema", SCHEMAS.splitlines())
def test_schemas_stay(schema):
    assert str(getattr(OPS, schema.split("(")[0]).default._schema) == f"tchpress::{schema}"


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: linear(torch.ones(2, 5)), "4 inputs got the shape"),
        (lambda: linear(torch.ones(())), "4 inputs got the shape"),
        (lambda: linear(torch.ones(2, 4).double()), "must be Float"),
        (lambda: linear(torch.ones(2, 4).to_sparse()), "no dense tensor|Sparse"),
        (lambda: linear(torch.ones(2, 4), max_code=256), "largest code"),
        (lambda: linear(torch.ones(2, 4), activation="elu"), "no activation `elu`"),
        (lambda: linear(torch.ones(2, 4), residual=torch.ones(5, 3)), "must match"),
        (lambda: linear(torch.ones(2, 4), torch.ones(3).long()), "no packed weight"),
        (lambda: linear(torch.ones(2, 4), torch.tensor([-7, 3, 4, 1, 1])), "packed"),
        (lambda: OPS.pack_int8_v1(codes(3, 4), torch.ones(2), torch.ones(3), None), "one scale"),
        (lambda: OPS.pack_int8_v1(codes(3, 0), torch.ones(3), torch.ones(3), None), "empty"),
        (lambda: depthwise(1, 8, 5, 5), "16 channels"),
        (lambda: depthwise(1, 16, 2, 5), "smaller than a filter"),
        (lambda: depthwise(1, 16, 5, 5, stride=(0, 1)), "out of range"),
    ],
)
def test_a_wrong_argument_is_an_error(call, cause):
    with pytest.raises(RuntimeError, match=cause):
        call()


def test_any_layout_and_no_rows():
    x = torch.rand(4, 6).t()
    assert torch.equal(linear(x), linear(x.contiguous()))
    assert linear(torch.ones(0, 7, 4)).shape == (0, 7, 3)


@pytest.mark.parametrize(("compression", "name"), [(INT8, "int8"), (INT4, "int4")])
def test_a_block_is_four_kernels_and_its_attention(press, compression, name):
    model = Encoder()
    result = save(press, model).compress(compression, *NATIVE)
    found = operators(result)
    assert (found[f"tchpress::linear_{name}_v1"], found["tchpress::attention_v1"]) == (8, 2)
    assert not {"aten::linear", "aten::gelu", "aten::gelu_", f"tchpress::pack_{name}_v1"} & {*found}
    for padding in MASKS:
        for call in (sentences(1, 3, padding), sentences(9, 100, padding)):
            assert decibels(result(*call), model(*call)) > (30 if name == "int8" else 18)


def test_layers_that_share_a_4_bit_kernel_are_counted_as_such(press):
    flags = ["--data", "data.safetensors", "-o", "out.pt", *NATIVE]
    save(press, Encoder()).plan_flags(INT4, False, {})
    text = press.run("compress", "model.pt", "--config", "config.json", *flags)
    assert "0 run on integer kernels. A kernel for 4-bit weights and float inputs runs 12." in text


def test_small_convolutions_answer_as_large_ones_do(press):
    layers = [nn.Conv2d(3, 16, 3), nn.Conv2d(16, 16, 3, 2, 1, groups=16), nn.Conv2d(16, 24, 1)]
    model = nn.Sequential(*(x for layer in layers for x in (layer, nn.ReLU())), nn.Conv2d(24, 8, 1))
    result = press.save(model.eval(), images(3, 16, 16)).compress(INT8, *NATIVE)
    found = operators(result)
    assert found["tchpress::conv_depthwise_v1"] and found["tchpress::conv_pointwise_v1"]
    x = torch.randn(200, 3, 16, 16)
    assert decibels(result(x[:2]), result(x)[:2]) > 50
    assert_close(result, model, images(3, 16, 16), 25)


@pytest.mark.parametrize("name", CASES)
def test_awkward_models(press, name):
    case = CASES[name]
    model = case.build().eval()
    result = press.save(model, case.sample, case.forms[0]).compress(INT8, *NATIVE)
    assert_close(result, model, case.sample, 15)


def test_after_training_and_as_the_model_of_another_run(press, mlp):
    assert_close(press.compress(INT8, *NATIVE, *TRAIN, "--epochs", 1), mlp, correlated, 20)
    assert "linear" in press.run("inspect", "out.pt")


def test_threads_share_one_module(press):
    result = save(press, Encoder()).compress(INT8, *NATIVE)
    calls = [sentences(1 + at % 9, 5 + at) for at in range(48)]
    alone = [result(*call) for call in calls]
    with ThreadPoolExecutor(8, initializer=torch.set_num_threads, initargs=[2]) as pool:
        assert all(map(torch.equal, pool.map(lambda call: result(*call), calls), alone))


def test_without_the_crate_the_error_leads_to_it(press, mlp):
    text = press.run("compress", "model.pt", "--data", "data.safetensors", "-o", "out.pt", *NATIVE)
    assert "tchpress_kernels::register();" in text
    load = [sys.executable, "-c", "import torch; torch.jit.load('out.pt')"]
    failed = subprocess.run(load, cwd=press.folder, text=True, capture_output=True)
    assert "first_call_register_from_the_crate_tchpress_kernels" in failed.stderr
