"""Every awkward model survives every job."""

import pytest
from checks import assert_close, integer_kernels
from zoo import CASES

MODELS = [(name, form) for name, case in CASES.items() for form in case.forms]


@pytest.mark.parametrize(("name", "form"), MODELS)
def test_copy_and_int8(press, name, form):
    case = CASES[name]
    model = case.build().eval()
    press.save(model, case.sample, form)
    assert_close(press.compress([]), model, case.sample, 80)

    result = press.compress({"algorithm": "quantization"})
    assert_close(result, model, case.sample, 20)
    assert integer_kernels(result) > 0 or not case.needs_integer_kernels
