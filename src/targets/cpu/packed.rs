//! Layers whose weights stay integers in memory, and are expanded as they are needed.

use super::codes::{FLOAT32, INT32, INT64};
use super::few_rows;
use crate::error::Result;
use crate::graph::{Graph, Layer, Operand, Patch};
use crate::libtorch::Type;
use crate::ops::Kind;
use crate::rewrite::{Match, Pattern, Rule};
use crate::targets::lowering::LoweringOptions;
use crate::weights::Quantized;
use tch::Tensor;

/// A linear layer expands about this many weights at a time, which stay in the CPU's cache.
const CHUNK_ELEMENTS: i64 = 1 << 21;

/// An embedding expands only the rows that it looks up.
pub(super) struct LookUpCodes;

impl Rule for LookUpCodes {
    fn name(&self) -> &str {
        "look up codes"
    }

    fn pattern(&self) -> Pattern {
        Pattern::kinds(&[Kind::Embedding])
    }

    fn rewrite(&self, graph: &Graph, found: &Match) -> Result<Option<Patch>> {
        let Some(layer) = graph.layer(found.root()) else { return Ok(None) };
        let Some(weight) = graph.weight(layer.weight).encoding.as_integer() else {
            return Ok(None);
        };
        let mut patch = Patch::before(graph, layer.node);
        let node = graph.node(layer.node);
        let look_up = |patch: &mut Patch, table: Operand| {
            patch.call_as(
                node.name.clone(),
                "aten::embedding",
                [table, graph.operand(layer.input()).clone()],
            )
        };
        let codes = patch.constant(&weight.codes);
        let mut scale = patch.constant(&weight.grid.scale);
        if weight.grid.scale.numel() > 1 {
            scale = look_up(&mut patch, scale)?;
        }
        let codes = look_up(&mut patch, codes)?;
        let values = patch.call("aten::mul.Tensor", [codes, scale])?;
        patch.replace(layer.output(), values);
        Ok(Some(patch))
    }
}

pub(super) struct ExpandInCall<'a>(pub &'a LoweringOptions<'a>);

impl Rule for ExpandInCall<'_> {
    fn name(&self) -> &str {
        "expand weights in each call"
    }

    fn pattern(&self) -> Pattern {
        Pattern::kinds(&[Kind::Linear, Kind::Convolution])
    }

    fn rewrite(&self, graph: &Graph, found: &Match) -> Result<Option<Patch>> {
        let Some(layer) = graph.layer(found.root()) else { return Ok(None) };
        let weight = graph.weight(layer.weight);
        let takes_steps =
            layer.kind == Kind::Linear && self.0.takes_steps(graph, graph.body_of(layer.node));
        let quantized = weight.encoding.as_quantized();
        let Some(quantized) = quantized.filter(|_| weight.stays_packed || takes_steps) else {
            return Ok(None);
        };
        let mut patch = Patch::before(graph, layer.node);
        if !quantized.grid.has_groups() && takes_steps && quantized.grid.scale.size()[1] == 1 {
            let result = few_rows::byte_layer(graph, &mut patch, &layer)?;
            patch.replace(layer.output(), result);
            return Ok(Some(patch));
        } else if !weight.stays_packed {
            return Ok(None);
        }
        let Quantized { codes, grid, bits, filter_scale, .. } = quantized;
        let (source, scale) = match &grid.zero_point {
            Some(zero_points) => {
                let parts = [codes, zero_points, &grid.scale].map(|part| patch.constant(part));
                let source = match bits {
                    ..=4 => PackedWeight::nibbles(&mut patch, parts, codes.size()[1])?,
                    _ => PackedWeight::Bytes(parts),
                };
                (source, filter_scale.as_ref())
            }
            None => (PackedWeight::Codes(patch.constant(codes)), Some(&grid.scale)),
        };
        let scale = scale.map(|scale| patch.constant(scale));
        if layer.kind == Kind::Linear {
            let expanded = |patch: &mut Patch| linear(graph, patch, &layer, &source, scale);
            let result = match takes_steps {
                true => few_rows::nibble_layer(graph, &mut patch, &layer, expanded)?,
                false => expanded(&mut patch)?,
            };
            patch.replace(layer.output(), result);
        } else {
            let floats = source.expand(graph, &mut patch, &layer, 0, layer.shape[0])?;
            let scaled = scale.map_or(Ok(floats.clone()), |scale| {
                patch.call("aten::mul_.Tensor", [floats, scale])
            })?;
            patch.set_input(layer.weight_port(), scaled);
        }
        Ok(Some(patch))
    }
}

fn linear(
    graph: &Graph,
    patch: &mut Patch,
    layer: &Layer,
    source: &PackedWeight,
    scale: Option<Operand>,
) -> Result<Operand> {
    let node = graph.node(layer.node);
    let filters = layer.shape[0];
    let step = (CHUNK_ELEMENTS / layer.shape[1]).max(1);
    let mut parts = Vec::new();
    for start in (0..filters).step_by(step as usize) {
        let floats = source.expand(graph, patch, layer, start, step.min(filters - start))?;
        parts.push(patch.call_as(
            node.name.clone(),
            "aten::linear",
            [node.inputs[0].clone(), floats],
        )?);
    }
    let mut result = parts[0].clone();
    if parts.len() > 1 {
        let list = patch.list(Type::Tensor, parts)?;
        result = patch.call("aten::cat", [list, (-1).into()])?;
    }
    if let Some(scale) = scale {
        let each = patch.call_at_load("aten::flatten.using_ints", [scale])?;
        result = patch.call("aten::mul_.Tensor", [result, each])?;
    }
    layer
        .bias
        .map_or(Ok(result.clone()), |bias| patch.call("aten::add_.Tensor", [result, bias.into()]))
}

/// What a weight is held as, with its filters along axis 0.
enum PackedWeight {
    Codes(Operand),
    /// The codes, zero points and scales of a weight with groups.
    Bytes([Operand; 3]),
    /// Each group as a row of a 4-bit embedding table, whose look-up is the fastest way to floats.
    Nibbles {
        table: Operand,
        scales: Operand,
        groups: i64,
    },
}

impl PackedWeight {
    /// A row is its codes in pairs, and then a scale and an offset in `float16`. Those two only take
    /// off the zero point, since the real scale can be given as the row's weight in the look-up.
    fn nibbles(
        patch: &mut Patch,
        [codes, zero_points, scales]: [Operand; 3],
        groups: i64,
    ) -> Result<Self> {
        let offsets = Tensor::f_arange(16, (tch::Kind::Half, tch::Device::Cpu))?.f_neg()?;
        let endings = Tensor::f_stack(&[offsets.f_ones_like()?, offsets], 1)?
            .f_view_dtype(tch::Kind::Uint8)?;
        let endings = patch.constant(&endings);
        let mut every_other = |start: i64| {
            patch.call_at_load(
                "aten::slice.Tensor",
                [codes.clone(), 2.into(), start.into(), Operand::NONE, 2.into()],
            )
        };
        let low = every_other(0)?;
        let high = every_other(1)?;
        let pairs = patch.call_at_load("aten::add.Tensor", [low, high, 16.into()])?;
        let zero_points = patch.call_at_load("aten::to.dtype", [zero_points, INT64.into()])?;
        let zero_points = patch.call_at_load("aten::squeeze.dim", [zero_points, 2.into()])?;
        let endings = patch.call_at_load("aten::embedding", [endings, zero_points])?;
        let table = patch.cat_at_load(vec![pairs, endings], 2)?;
        let scales = patch.call_at_load("aten::to.dtype", [scales, FLOAT32.into()])?;
        Ok(Self::Nibbles { table, scales, groups })
    }

    /// `count` filters from `start`, as new floats.
    fn expand(
        &self,
        graph: &Graph,
        patch: &mut Patch,
        layer: &Layer,
        start: i64,
        count: i64,
    ) -> Result<Operand> {
        let weight = graph.weight(layer.weight).encoding.as_quantized();
        let unpadded = weight.and_then(Quantized::length_without_padding);
        let chunk_of = |patch: &mut Patch, all: &Operand| {
            patch.call_at_load("aten::narrow", [all.clone(), 0.into(), start.into(), count.into()])
        };
        let floats = match self {
            Self::Codes(codes) => {
                let codes = chunk_of(patch, codes)?;
                return patch.call("aten::to.dtype", [codes, FLOAT32.into()]);
            }
            Self::Bytes([codes, zero_points, scales]) => {
                let [codes, zero_points, scales] = [
                    chunk_of(patch, codes)?,
                    chunk_of(patch, zero_points)?,
                    chunk_of(patch, scales)?,
                ];
                let floats = patch.call("aten::to.dtype", [codes, FLOAT32.into()])?;
                let steps = patch.call("aten::sub_.Tensor", [floats, zero_points])?;
                patch.call("aten::mul_.Tensor", [steps, scales])?
            }
            Self::Nibbles { table, scales, groups } => {
                let table = chunk_of(patch, table)?;
                let scales = chunk_of(patch, scales)?;
                let table =
                    patch.call_at_load("aten::flatten.using_ints", [table, 0.into(), 1.into()])?;
                let scales = patch.call_at_load("aten::flatten.using_ints", [scales])?;
                let rows = patch.call_at_load("aten::arange", [(count * groups).into()])?;
                let rows = patch.call_at_load("aten::to.dtype", [rows, INT32.into()])?;
                patch.call(
                    "quantized::embedding_bag_4bit_rowwise_offsets",
                    [table, rows.clone(), rows, false.into(), 0.into(), false.into(), scales],
                )?
            }
        };
        let shape = [&[count], &layer.shape[1..]].concat();
        let Some(length) = unpadded else {
            return patch.call("aten::view", [floats, shape.into()]);
        };
        let rows = patch.call("aten::view", [floats, vec![count, -1].into()])?;
        let rows = patch.call("aten::narrow", [rows, 1.into(), 0.into(), length.into()])?;
        patch.call("aten::reshape", [rows, shape.into()])
    }
}
