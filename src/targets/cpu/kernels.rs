//! Turns a layer with an integer weight and input, and the chain after it, into one oneDNN kernel.
//!
//! No kernel sees a zero point, which the bias makes up for. A zero point slows a kernel down, and
//! libtorch packs layers of one shape alike, so a mix has some reorder their weights on every call.

use super::Cpu;
use super::codes::{Coding, FLOAT32, INT64};
use super::epilogue::Epilogue;
use crate::error::{Error, Result};
use crate::graph::{Convolution, Graph, Layer, NodeId, Operand, OutPort, Patch};
use crate::ops::Kind;
use crate::rewrite::{Match, Pattern, Rule};
use crate::targets::lowering::IntegerOperands;
use crate::targets::lowering::probes::{self, Probe};
use crate::targets::{FusedChain, Target};

/// The axis of size 1 with which a 1-d convolution runs as a 2-d one.
const HEIGHT: i64 = 2;
/// How many channels oneDNN copies at once for a strided 1x1 convolution, without AVX-512.
const CHANNELS_PER_COPY: i64 = 16;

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
        KernelCall::find(graph, found.root()).map(|kernel| kernel.patch(graph)).transpose()
    }
}

struct KernelCall {
    layer: Layer,
    chain: FusedChain,
    input: (Operand, Coding),
    input_shape: Vec<i64>,
    residual: Option<(Operand, Coding)>,
    /// The quantizer that alone reads the result; without one, the kernel writes floats.
    output: Option<(NodeId, Coding)>,
}

impl KernelCall {
    fn find(graph: &Graph, id: NodeId) -> Option<Self> {
        let layer = graph.layer(id)?;
        let fusion = Cpu.kernel(&layer).ok()?.fusion;
        let scales = graph.weight(layer.weight).encoding.as_integer()?.grid.scale.size();
        let input_shape = graph.shape(graph.operand(layer.input()))?;
        let has_batch_axis = layer.convolution.is_none() || input_shape.len() == layer.shape.len();
        (has_batch_axis && scales.iter().skip(1).all(|size| *size == 1)).then_some(())?;
        let input = Coding::behind(graph, graph.operand(layer.input()))?;
        let output_of = |chain: &FusedChain| {
            let reader = graph.sole_reader(chain.last())?.node;
            (graph.kind(reader) == Kind::Quantize)
                .then_some((reader, Coding::of(graph.node(reader))?))
        };
        let mut chain = FusedChain::find_after_folding(graph, &layer, fusion);
        // The kernel adds in the residual's own memory, so both must be codes.
        let residual = output_of(&chain)
            .and(chain.residual)
            .and_then(|port| Coding::behind(graph, graph.operand(port)));
        if residual.is_none() {
            chain = FusedChain::find_after_folding(graph, &layer, fusion.without_add());
        }
        Some(Self { output: output_of(&chain), layer, chain, input, input_shape, residual })
    }

    fn is_bare_linear(&self, graph: &Graph) -> bool {
        self.layer.kind == Kind::Linear
            && self.chain.nodes.len() == 1
            && self.output.is_none()
            && !graph.output(self.layer.output()).pinned
    }

    /// This layer and the later ones that can share its kernel, such as an attention's keys and values.
    fn layers(&self, graph: &Graph) -> Vec<Layer> {
        let input =
            graph.operand(self.layer.input()).value().filter(|_| self.is_bare_linear(graph));
        let readers =
            input.into_iter().flat_map(|input| graph.readers(input)).map(|reader| reader.node);
        let later = readers.filter(|id| {
            graph.block_of(*id) == graph.block_of(self.layer.node)
                && graph.precedes(self.layer.node, *id)
        });
        let others = later
            .filter_map(|id| Self::find(graph, id))
            .filter(|other| other.is_bare_linear(graph));
        [self.layer.clone()].into_iter().chain(others.map(|other| other.layer)).collect()
    }

    fn patch(&self, graph: &Graph) -> Result<Patch> {
        let last = self.output.map_or(self.chain.last(), |(quantizer, _)| quantizer);
        let layers = self.layers(graph);
        let mut patch = Patch::before(graph, last);
        let (op, inputs) = self.call(graph, &mut patch, &layers)?;
        let mut result = patch.call_as(graph.node(self.layer.node).name.clone(), op, inputs)?;
        if layers.len() > 1 {
            let mut start = 0;
            for layer in &layers {
                let slice = patch.call(
                    "aten::narrow",
                    [result.clone(), (-1).into(), start.into(), layer.filters().into()],
                )?;
                Probe::result_of(layer.node, self.slack(graph, layer)?)
                    .add(&mut patch, slice.clone())?;
                patch.replace(layer.output(), slice);
                start += layer.filters();
            }
            return Ok(patch);
        }
        if self.is_1d() {
            result = patch.call("aten::squeeze.dim", [result, HEIGHT.into()])?;
        }
        if let Some((_, Coding { max_code: max_code @ ..255, .. })) = self.output {
            result = patch.call("aten::clamp_max", [result, max_code.into()])?;
        }
        let slack = self.slack(graph, &self.layer)?;
        match self.output {
            Some(_) => probes::set_slack(graph, &mut patch, OutPort::first(last), slack),
            None => Probe::result_of(last, slack).add(&mut patch, result.clone())?,
        }
        patch.replace(OutPort::first(last), result);
        Ok(patch)
    }

    /// The kernel scales a sum of codes, and its bias then takes the zero point off. Both round at
    /// the size of the largest sum, even where nothing is left of it.
    fn slack(&self, graph: &Graph, layer: &Layer) -> Result<f64> {
        let weight = graph.weight(layer.weight).encoding.as_integer();
        let weight = weight.ok_or_else(|| Error::internal("a kernel has a float weight"))?;
        let magnitudes = weight.codes.f_abs()?.f_flatten(1, -1)?;
        let sums = magnitudes.f_sum_dim_intlist(1, false, tch::Kind::Float)?;
        let largest =
            sums.f_mul(&weight.grid.scale.f_flatten(0, -1)?)?.f_max()?.f_double_value(&[])?;
        let (_, Coding { scale, max_code, .. }) = self.input;
        Ok(4.0 * f64::from(f32::EPSILON) * largest * scale * max_code as f64)
    }

    fn is_1d(&self) -> bool {
        self.layer.shape.len() == 3
    }

    fn call(
        &self,
        graph: &Graph,
        patch: &mut Patch,
        layers: &[Layer],
    ) -> Result<(&'static str, Vec<Operand>)> {
        let with_height = |patch: &mut Patch, codes: Operand| match self.is_1d() {
            true => patch.call("aten::unsqueeze", [codes, HEIGHT.into()]),
            false => Ok(codes),
        };
        let activation = self.chain.activation.map(|(id, kind)| (graph.node(id), kind));
        let epilogue = Epilogue::new(activation, self.output.map(|(_, coding)| coding));
        let parts = layers
            .iter()
            .map(|layer| self.numbers(graph, patch, layer, epilogue.folded()))
            .collect::<Result<Vec<_>>>()?;
        let mut joined = |part: usize| {
            patch.cat_at_load(parts.iter().map(|numbers| numbers[part].clone()).collect(), 0)
        };
        let [codes, scales, bias] = [joined(0)?, joined(1)?, joined(2)?];
        let zero_points = patch.call_at_load("aten::zeros_like", [scales.clone(), INT64.into()])?;
        let input = self.kernel_input(patch)?;
        let packed = self.pack(patch, codes, &scales)?;

        let mut inputs =
            vec![with_height(patch, input)?, 1.0.into(), 0.into(), packed, scales, zero_points];
        if let Some((codes, _)) = &self.residual {
            inputs.push(with_height(patch, codes.clone())?);
        }
        inputs.extend([bias].into_iter().chain(self.geometry()).chain(epilogue.output()));
        if let Some((_, coding)) = self.residual {
            let scale = coding.scale / epilogue.folded().map_or(1.0, |output| output.scale);
            inputs.extend([scale.into(), 0.into(), "sum".into(), 1.0.into()]);
        }
        inputs.extend(epilogue.post_operation());
        let op = match (self.layer.shape.len(), &self.residual) {
            (2, _) => "onednn::qlinear_pointwise",
            (5, _) => "onednn::qconv3d_pointwise",
            (_, None) => super::CONVOLUTION,
            (_, Some(_)) => "onednn::qconv2d_pointwise.binary",
        };
        Ok((op, inputs))
    }

    /// The layer's codes, with the scales and the bias that take sums of codes to the `output` coding,
    /// or without one, to real values.
    fn numbers(
        &self,
        graph: &Graph,
        patch: &mut Patch,
        layer: &Layer,
        output: Option<Coding>,
    ) -> Result<[Operand; 3]> {
        let input = self.input.1;
        let (step, zero) = output.map_or((1.0, 0), |output| (output.scale, output.zero_point));
        let weight = IntegerOperands::add(graph, patch, layer.weight)?;
        let scales = weight.scale_per_channel(patch, layer.filters())?;
        let scales =
            patch.call_at_load("aten::mul.Scalar", [scales, (input.scale / step).into()])?;
        let residual = self
            .residual
            .as_ref()
            .map_or(0.0, |(_, coding)| coding.zero_point as f64 * coding.scale);
        let mut bias = patch.call_at_load(
            "aten::full_like",
            [scales.clone(), (zero as f64 - residual / step).into()],
        )?;
        if let Some(layer_bias) = layer.bias {
            bias = patch
                .call_at_load("aten::add.Tensor", [bias, layer_bias.into(), step.recip().into()])?;
        }
        if input.zero_point != 0 {
            let axes: Vec<i64> = (1..layer.shape.len() as i64).collect();
            let sums = patch.call_at_load(
                "aten::sum.dim_IntList",
                [weight.codes.clone(), axes.into(), false.into(), FLOAT32.into()],
            )?;
            bias = patch.call_at_load(
                "aten::addcmul",
                [bias, sums, scales.clone(), (-input.zero_point).into()],
            )?;
        }
        Ok([weight.codes, scales, bias])
    }

    /// The kernel would pad with the code 0.
    fn padding_ahead(&self) -> Option<&[i64]> {
        let padding = &self.layer.convolution.as_ref()?.padding;
        (self.input.1.zero_point != 0 && padding.iter().any(|both| *both > 0)).then_some(padding)
    }

    /// For a strided 1x1 convolution, oneDNN first copies the pixels that it reads. A partial last
    /// copy runs over into another thread's buffer, so such a layer is handed only those pixels.
    fn stride_ahead(&self) -> Option<&[i64]> {
        let Convolution { stride, padding, .. } = self.layer.convolution.as_ref()?;
        let is_pointwise = self.layer.shape[2..].iter().all(|size| *size == 1);
        let kernel_pads = self.padding_ahead().is_none() && padding.iter().any(|both| *both > 0);
        let is_partial = self.layer.shape[1] % CHANNELS_PER_COPY != 0;
        (is_pointwise && !kernel_pads && is_partial).then_some(stride)
    }

    fn kernel_input(&self, patch: &mut Patch) -> Result<Operand> {
        let (mut codes, coding) = self.input.clone();
        if let Some(padding) = self.padding_ahead() {
            let ends: Vec<i64> = padding.iter().rev().flat_map(|both| [*both; 2]).collect();
            codes = patch
                .call("aten::constant_pad_nd", [codes, ends.into(), coding.zero_point.into()])?;
        }
        let steps = (2i64..).zip(self.stride_ahead().unwrap_or_default());
        for (axis, &step) in steps.filter(|(_, step)| **step > 1) {
            let inputs = [codes, axis.into(), Operand::NONE, Operand::NONE, step.into()];
            codes = patch.call("aten::slice.Tensor", inputs)?;
        }
        Ok(codes)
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
        shape[2..]
            .iter_mut()
            .zip(self.padding_ahead().unwrap_or_default())
            .for_each(|(size, both)| *size += 2 * both);
        shape[2..]
            .iter_mut()
            .zip(self.stride_ahead().unwrap_or_default())
            .for_each(|(size, step)| *size = (*size + step - 1) / step);
        if self.is_1d() {
            shape.insert(HEIGHT as usize, 1);
            codes = patch.call_at_load("aten::unsqueeze", [codes, HEIGHT.into()])?;
        }
        let inputs = [
            vec![codes, scales.clone(), 1.0.into(), 0.into()],
            self.geometry(),
            vec![shape.into()],
        ];
        patch.call_at_load("onednn::qconv_prepack", inputs.concat())
    }

    fn geometry(&self) -> Vec<Operand> {
        let Some(Convolution { stride, padding, dilation, groups, .. }) = &self.layer.convolution
        else {
            return Vec::new();
        };
        let axes = |height: i64, sizes: &[i64]| -> Operand {
            self.is_1d()
                .then_some(height)
                .into_iter()
                .chain(sizes.iter().copied())
                .collect::<Vec<_>>()
                .into()
        };
        let padding = self.padding_ahead().map_or(padding.clone(), |ahead| vec![0; ahead.len()]);
        let stride = self.stride_ahead().map_or(stride.clone(), |ahead| vec![1; ahead.len()]);
        vec![axes(1, &stride), axes(0, &padding), axes(1, dilation), (*groups).into()]
    }
}
