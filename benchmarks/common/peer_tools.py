"""Each peer's usual way to int8, and to run its result."""

import copy
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nncf
import numpy as np
import onnx
import onnxruntime
import openvino
import torch
from onnxruntime import quantization
from onnxruntime.transformers.optimizer import optimize_model
from torch import Tensor
from torch.ao.quantization import get_default_qconfig_mapping, quantize_dynamic
from torch.ao.quantization.quantize_fx import convert_fx, prepare_fx

Inputs = dict[str, Tensor]
Runner = Callable[[Inputs], Tensor]


@dataclass
class Job:
    model: torch.nn.Module
    calibration: Inputs
    is_transformer: bool
    has_any_length: bool = False

    def batches(self) -> list[Inputs]:
        parts = zip(*(tensor.split(8) for tensor in self.calibration.values()), strict=True)
        return [dict(zip(self.calibration, part, strict=True)) for part in parts]

    def example(self) -> tuple[Tensor, ...]:
        return tuple(tensor[:2] for tensor in self.calibration.values())


def arrays(inputs: Inputs) -> dict[str, np.ndarray]:
    return {name: tensor.numpy() for name, tensor in inputs.items()}


def write_torch_ao(job: Job, file: Path) -> None:
    torch.backends.quantized.engine = "x86"
    if job.is_transformer:
        model = quantize_dynamic(job.model, {torch.nn.Linear})
    else:
        observed = prepare_fx(job.model, get_default_qconfig_mapping("x86"), job.example())
        for batch in job.batches():
            observed(*batch.values())
        model = convert_fx(observed)
    torch.jit.freeze(torch.jit.trace(model, job.example()).eval()).save(file)


def load_torchscript(file: Path) -> Runner:
    model = torch.jit.load(file)
    return lambda inputs: model(**inputs)


class Batches:
    def __init__(self, job: Job) -> None:
        self.rest = map(arrays, job.batches())

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.rest, None)


def write_onnx_transformer(job: Job, file: Path) -> None:
    """Its optimizer knows attention only as the tracing exporter writes the plain form."""
    source, names = file.with_name("float.onnx"), list(job.calibration)
    model = copy.deepcopy(job.model)
    inner: Any = model.model
    inner.set_attn_implementation("eager")
    axes = {name: {0: "batch", 1: "length"} for name in names}
    torch.onnx.export(
        model.eval(), job.example(), source, input_names=names, dynamic_axes=axes, dynamo=False
    )
    sizes = inner.config.num_attention_heads, inner.config.hidden_size
    optimized = optimize_model(str(source), "bert", *sizes)
    fused = [name for name, count in optimized.get_fused_operator_statistics().items() if count]
    print(f"ONNX Runtime's optimizer fused: {', '.join(fused)}")
    optimized.save_model_to_file(str(source))
    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantization.quantize_dynamic(
        source, file, per_channel=True, reduce_range=True, extra_options=options
    )
    source.unlink()


def write_onnx_runtime(job: Job, file: Path) -> None:
    if job.is_transformer:
        return write_onnx_transformer(job, file)
    source, names = file.with_name("float.onnx"), list(job.calibration)
    torch.onnx.export(
        job.model,
        job.example(),
        source,
        input_names=names,
        dynamic_shapes=tuple({0: torch.export.Dim.DYNAMIC} for _ in names),
        external_data=False,
        verbose=False,
    )
    quantization.quant_pre_process(source, source, skip_symbolic_shape=True)
    quantization.quantize_static(
        source,
        file,
        Batches(job),
        per_channel=True,
        reduce_range=True,
        activation_type=quantization.QuantType.QUInt8,
    )
    source.unlink()


def load_onnx_runtime(file: Path) -> Runner:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads would otherwise spin on into the next tool's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    return lambda inputs: torch.from_numpy(session.run(None, arrays(inputs))[0])


def write_openvino(job: Job, file: Path) -> None:
    nncf.set_log_level(logging.ERROR)
    shapes = [[-1, *tensor.shape[1:]] for tensor in job.example()]
    if job.has_any_length:
        shapes = [[-1, -1] for _ in shapes]
    model = openvino.convert_model(job.model, example_input=job.example(), input=shapes)
    batches = [list(arrays(batch).values()) for batch in job.batches()]
    quantized = nncf.quantize(
        model,
        nncf.Dataset(batches),
        subset_size=len(batches),
        model_type=nncf.ModelType.TRANSFORMER if job.is_transformer else None,
    )
    openvino.save_model(quantized, file, compress_to_fp16=False)


def compile_openvino(file: Path) -> openvino.InferRequest:
    settings = {
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_HYPER_THREADING": True,
        "ENABLE_CPU_PINNING": False,
        "PERFORMANCE_HINT": "LATENCY",
    }
    return openvino.Core().compile_model(file, "CPU", settings).create_infer_request()


def load_openvino(file: Path) -> Runner:
    request = compile_openvino(file)
    return lambda inputs: torch.from_numpy(request.infer(arrays(inputs), share_inputs=True)[0])


@dataclass
class Peer:
    file_name: str
    write: Callable[[Job, Path], None]
    load: Callable[[Path], Runner]


PEERS = {
    "torch.ao": Peer("ao.pt", write_torch_ao, load_torchscript),
    "ONNX Runtime": Peer("ort.onnx", write_onnx_runtime, load_onnx_runtime),
    "OpenVINO": Peer("openvino.xml", write_openvino, load_openvino),
}
