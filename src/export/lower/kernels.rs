//! Turns a layer with an integer weight and input, and the chain after it, into one oneDNN kernel.

use super::codes::{Coding, FLOAT32, INT64};
use super::weights::IntegerOperands;
use crate::error::Result;
use crate::graph::{Convolution, Graph, Layer, Node, NodeId, Operand, OutPort, Patch};
use crate::libtorch::{Literal, Type, Value};
use crate::ops::{Activation, Kind};
use crate::rewrite::{FusedChain, Match, Pattern, Rule};
use tch::{Device, Tensor};

/// The axis of size 1 with which a 1-d convolution runs as a 2-d one.
const HEIGHT: i64 = 2;

pub(super) struct UseKernel;

impl Rule for UseKernel {
    fn name(&self) -> &str {
        "use integer kernels"
    }

    fn pattern(&self) -> Pattern {
        Pattern::kinds(&[Kind::Convolution, Kind::Linear])
            .input(0, Pattern::kinds(&[Kind::Dequantize]).shared())
    }

    fn rewrite(&self, graph: &Graph, found: &Match) -> Result<Option<Patch>> {
        Kernel::find(graph, found.root()).map(|kernel| kernel.patch(graph)).transpose()
    }
}

struct Kernel {
    layer: Layer,
    chain: FusedChain,
    input: (Operand, Coding),
    input_shape: Vec<i64>,
    residual: Option<(Operand, Coding)>,
    /// The quantizer that alone reads the result; without one, the kernel writes floats.
    output: Option<(NodeId, Coding)>,
}

impl Kernel {
    fn find(graph: &Graph, id: NodeId) -> Option<Self> {
        let layer = graph.layer(id)?;
        let scales = graph.weight(layer.weight).encoding.as_integer()?.scale.size();
        let input_shape = graph.shape(graph.operand(layer.input()))?;
        let has_batch_axis = layer.convolution.is_none() || input_shape.len() == layer.shape.len();
        (has_batch_axis && scales.iter().skip(1).all(|size| *size == 1)).then_some(())?;
        let input = Coding::behind(graph, graph.operand(layer.input()))?;
        let output_of = |chain: &FusedChain| {
            let reader = graph.sole_reader(chain.last())?.node;
            (graph.kind(reader) == Kind::Quantize)
                .then_some((reader, Coding::of(graph.node(reader))?))
        };
        let mut chain = FusedChain::find(graph, &layer, true)?;
        // The kernel adds in the residual's own memory, so both must be codes.
        let residual = output_of(&chain)
            .and(chain.residual)
            .and_then(|port| Coding::behind(graph, graph.operand(port)));
        if residual.is_none() {
            chain = FusedChain::find(graph, &layer, false)?;
        }
        Some(Self { output: output_of(&chain), layer, chain, input, input_shape, residual })
    }

    fn patch(&self, graph: &Graph) -> Result<Patch> {
        let last = self.output.map_or(self.chain.last(), |(quantizer, _)| quantizer);
        let mut patch = Patch::before(graph, last);
        let (op, inputs) = self.call(graph, &mut patch)?;
        let name = graph.node(self.layer.node).name.clone();
        let mut result = OutPort::first(patch.add(Node { name, ..Node::call(op, inputs)? })).into();
        if self.is_1d() {
            result = patch.call("aten::squeeze.dim", [result, HEIGHT.into()])?;
        }
        if let Some((_, Coding { max_code: max_code @ ..255, .. })) = self.output {
            result = patch.call("aten::clamp_max", [result, max_code.into()])?;
        }
        patch.replace(OutPort::first(last), result);
        Ok(patch)
    }

    fn is_1d(&self) -> bool {
        self.layer.shape.len() == 3
    }

    fn call(&self, graph: &Graph, patch: &mut Patch) -> Result<(&'static str, Vec<Operand>)> {
        let with_height = |patch: &mut Patch, codes: &Operand| match self.is_1d() {
            true => patch.call("aten::unsqueeze", [codes.clone(), HEIGHT.into()]),
            false => Ok(codes.clone()),
        };
        let weight = IntegerOperands::add(graph, patch, self.layer.weight)?;
        let scales = weight.scale_per_channel(patch, self.layer.filters())?;
        let zero_points = patch.call_at_load("aten::zeros_like", [scales.clone(), INT64.into()])?;
        let packed = self.pack(patch, weight.codes, &scales)?;
        let mut inputs = vec![with_height(patch, &self.input.0)?];
        inputs.extend(scale_and_zero_point(self.input.1));
        inputs.extend([packed, scales, zero_points]);
        if let Some((codes, _)) = &self.residual {
            inputs.push(with_height(patch, codes)?);
        }
        inputs.push(graph.operand(self.layer.bias_port()).clone());
        inputs.extend(self.geometry());
        inputs.extend(match self.output {
            Some((_, coding)) => [coding.scale.into(), coding.zero_point.into(), Operand::NONE],
            None => [1.0.into(), 0.into(), FLOAT32.into()],
        });
        if let Some((_, coding)) = self.residual {
            inputs.extend(scale_and_zero_point(coding));
            inputs.extend(["sum".into(), 1.0.into()]);
        }
        inputs
            .extend(post_operation(self.chain.activation.map(|(id, kind)| (graph.node(id), kind))));
        let op = match (&self.layer.convolution, &self.residual) {
            (None, _) => "onednn::qlinear_pointwise",
            (Some(_), None) => "onednn::qconv_pointwise",
            (Some(_), Some(_)) => "onednn::qconv2d_pointwise.binary",
        };
        Ok((op, inputs))
    }

    /// Without a real input shape, CPUs with VNNI reorder the weight on every call.
    fn pack(&self, patch: &mut Patch, mut codes: Operand, scales: &Operand) -> Result<Operand> {
        let mut shape = self.input_shape.clone();
        if shape.len() > 1 {
            shape[0] = 1;
        }
        if self.layer.convolution.is_none() {
            let rows: i64 = shape.iter().rev().skip(1).product();
            return patch.call_at_load(
                "onednn::qlinear_prepack",
                [codes, vec![rows.max(1), self.layer.shape[1]].into()],
            );
        }
        if self.is_1d() {
            shape.insert(HEIGHT as usize, 1);
            codes = patch.call_at_load("aten::unsqueeze", [codes, HEIGHT.into()])?;
        }
        let mut inputs = vec![codes, scales.clone()];
        inputs.extend(scale_and_zero_point(self.input.1));
        inputs.extend(self.geometry());
        inputs.push(shape.into());
        patch.call_at_load("onednn::qconv_prepack", inputs)
    }

    fn geometry(&self) -> Vec<Operand> {
        let Some(Convolution { stride, padding, dilation, groups, .. }) = &self.layer.convolution
        else {
            return Vec::new();
        };
        let axes = |height: i64, own: &[i64]| -> Operand {
            self.is_1d()
                .then_some(height)
                .into_iter()
                .chain(own.iter().copied())
                .collect::<Vec<_>>()
                .into()
        };
        vec![axes(1, stride), axes(0, padding), axes(1, dilation), (*groups).into()]
    }
}

fn scale_and_zero_point(coding: Coding) -> [Operand; 2] {
    [coding.scale.into(), coding.zero_point.into()]
}

/// oneDNN's name for the activation, its numbers and its algorithm.
fn post_operation(activation: Option<(&Node, Activation)>) -> [Operand; 3] {
    let (name, numbers, algorithm) = match activation {
        Some((_, Activation::Relu)) => ("relu", vec![], ""),
        Some((_, Activation::Relu6)) => ("hardtanh", vec![0.0, 6.0], ""),
        Some((node, Activation::Hardtanh)) => {
            let ends = node.inputs.iter().filter_map(|input| input.literal()?.as_number());
            ("hardtanh", ends.collect(), "")
        }
        Some((_, Activation::Hardswish)) => ("hardswish", vec![], ""),
        Some((_, Activation::Silu)) => ("swish", vec![], ""),
        Some((node, Activation::Gelu)) => (
            "gelu",
            vec![],
            node.literal("approximate").and_then(Literal::as_str).unwrap_or("none"),
        ),
        Some((_, Activation::Other)) | None => ("none", vec![], ""),
    };
    let list = Type::list(Type::optional(Type::Number));
    let numbers = Literal::Container(list, numbers.into_iter().map(Literal::Float).collect());
    [name.into(), numbers.into(), algorithm.into()]
}

/// Whether this CPU's kernels add the largest codes without saturating.
pub(in crate::export) fn sums_are_exact() -> Result<bool> {
    const WIDTH: i64 = 64;
    let call = |name: &str, inputs| crate::ops::Op::find(name)?.call(inputs);
    let filled = |shape: &[i64], value: i64, kind| {
        Tensor::f_full(shape, value, (kind, Device::Cpu)).map(|t| Value::from(&t))
    };
    let weight = filled(&[WIDTH, WIDTH], 127, tch::Kind::Int8)?;
    let mut inputs = vec![filled(&[WIDTH, WIDTH], 255, tch::Kind::Uint8)?, 1.0.into(), 0.into()];
    inputs.push(call("onednn::qlinear_prepack", vec![weight, Value::none()])?);
    inputs.extend([filled(&[WIDTH], 1, tch::Kind::Float)?, filled(&[WIDTH], 0, tch::Kind::Int64)?]);
    inputs.extend([Value::none(), 1.0.into(), 0.into(), FLOAT32.into()]);
    for setting in post_operation(None).iter().filter_map(Operand::literal) {
        inputs.push(setting.to_value()?);
    }
    let sums = call("onednn::qlinear_pointwise", inputs)?.tensor()?;
    Ok(sums.f_min()?.f_int64_value(&[])? == WIDTH * 255 * 127)
}
