"""Puts the binary and the kernels' library from the folder $TCHPRESS_BUILT into the wheel."""

import os
import re
import subprocess
import sysconfig
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


def libtorch_version(binary: Path) -> str:
    text = subprocess.check_output([binary, "--version"], text=True)
    found = re.search(r"^libtorch (\d+\.\d+\.\d+)", text, re.MULTILINE)
    if not found:
        raise SystemExit(f"error: {binary} --version names no libtorch")
    return found[1]


class AddBinaries(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if "TCHPRESS_BUILT" not in os.environ:
            raise SystemExit("error: build the wheel with scripts/wheel")
        built = Path(os.environ["TCHPRESS_BUILT"])
        self.staging = TemporaryDirectory()
        folder = Path(self.staging.name)
        for name in ("tchpress", "libtchpress_kernels.so"):
            subprocess.run(["strip", built / name, "-o", folder / name], check=True)
            # In place of this machine's libtorch, the one in the same site-packages.
            rpath = "$ORIGIN/../../torch/lib"
            subprocess.run(["patchelf", "--set-rpath", rpath, folder / name], check=True)
        torch = libtorch_version(built / "tchpress")
        (folder / "torch-version.txt").write_text(torch)

        platform = re.sub(r"[-.]", "_", sysconfig.get_platform())
        build_data["dependencies"].append(f"torch=={torch}")
        build_data["force_include"][str(folder)] = "tchpress/native"
        # Nothing here links Python itself, so one wheel serves all its versions.
        build_data.update(pure_python=False, tag=f"py3-none-{platform}")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.staging.cleanup()
