"""What the tests measure on a loaded model."""

import re
from collections import Counter

import torch
from torch import nn
from torch.utils._pytree import tree_flatten
from torch.utils.flop_counter import FlopCounterMode

INT8 = {"algorithm": "quantization"}
TRAIN = ["--train", "data.safetensors"]
LABELLED = ["--train", "labelled.safetensors", "--val", "labelled.safetensors"]
FAST = {"base_lr": 0.003, "schedule_type": "cosine", "weight_decay": 0}
MIXING = torch.randn(6, 32, generator=torch.Generator().manual_seed(1))


class Wired(nn.Module):
    """Named layers, and a function of the module and its input that connects them."""

    def __init__(self, wiring, **layers):
        super().__init__()
        self.wiring = wiring
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x):
        return self.wiring(self, x)


def correlated(count):
    return torch.randn(count, 6) @ MIXING + 0.1 * torch.randn(count, 32)


def images(*shape):
    return lambda count: torch.randn(count, *shape)


def decibels(got, want):
    """The least signal-to-noise ratio of any output; the structures must be equal."""
    (got, got_tree), (want, want_tree) = tree_flatten(got), tree_flatten(want)
    assert got_tree == want_tree
    assert [(t.shape, t.dtype) for t in got] == [(t.shape, t.dtype) for t in want]
    ratios = [b.float().norm() / (a.float() - b).norm() for a, b in zip(got, want, strict=True)]
    return 20 * torch.stack(ratios).log10().min().item()


def assert_close(result, model, sample, least_db):
    # TorchScript optimises a method after its first calls.
    for count in (1, 5, 5):
        x = sample(count)
        ratio = decibels(result(x), model(x))
        assert ratio >= least_db, ratio


def operators(script):
    return Counter(re.findall(r"= (\w+::\w+)", str(script.inlined_graph)))


def integer_kernels(script):
    """A kernel that has a form for each kind of CPU counts once."""
    found = operators(script)
    kernels = sum(count for name, count in found.items() if name.startswith("onednn::q"))
    # Each choice of a form asks once whether it runs on ARM.
    return kernels - found["mkldnn::_is_mkldnn_acl_supported"]


def checks_of_sizes(script):
    found = operators(script)
    return found["prim::RaiseException"] - found["prim::is_cpu"]


def fused_adds(script):
    return sum(".binary" in node.schema() for node in script.inlined_graph.nodes())


def flops(model, x):
    with torch.jit.optimized_execution(False), FlopCounterMode(display=False) as counter:
        model(x)
    return counter.get_total_flops()


def weights(script):
    """What the loaded file's convolution and linear layers compute with, in order."""
    found, graph = [], script.inlined_graph
    for node in graph.nodes():
        if re.match(r"aten::(conv|linear)|onednn::q", node.kind()):
            source = node.inputsAt(3 if node.kind().startswith("onednn") else 1).node()
            weight = getattr(script, source.s("name")).to_dense()
            found.append(weight.t() if node.kind() == "onednn::qlinear_pointwise" else weight)
    return found


def zeros(script):
    return torch.cat([weight.flatten() == 0 for weight in weights(script)]).float().mean()


def most_values_in_a_filter(script):
    return max(len(row.unique()) for weight in weights(script) for row in weight)
