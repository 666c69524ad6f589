//! Times the layers of a lowered graph, on the kernels that its file runs.

use super::costs::LayerTime;
use crate::data::Feed;
use crate::error::Result;
use crate::evaluation::timed_batch;
use crate::graph::{BlockId, Graph, NodeId};
use crate::metrics::time_in_turns;
use crate::ops::Kind;
use crate::runtime::{Executor, Hooks, Stopwatch};
use crate::targets::lowering::Lowered;
use indexmap::IndexMap;
use std::collections::HashMap;
use std::time::Duration;

const BUDGET: Duration = Duration::from_secs(4);
/// A layer that keeps more of its weights than this shows little of how its time depends on them.
const MOST_TELLING_SHARE: f64 = 0.8;

/// By the name of each layer, its milliseconds and its number of weights.
pub(super) struct Profile(IndexMap<String, [f64; 2]>);

impl Profile {
    /// Each model is a stripped graph, and what that was lowered to. They take turns, so that a change
    /// in the machine's load meets both alike.
    pub fn measure(
        models: [(&Graph, &Lowered); 2],
        body: BlockId,
        feed: &Feed,
        batch_size: usize,
    ) -> Result<[Self; 2]> {
        let graphs = [models[0].1.without_probes()?, models[1].1.without_probes()?];
        let hooks = Hooks::default();
        let stopwatches = <[Stopwatch; 2]>::default();
        let mut times = <[HashMap<NodeId, Vec<Duration>>; 2]>::default();
        time_in_turns(graphs.len(), BUDGET, |at| {
            let executor = Executor::new(&graphs[at], body, feed.device(), &hooks);
            executor.timed_by(&stopwatches[at]).run(feed.call(timed_batch(feed, batch_size))?)?;
            for (id, time) in stopwatches[at].take() {
                times[at].entry(id).or_default().push(time);
            }
            Ok(())
        })?;
        Ok([0, 1].map(|at| {
            let stripped = models[at].0;
            let mut by_layer: HashMap<NodeId, f64> = HashMap::new();
            for (id, owner) in owners(stripped, &graphs[at], body) {
                if let Some(times) = times[at].get_mut(&id) {
                    // The first calls and a busy machine only ever add time.
                    times.sort();
                    *by_layer.entry(owner).or_default() +=
                        1e3 * times[times.len() / 4].as_secs_f64();
                }
            }
            Self::of_layers(stripped, body, &by_layer)
        }))
    }

    /// Linear layers that read one value may share a kernel, so they share their time by their sizes.
    fn of_layers(graph: &Graph, body: BlockId, times: &HashMap<NodeId, f64>) -> Self {
        let size = |id: NodeId| {
            graph.layer(id).map_or(1.0, |layer| layer.shape.iter().product::<i64>() as f64)
        };
        let entry = |id: NodeId| {
            let input = graph.node(id).inputs[0].value().filter(|_| graph.kind(id) == Kind::Linear);
            let readers =
                input.into_iter().flat_map(|input| graph.readers(input)).map(|reader| reader.node);
            let mut sharing: Vec<NodeId> = readers
                .filter(|other| graph.kind(*other) == Kind::Linear && *other != id)
                .collect();
            sharing.push(id);
            let time: f64 = sharing.iter().filter_map(|id| times.get(id)).sum();
            let all: f64 = sharing.iter().map(|id| size(*id)).sum();
            (graph.node(id).name.clone(), [time * size(id) / all, size(id)])
        };
        let layers = graph
            .nodes_under(body)
            .into_iter()
            .filter(|id| Kind::WEIGHTED.contains(&graph.kind(*id)));
        Self(layers.map(entry).collect())
    }

    /// Each layer's time as a line through this profile and that of a `narrower` model.
    pub fn lines(&self, narrower: &Self) -> IndexMap<String, LayerTime> {
        let fixed_share = |name: &String, [time, weights]: [f64; 2]| {
            let [narrow_time, narrow_weights] = *narrower.0.get(name)?;
            let share = narrow_weights / weights;
            (share <= MOST_TELLING_SHARE && time > 0.0)
                .then(|| ((narrow_time / time - share) / (1.0 - share)).clamp(0.0, 1.0))
        };
        let mut known: Vec<f64> =
            self.0.iter().filter_map(|(name, own)| fixed_share(name, *own)).collect();
        known.sort_by(f64::total_cmp);
        let typical = known.get(known.len() / 2).copied().unwrap_or(0.0);
        let line = |(name, figures): (&String, &[f64; 2])| {
            let fixed_share = fixed_share(name, *figures).unwrap_or(typical);
            (name.clone(), LayerTime { milliseconds: figures[0], fixed_share })
        };
        self.0.iter().map(line).collect()
    }
}

/// Each node of the `lowered` graph, with the layer of the `stripped` one that its time counts for.
/// Lowering puts a layer's name on the last of the nodes that it becomes, or on one near that.
fn owners(stripped: &Graph, lowered: &Graph, body: BlockId) -> Vec<(NodeId, NodeId)> {
    let nodes = stripped.nodes_under(body);
    let is_layer = |id: &NodeId| Kind::WEIGHTED.contains(&stripped.kind(*id));
    let Some(mut layer) = nodes.iter().copied().find(is_layer) else { return Vec::new() };
    let mut by_name = HashMap::new();
    for id in nodes.into_iter().filter(|id| !stripped.node(*id).name.is_empty()) {
        layer = if is_layer(&id) { id } else { layer };
        by_name.insert(stripped.node(id).name.as_str(), layer);
    }
    let owned = |id: NodeId| {
        layer = by_name.get(lowered.node(id).name.as_str()).copied().unwrap_or(layer);
        (id, layer)
    };
    lowered.nodes_under(body).into_iter().rev().map(owned).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_widths_tell_a_layers_fixed_time_from_the_rest() {
        let profile = |layers: [[f64; 2]; 4]| {
            Profile(["a", "b", "c", "d"].map(String::from).into_iter().zip(layers).collect())
        };
        let whole = profile([[4.0, 100.0]; 4]);
        let narrower = profile([[2.5, 50.0], [1.0, 50.0], [5.0, 25.0], [3.9, 100.0]]);

        let shares: Vec<f64> =
            whole.lines(&narrower).values().map(|time| time.fixed_share).collect();

        assert_eq!(shares, [0.25, 0.0, 1.0, 0.25]);
    }
}
