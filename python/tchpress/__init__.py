"""The kernels that a model written with `tchpress compress --export native` runs on."""

from pathlib import Path

from ._install import NATIVE, find_torch

__all__ = ["kernels_path", "load_kernels"]


def kernels_path() -> Path:
    """The shared library that registers the `tchpress::` operators as it is loaded."""
    return NATIVE / "libtchpress_kernels.so"


def load_kernels() -> None:
    """Call this before `torch.jit.load`. Raises ImportError if torch is missing or does not fit."""
    find_torch()
    import torch

    torch.ops.load_library(str(kernels_path()))
