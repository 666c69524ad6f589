//! Chooses between `float16`, which is the finer, and `bfloat16`, which has `float32`'s range.

use super::casts::is_attention_mask;
use super::int4;
use super::narrowing::{FLOAT16_RANGE, Narrowing, operands};
use crate::data::Feed;
use crate::error::Result;
use crate::graph::{BlockId, Graph, NodeId, Operand, OutPort};
use crate::ops::Kind;
use crate::plan::{BFloat16Reason, FloatType};
use crate::runtime::{Executor, Hooks, InsertionPoint};
use crate::weights::Encoding;
use indexmap::IndexMap;
use std::cell::RefCell;
use tch::Tensor;

const SAMPLES: usize = 1024;
/// Later inputs may give values this many times larger than any that were seen.
const HEADROOM: f64 = 4.0;
/// A layer's values that all lie below this keep less than 40 dB in `float16`.
const LEAST_PEAK: f64 = 1e-5;

pub(super) fn choose(
    graph: &Graph,
    narrowing: &Narrowing,
    calibration: Option<(BlockId, &Feed)>,
) -> Result<FloatType> {
    let mut nodes = graph.nodes();
    nodes.retain(|id| narrowing.contains(*id));
    let mut layers = nodes.iter().filter_map(|id| graph.layer(*id));
    if layers.clone().any(|layer| int4::Int4Weight::of(graph, &layer).is_some()) {
        return Ok(FloatType::BFloat16(BFloat16Reason::Int4Kernel));
    }
    let is_stored_so = |encoding: &Encoding| {
        encoding.elements().f_kind().is_ok_and(|kind| kind == tch::Kind::BFloat16)
    };
    if layers.any(|layer| is_stored_so(&graph.weight(layer.weight).encoding)) {
        return Ok(FloatType::BFloat16(BFloat16Reason::Weights));
    }
    let peaks = measure(graph, &nodes, calibration)?;
    for id in nodes {
        for point in narrow_points(graph, id) {
            let peak = peaks[&point];
            let is_weight = matches!(point, InsertionPoint::Weight(_));
            let is_too_large = peak * if is_weight { 1.0 } else { HEADROOM } > *FLOAT16_RANGE.end();
            let is_too_small = Kind::LAYERS.contains(&graph.kind(id))
                && graph.node(id).argument("bias") != Some(&point.operand(graph))
                && (f64::MIN_POSITIVE..LEAST_PEAK).contains(&peak);
            if is_too_large || is_too_small {
                let node = graph.node(id).label().to_owned();
                return Ok(FloatType::BFloat16(BFloat16Reason::OutOfRange { node, peak }));
            }
        }
    }
    Ok(FloatType::Float16)
}

/// Where the values pass that a node reads or gives in 16 bits.
fn narrow_points(graph: &Graph, id: NodeId) -> Vec<InsertionPoint> {
    let node = graph.node(id);
    let count = if node.kind() == Kind::BatchNorm { 1 } else { usize::MAX };
    let inputs = operands(graph, id).iter().enumerate().take(count);
    let inputs = inputs.filter(|(index, _)| !is_attention_mask(node, *index));
    let point = |(_, input): (usize, &Operand)| match *input {
        Operand::Value(port) => Some(InsertionPoint::Output(port)),
        Operand::Weight(id) => Some(InsertionPoint::Weight(id)),
        Operand::Literal(_) => None,
    };
    inputs.filter_map(point).chain([InsertionPoint::Output(OutPort::first(id))]).collect()
}

/// The largest finite magnitude at each point; 0 if no sample reaches it.
fn measure(
    graph: &Graph,
    nodes: &[NodeId],
    calibration: Option<(BlockId, &Feed)>,
) -> Result<IndexMap<InsertionPoint, f64>> {
    let points = nodes.iter().flat_map(|id| narrow_points(graph, *id));
    // They stay tensors until the end, as reading one makes the host wait for a GPU.
    let peaks: IndexMap<InsertionPoint, RefCell<Tensor>> =
        points.map(|point| (point, RefCell::new(Tensor::from(0f32)))).collect();
    let mut hooks = Hooks::default();
    for (point, peak) in &peaks {
        let watch = move |values: &Tensor| {
            if values.numel() > 0 && values.f_is_floating_point()? {
                let largest = values.f_abs()?.f_nan_to_num_(0.0, 0.0, 0.0)?.f_max()?;
                let larger = largest.f_maximum(&peak.borrow())?;
                *peak.borrow_mut() = larger;
            }
            Ok(())
        };
        match point {
            InsertionPoint::Weight(id) => {
                let slices = graph.weight(*id).encoding.slices()?;
                slices.iter().try_for_each(|slice| watch(&slice.decode()?))?;
            }
            _ => hooks.watch(*point, watch),
        }
    }
    let encoder = calibration.and_then(|(_, feed)| feed.encoder());
    let encoder =
        encoder.as_ref().and_then(|(name, feed)| Some((graph.method(name).ok()?.body, feed)));
    for (body, feed) in encoder.into_iter().chain(calibration) {
        let executor = Executor::new(graph, body, feed.device(), &hooks);
        for batch in feed.batches(SAMPLES) {
            executor.run(feed.call(batch)?)?;
        }
    }
    peaks.iter().map(|(point, peak)| Ok((*point, peak.borrow().f_double_value(&[])?))).collect()
}
