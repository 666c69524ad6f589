"""Prints, as C++, the operators that the real libtorch_cuda has. It needs no GPU."""

import re
from pathlib import Path

import torch
import torchgen

DECLARATIONS = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"

takes_host_scalars = {
    "aten::" + entry.split("(")[0].strip()
    for entry in DECLARATIONS.read_text().split("\n- func:")[1:]
    if re.search(r"^  device_check: NoCheck", entry, re.MULTILINE)
}
for name in sorted(torch._C._dispatch_get_all_op_names()):
    if name.startswith("aten::") and torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA"):
        print(f'{{"{name}", {str(name in takes_host_scalars).lower()}}},')
