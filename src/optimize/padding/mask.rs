//! The values that may be a padding mask, and the tokens that one keeps.

use crate::data::Feed;
use crate::error::Result;
use crate::graph::{BlockId, Graph, Operand, OutPort, Patch};
use crate::import::EXAMPLE_BATCH_SIZE;
use crate::ops::Kind;
use crate::optimize::tokens::TokenAxes;
use crate::runtime::{Executor, Hooks, InsertionPoint};
use std::cell::RefCell;
use std::collections::HashSet;
use tch::Tensor;

const MOST_CANDIDATES: usize = 4;

/// A `[samples, tokens]` value.
#[derive(Clone, Copy)]
pub(super) struct Mask {
    pub value: OutPort,
    pub axes: TokenAxes,
    /// It is true at the padding, and not at the real tokens.
    pub marks_padding: bool,
}

/// The positions that are computed even if they are padding, as an output may read them.
#[derive(Clone, Copy)]
pub(super) struct Kept {
    pub first: bool,
    pub last: bool,
}

impl Mask {
    /// The values of zeros and ones that follow from the inputs, and from no other such value.
    pub fn candidates(graph: &Graph, body: BlockId, feed: &Feed) -> Result<Vec<Self>> {
        let layers = graph.nodes_in(body).filter(|id| graph.kind(*id) == Kind::Linear);
        let inputs = layers.filter_map(|id| graph.shape(&graph.node(id).inputs[0]));
        let shapes: HashSet<Vec<i64>> = inputs
            .filter(|shape| shape.len() == 3 && shape[1] > 1)
            .map(|shape| shape[..2].to_vec())
            .collect();
        let mut values: Vec<OutPort> =
            graph.nodes_in(body).flat_map(|id| graph.output_ports(id)).collect();
        values.retain(|value| {
            let output = graph.output(*value);
            !output.pinned && output.example.as_ref().is_some_and(|e| shapes.contains(&e.shape))
        });
        if values.is_empty() || graph.has_state() || graph.is_random() {
            return Ok(Vec::new());
        }
        let flags = of_zeros_and_ones(graph, body, feed, &values)?;
        let mut derived = HashSet::new();
        let mut masks = Vec::new();
        for id in graph.nodes_in(body).filter(|id| graph.kind(*id) != Kind::Size) {
            let mut sources = graph.node(id).inputs.iter().filter_map(Operand::value);
            let is_derived = sources.any(|source| derived.contains(&source));
            for value in graph.output_ports(id) {
                if is_derived || flags.contains(&value) && follows_inputs(graph, value) {
                    derived.insert(value);
                    masks.extend(Self::readings(graph, value).into_iter().filter(|_| !is_derived));
                }
            }
        }
        masks.truncate(MOST_CANDIDATES);
        Ok(masks)
    }

    fn readings(graph: &Graph, value: OutPort) -> Vec<Self> {
        let Some(example) = graph.example(&value.into()).filter(|e| e.shape.len() == 2) else {
            return Vec::new();
        };
        let axes = TokenAxes([example.shape[0], example.shape[1]]);
        let ways: &[bool] = if example.kind == tch::Kind::Bool { &[false, true] } else { &[false] };
        ways.iter().map(|&marks_padding| Self { value, axes, marks_padding }).collect()
    }

    /// Adds a `bool` tensor that is true at the real tokens.
    pub fn real_tokens(self, patch: &mut Patch) -> Result<Operand> {
        let op = if self.marks_padding { "aten::eq.Scalar" } else { "aten::ne.Scalar" };
        patch.call(op, [self.value.into(), 0.into()])
    }
}

fn follows_inputs(graph: &Graph, value: OutPort) -> bool {
    graph.kind(value.node) == Kind::Input
        || !graph.sources_of(value.node, &[Kind::Input]).is_empty()
}

fn of_zeros_and_ones(
    graph: &Graph,
    body: BlockId,
    feed: &Feed,
    values: &[OutPort],
) -> Result<HashSet<OutPort>> {
    let found = RefCell::new(HashSet::new());
    let mut hooks = Hooks::default();
    for &value in values {
        let found = &found;
        hooks.watch(InsertionPoint::Output(value), move |tensor| {
            let others = tensor.f_ne(0)?.f_logical_and(&tensor.f_ne(1)?)?;
            found.borrow_mut().extend((others.f_any()?.f_int64_value(&[])? == 0).then_some(value));
            Ok(())
        });
    }
    let arguments = feed.call(feed.batch_of(0, EXAMPLE_BATCH_SIZE))?;
    Executor::new(graph, body, feed.device(), &hooks).run(arguments)?;
    drop(hooks);
    Ok(found.into_inner())
}

impl Kept {
    /// The tokens to compute, given the `real` ones. A sample that is all padding keeps all of its
    /// own, as its attention then spreads over them.
    pub fn add(self, patch: &mut Patch, real: Operand) -> Result<Operand> {
        let has_any = patch.call("aten::any.dim", [real.clone(), 1.into(), true.into()])?;
        let is_empty = patch.call("aten::logical_not", [has_any])?;
        let mut kept = patch.call("aten::logical_or", [real, is_empty])?;
        let positions = self.positions();
        if !positions.is_empty() {
            let device = patch.call("prim::device", [kept.clone()])?;
            let positions =
                patch.call("aten::tensor", [positions.into(), Operand::NONE, device])?;
            kept =
                patch.call("aten::index_fill.int_Scalar", [kept, 1.into(), positions, 1.into()])?;
        }
        Ok(kept)
    }

    /// The same, where no sample is all padding.
    pub fn of(self, real: &Tensor) -> Result<Tensor> {
        let positions = Tensor::f_from_slice(&self.positions())?.f_to_device(real.device())?;
        Ok(real.f_index_fill(1, &positions, 1)?)
    }

    fn positions(self) -> Vec<i64> {
        [(self.first, 0), (self.last, -1)]
            .into_iter()
            .filter_map(|(is_kept, at)| is_kept.then_some(at))
            .collect()
    }
}
