//! A norm over fewer channels divides by another size. Its gain and bias make up for that on average.

use super::{Remains, Walks};
use crate::error::Result;
use crate::graph::{Graph, InPort, NodeId, OutPort, Patch};
use crate::weights::Encoding;
use tch::{Kind, Tensor};

/// A channel that hardly varies keeps its gain.
const DAMPING: f64 = 1e-4;

pub(super) fn refit(
    graph: &mut Graph,
    reference: &Graph,
    id: NodeId,
    walks: &mut Walks,
    remains: &Remains,
) -> Result<()> {
    let stored = |name: &str| {
        let port = InPort { node: id, index: graph.node(id).op.position(name)? };
        Some((port, graph.weight(graph.operand(port).weight()?)))
    };
    let output = OutPort::first(id);
    let (Some((gain_port, gain)), Some((axis, _))) =
        (stored("weight"), remains.channels.get(&output))
    else {
        return Ok(());
    };
    let stretch = walks.changed.stretch_to(graph, &walks.hooks, id);
    let true_stretch = walks.reference.stretch_to(reference, &walks.hooks, id);
    let mut sums = Vec::new();
    let mut count = 0;
    for batch in 0..walks.changed.batches.len() {
        // The run stays before the norm, which is about to change.
        let found = walks.changed.advance(&stretch, batch, |frame| {
            stretch.executor.run_until(frame, id)?;
            stretch.executor.run_through(&mut frame.clone(), id)?.tensor()
        })?;
        let wanted = walks.reference.advance(&true_stretch, batch, |frame| {
            remains.of(output, true_stretch.executor.run_through(frame, id)?.tensor()?)
        })?;
        let by_channel =
            |values: Tensor| values.f_movedim(*axis as i64, 0)?.f_unsqueeze(1)?.f_flatten(1, -1);
        let found = by_channel(found)?;
        let wanted = by_channel(wanted)?;
        count += found.size()[1];
        let terms =
            Tensor::f_stack(&[&found, &wanted, &found.f_square()?, &found.f_mul(&wanted)?], 0)?;
        sums.push(terms.f_sum_dim_intlist(2, false, Kind::Double)?);
    }
    drop(stretch);
    let means =
        Tensor::f_stack(&sums, 0)?.f_sum_dim_intlist(0, false, None)?.f_div_scalar(count.max(1))?;
    let bias = stored("bias");
    let [slope, offset] = best_line(&means, bias.is_some())?;

    let mut patch = Patch::before(graph, id);
    let changes = [(gain_port, gain, None)]
        .into_iter()
        .chain(bias.map(|(port, bias)| (port, bias, Some(&offset))));
    for (port, weight, offset) in changes {
        let values = weight.encoding.decode()?.f_mul(&slope)?;
        let values = offset.map_or(Ok(values.shallow_clone()), |offset| values.f_add(offset))?;
        let changed = patch.add_weight(weight.with_encoding(Encoding::Dense(values)));
        patch.set_input(port, changed);
    }
    graph.apply(patch)
}

/// The slope and offset that best take x to y in each channel, from the means of x, y, x² and xy.
fn best_line(means: &Tensor, has_offset: bool) -> Result<[Tensor; 2]> {
    let centre = |row| means.f_get(row)?.f_mul_scalar(i64::from(has_offset));
    let x = centre(0)?;
    let y = centre(1)?;
    let variance = means.f_get(2)?.f_sub(&x.f_square()?)?;
    let covariance = means.f_get(3)?.f_sub(&x.f_mul(&y)?)?;
    let damping = variance.f_mean(None)?.f_mul_scalar(DAMPING)?.f_add_scalar(1e-20)?;
    let slope = covariance.f_add(&damping)?.f_div(&variance.f_add(&damping)?)?;
    let offset = y.f_sub(&slope.f_mul(&x)?)?;
    Ok([slope.f_to_kind(Kind::Float)?, offset.f_to_kind(Kind::Float)?])
}
