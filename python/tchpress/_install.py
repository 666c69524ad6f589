"""Where this package's files and torch's lie."""

import runpy
from importlib.util import find_spec
from pathlib import Path

NATIVE = Path(__file__).parent / "native"
EXPORT = Path(__file__).parent / "export"


def package_folders(name: str) -> list[Path]:
    spec = find_spec(name)
    return [Path(folder) for folder in (spec and spec.submodule_search_locations) or []]


def find_torch() -> Path:
    """The folder of the torch that `import torch` would give, without that import's seconds."""
    wanted = (NATIVE / "torch-version.txt").read_text()
    needs, advice = f"tchpress needs torch {wanted}", f"run `pip install torch=={wanted}`"
    folders = [folder for folder in package_folders("torch") if (folder / "version.py").is_file()]
    if not folders:
        raise ImportError(f"{needs}, and this Python has none; {advice}")
    found = runpy.run_path(str(folders[0] / "version.py"))["__version__"]
    # libtorch's C++ interface changes between releases, but is the same for +cpu and +cu132.
    if found.partition("+")[0] != wanted:
        raise ImportError(f"{needs}, and {folders[0]} is {found}; {advice}")
    return folders[0]
