"""The commands `tchpress` and `tchpress-export`."""

import os
import sys
from importlib import import_module
from pathlib import Path

from ._install import EXPORT, NATIVE, find_torch, package_folders


def require_torch() -> Path:
    try:
        return find_torch()
    except ImportError as error:
        sys.exit(f"error: {error}")


def run_binary() -> None:
    """Becomes the binary, so that signals, the exit status and memory are its own."""
    libraries = [require_torch() / "lib"]
    # libtorch looks for CUDA's libraries only in its own site-packages.
    libraries += [lib for folder in package_folders("nvidia") for lib in folder.glob("*/lib")]
    search = [*map(str, libraries), os.environ.get("LD_LIBRARY_PATH", "")]
    variables = os.environ | {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, search))}
    os.execve(NATIVE / "tchpress", ["tchpress", *sys.argv[1:]], variables)


def run_export() -> None:
    require_torch()
    # The script imports its neighbours by their bare names.
    sys.path.insert(0, str(EXPORT))
    try:
        script = import_module("export_model")
        # It is the text of --help.
        usage = script.__doc__ or ""
        script.__doc__ = usage.replace("python scripts/export_model.py", "tchpress-export")
        script.main()
    except ModuleNotFoundError as error:
        missing = error.name or error.msg
        sys.exit(f"error: this export needs {missing}; run `pip install 'tchpress[export]'`")
