"""Every awkward model survives every job."""

import pytest
from checks import assert_close, flops, integer_kernels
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


@pytest.mark.parametrize(
    ("name", "form", "repair"),
    [(*model, "refit") for model in MODELS]
    + [(name, case.forms[0], "fold") for name, case in CASES.items()],
)
def test_pruning_removes_the_dead_filters(press, name, form, repair):
    case = CASES[name]
    model = case.build().eval()
    params = {"pruning_target": 0.25, "prune_first_conv": True, "refit": repair == "refit"}
    quarter = {"algorithm": "filter_pruning", "params": params}
    result = press.save(model, case.sample, form).compress(quarter, "--export", "portable")
    assert_close(result, model, case.sample, 45 if case.prunes_exactly else 3)
    x = case.sample(2)
    assert flops(result, x) <= case.cost * flops(model, x)
