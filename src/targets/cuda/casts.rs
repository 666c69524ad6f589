//! Rewrites the planned nodes to compute in 16 bits.
//!
//! Each gets a 16-bit twin, whose result is cast back to `float32`. The next twin reads from before
//! that cast, so only the casts at the edges remain.

use super::int4::Int4Weight;
use super::int8::QuantizedRows;
use super::narrowing::{FLOAT16_RANGE, Narrowing, operands};
use super::products::{self, cast};
use crate::error::Result;
use crate::graph::{Graph, InPort, Layer, Node, NodeId, Operand, OutPort, Patch, Weight, WeightId};
use crate::libtorch::{Literal, Type};
use crate::ops::Kind;
use crate::runtime::InsertionPoint;
use crate::targets::lowering::{IntegerOperands, Probe};
use crate::weights::Encoding;
use indexmap::IndexMap;
use std::collections::{HashMap, HashSet};

/// The nodes from `stripped_size` on are not in the stripped graph, and only change a layout.
pub(super) fn apply(
    graph: &mut Graph,
    narrowing: &Narrowing,
    kind: tch::Kind,
    stripped_size: usize,
) -> Result<()> {
    let (narrow, tokens, originals) = Default::default();
    let mut caster = Caster { kind, stripped_size, narrow, tokens, originals };
    let layers: HashSet<NodeId> =
        graph.nodes().into_iter().filter(|id| graph.layer(*id).is_some()).collect();
    for id in graph.nodes() {
        if !graph.contains(id) {
            continue;
        }
        let mut patch = Patch::before(graph, id);
        let node = graph.node(id);
        if node.rounds_tokens() {
            caster.round_tokens(graph, &mut patch, id)?;
        } else if narrowing.contains(id) {
            caster.add_twin(graph, &mut patch, id)?;
        } else if node.kind() == Kind::Size
            && let Some(narrow) = caster.known(graph, &node.inputs[0], id)
        {
            patch.set_input(InPort::first(id), narrow);
        }
        graph.apply(patch)?;
    }
    // From these casts on, the file computes exactly what the stripped graph does.
    for (OutPort { node: cast, .. }, original) in caster.originals {
        if graph.contains(cast) && !layers.contains(&original.node) {
            let mut patch = Patch::before(graph, cast);
            let probe = Probe { point: InsertionPoint::Output(original), slack: 0.0 };
            probe.add(&mut patch, graph.node(cast).inputs[0].clone())?;
            graph.apply(patch)?;
        }
    }
    Ok(())
}

pub(super) fn is_attention_mask(node: &Node, index: usize) -> bool {
    node.kind() == Kind::Attention && node.op.position("attn_mask") == Some(index)
}

struct Caster {
    kind: tch::Kind,
    stripped_size: usize,
    /// The 16-bit form of each `float32` value that has one.
    narrow: HashMap<OutPort, OutPort>,
    /// The codes behind each value that was rounded by tokens.
    tokens: HashMap<OutPort, QuantizedRows>,
    /// For each cast back to `float32`, the stripped graph's value that it stands for.
    originals: IndexMap<OutPort, OutPort>,
}

impl Caster {
    /// The 16-bit form of `operand` that `reader` can see, if there is one.
    fn known(&self, graph: &Graph, operand: &Operand, reader: NodeId) -> Option<Operand> {
        let narrow = *self.narrow.get(&operand.value()?)?;
        let is_visible = graph.contains(narrow.node) && graph.precedes(narrow.node, reader);
        (is_visible && !graph.is_pinned(operand)).then(|| narrow.into())
    }

    /// `operand` must be `float32`.
    fn narrowed(
        &mut self,
        graph: &Graph,
        patch: &mut Patch,
        operand: &Operand,
        reader: NodeId,
    ) -> Result<Operand> {
        if let Some(id) = operand.weight() {
            return narrow_weight(graph, patch, id, self.kind);
        }
        if let Some(known) = self.known(graph, operand, reader) {
            return Ok(known);
        }
        let narrow = cast(patch, operand.clone(), self.kind)?;
        self.narrow.extend(operand.value().zip(narrow.value()));
        Ok(narrow)
    }

    fn round_tokens(&mut self, graph: &Graph, patch: &mut Patch, id: NodeId) -> Result<()> {
        let node = graph.node(id);
        let input = self.known(graph, &node.inputs[0], id).unwrap_or(node.inputs[0].clone());
        let codes = QuantizedRows::new(patch, input, node.inputs[1].clone())?;
        let values = codes.values(patch)?;
        Probe::result_of(id, 0.0).add(patch, values.clone())?;
        self.tokens.extend(values.value().map(|port| (port, codes)));
        patch.replace(OutPort::first(id), values);
        Ok(())
    }

    fn add_twin(&mut self, graph: &Graph, patch: &mut Patch, id: NodeId) -> Result<()> {
        let pieces = graph.split_pieces(id);
        let layer = graph.layer(id);
        let mut twin = match &layer {
            Some(layer) => self.layer(graph, patch, layer)?,
            None => self.follower(graph, patch, id)?,
        };
        if let Some(pieces) = pieces {
            let unpack = Node { inputs: vec![twin], ..graph.node(pieces).clone() };
            twin = OutPort::first(patch.add(unpack)).into();
        }
        if layer.is_some() {
            Probe::result_of(id, 0.0).add(patch, twin.clone())?;
        }
        let Some(first) = twin.value() else { return Ok(()) };
        for old in graph.output_ports(pieces.unwrap_or(id)) {
            let narrow = OutPort { index: old.index, ..first };
            let wide = cast(patch, narrow.into(), tch::Kind::Float)?;
            self.narrow.extend(wide.value().map(|wide| (wide, narrow)));
            let original = match id.index() < self.stripped_size {
                true => Some(old),
                false => graph.node(id).inputs[0]
                    .value()
                    .and_then(|input| self.originals.get(&input).copied()),
            };
            self.originals.extend(wide.value().zip(original));
            patch.replace(old, wide);
        }
        Ok(())
    }

    fn layer(&mut self, graph: &Graph, patch: &mut Patch, layer: &Layer) -> Result<Operand> {
        let node = graph.node(layer.node);
        let input = graph.operand(layer.input());
        if let Some(codes) = input.value().and_then(|port| self.tokens.get(&port))
            && let Some(result) = codes.linear(graph, patch, layer)?
        {
            return cast(patch, result, self.kind);
        }
        let mut inputs = node.inputs.clone();
        if layer.kind == Kind::Embedding {
            inputs[0] = narrow_weight(graph, patch, layer.weight, self.kind)?;
            return Ok(products::copy(patch, node, inputs));
        }
        inputs[0] = self.narrowed(graph, patch, input, layer.node)?;
        if let Some(bias) = layer.bias {
            inputs[2] = narrow_weight(graph, patch, bias, self.kind)?;
        }
        if let Some(weight) = Int4Weight::of(graph, layer) {
            return weight.linear(patch, node, inputs);
        }
        inputs[1] = narrow_weight(graph, patch, layer.weight, self.kind)?;
        if node.op.is_image_convolution() {
            inputs[1] = patch
                .call_at_load("aten::clone", [inputs[1].clone(), Literal::CHANNELS_LAST.into()])?;
        }
        let floats = 0..if layer.bias.is_some() { 3 } else { 2 };
        products::on_any_device(patch, node, inputs, &floats.collect::<Vec<_>>(), self.kind)
    }

    fn follower(&mut self, graph: &Graph, patch: &mut Patch, id: NodeId) -> Result<Operand> {
        let node = graph.node(id);
        let mut inputs = operands(graph, id).to_vec();
        let mut floats = Vec::new();
        // A BatchNorm takes its statistics in `float32`.
        let count = if node.kind() == Kind::BatchNorm { 1 } else { inputs.len() };
        for (index, input) in inputs.iter_mut().enumerate().take(count) {
            let is_float = graph.element_kind(input) == Some(tch::Kind::Float);
            let is_number = graph.shape(input) == Some(vec![]);
            if let Some(known) = self.known(graph, input, id) {
                *input = known;
            } else if is_float && is_attention_mask(node, index) {
                *input = self.mask(patch, input.clone())?;
            } else if is_float && !is_number {
                *input = self.narrowed(graph, patch, input, id)?;
            } else {
                continue;
            }
            floats.push(index);
        }
        match node.kind() {
            Kind::Concat => {
                let list = patch.list(Type::Tensor, inputs)?;
                Ok(products::copy(patch, node, vec![list, node.inputs[1].clone()]))
            }
            Kind::MatMul | Kind::Attention => {
                products::on_any_device(patch, node, inputs, &floats, self.kind)
            }
            _ => Ok(products::copy(patch, node, inputs)),
        }
    }

    /// The least `float32` would become infinite, and a row that is all masked would then be NaN.
    fn mask(&self, patch: &mut Patch, mask: Operand) -> Result<Operand> {
        let largest =
            if self.kind == tch::Kind::Half { *FLOAT16_RANGE.end() } else { f32::MAX.into() };
        let finite = patch.call("aten::clamp_min", [mask, (-largest / 2.0).into()])?;
        cast(patch, finite, self.kind)
    }
}

/// The weight in `kind`, made on loading unless it is stored so.
fn narrow_weight(
    graph: &Graph,
    patch: &mut Patch,
    id: WeightId,
    kind: tch::Kind,
) -> Result<Operand> {
    let weight = graph.weight(id);
    let values = match &weight.encoding {
        Encoding::Widened(values) => {
            let stored =
                patch.add_weight(Weight::constant(weight.name.clone(), values.shallow_clone()));
            if values.f_kind()? == kind {
                return Ok(stored);
            }
            stored
        }
        encoding if encoding.factors().is_some() => {
            IntegerOperands::add(graph, patch, id)?.expand_on_load(patch)?
        }
        _ => id.into(),
    };
    patch.call_at_load("aten::to.dtype", [values, Literal::of_kind(kind).into()])
}
