//! Sorts channels into clusters: sets that lie in the same layers and pieces, and so are
//! interchangeable when it comes to widths and FLOPs.

use super::{Channel, Edit, TrackedLayer};
use crate::graph::{Graph, NodeId};
use crate::ops::Kind;
use indexmap::IndexMap;
use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;

pub(in crate::algorithms::pruning) struct Cluster {
    pub channels: Vec<Channel>,
    /// The layers that write the channels and those that mix them: each one's place in the
    /// analysis, and how many of its filters or inputs one channel stands for.
    pub producers: Vec<(usize, usize)>,
    pub consumers: Vec<(usize, usize)>,
    pub norms: Vec<NodeId>,
    /// Equal sets of positions in `channels` that must lose equally many, so that the groups of
    /// grouped convolutions and of GroupNorms stay equal.
    pub groups: Vec<Vec<usize>>,
    /// Why no channel can go, if so.
    pub blocked: Option<String>,
    channel_multiple: usize,
}

impl Cluster {
    /// The number of channels that stay is a multiple of this, if any go.
    pub fn step(&self) -> usize {
        let groups = self.groups.len();
        // One channel can stand for many of a layer's, as an attention head does.
        let is_round = |step: &usize| {
            self.producers
                .iter()
                .chain(&self.consumers)
                .all(|(_, times)| (step * times).is_multiple_of(self.channel_multiple))
        };
        (1..).map(|times| times * groups).find(is_round).unwrap_or(groups)
    }
}

/// Channels that a node takes in equal groups.
pub(super) struct Grouping {
    pub node: NodeId,
    pub channels: Vec<Channel>,
    pub groups: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Occurrence {
    Output(usize),
    Input(usize),
    Piece(usize),
}

/// Where a channel lies, and how many times.
type Occurrences = Vec<(Occurrence, usize)>;

pub(super) fn gather(
    graph: &Graph,
    layers: &[TrackedLayer],
    pieces: &[Vec<Channel>],
    group_norms: &[Grouping],
    edits: &[Edit],
    reasons: &HashMap<Channel, Rc<str>>,
    channel_multiple: usize,
) -> Vec<Cluster> {
    let outputs =
        layers.iter().enumerate().map(|(at, layer)| (Occurrence::Output(at), &layer.outputs));
    let consumers = layers.iter().enumerate().filter(|(_, layer)| layer.is_consumer());
    let inputs = consumers.map(|(at, layer)| (Occurrence::Input(at), &layer.inputs));
    let pieces = pieces.iter().enumerate().map(|(at, piece)| (Occurrence::Piece(at), piece));
    let mut places: IndexMap<Channel, Occurrences> = IndexMap::new();
    for (place, channels) in outputs.chain(inputs).chain(pieces) {
        for channel in channels {
            let where_found = places.entry(*channel).or_default();
            match where_found.last_mut() {
                Some((last, times)) if *last == place => *times += 1,
                _ => where_found.push((place, 1)),
            }
        }
    }
    let mut alike: IndexMap<_, Vec<Channel>> = IndexMap::new();
    for (channel, where_found) in places
        .into_iter()
        .filter(|(_, where_found)| matches!(where_found[0].0, Occurrence::Output(_)))
    {
        alike.entry((where_found, reasons.contains_key(&channel))).or_default().push(channel);
    }
    let mut norms: HashMap<Channel, BTreeSet<NodeId>> = HashMap::new();
    for edit in edits.iter().filter(|edit| graph.kind(edit.port.node) == Kind::BatchNorm) {
        for channel in &edit.channels {
            norms.entry(*channel).or_default().insert(edit.port.node);
        }
    }
    let cluster = |((places, _), channels): ((Occurrences, bool), Vec<Channel>)| {
        let mut cluster = Cluster {
            producers: Vec::new(),
            consumers: Vec::new(),
            norms: norms.get(&channels[0]).into_iter().flatten().copied().collect(),
            groups: vec![(0..channels.len()).collect()],
            blocked: reasons.get(&channels[0]).map(ToString::to_string),
            channels,
            channel_multiple,
        };
        for (place, times) in places {
            match place {
                Occurrence::Output(layer) => cluster.producers.push((layer, times)),
                Occurrence::Input(layer) => cluster.consumers.push((layer, times)),
                Occurrence::Piece(_) => {}
            }
        }
        if cluster.blocked.is_none() {
            cluster.blocked = divide_into_groups(graph, &mut cluster, layers, group_norms)
                .and_then(|()| has_room(&cluster))
                .err();
        }
        cluster
    };
    alike.into_iter().map(cluster).collect()
}

fn divide_into_groups(
    graph: &Graph,
    cluster: &mut Cluster,
    layers: &[TrackedLayer],
    group_norms: &[Grouping],
) -> Result<(), String> {
    let position: HashMap<Channel, usize> = cluster.channels.iter().copied().zip(0..).collect();
    let outputs = cluster.producers.iter().map(|(at, _)| (&layers[*at], &layers[*at].outputs));
    let inputs = cluster.consumers.iter().map(|(at, _)| (&layers[*at], &layers[*at].inputs));
    let mut memberships = vec![Vec::new(); position.len()];
    let of_layers = outputs.chain(inputs).filter(|(tracked, _)| tracked.is_consumer());
    let of_layers =
        of_layers.map(|(t, channels)| (t.layer.node, channels, t.layer.groups() as usize));
    let of_norms = group_norms
        .iter()
        .filter(|norm| norm.channels.iter().any(|channel| position.contains_key(channel)));
    let of_norms = of_norms.map(|norm| (norm.node, &norm.channels, norm.groups));
    for (node, channels, groups) in of_layers.chain(of_norms).filter(|(.., groups)| *groups > 1) {
        let mut shares = vec![0; groups];
        for (group, members) in channels.chunks(channels.len() / shares.len()).enumerate() {
            for at in members.iter().filter_map(|channel| position.get(channel)) {
                memberships[*at].push(group);
                shares[group] += 1;
            }
        }
        let mut groups: IndexMap<&Vec<usize>, Vec<usize>> = IndexMap::new();
        memberships
            .iter()
            .enumerate()
            .for_each(|(at, where_found)| groups.entry(where_found).or_default().push(at));
        cluster.groups = groups.into_values().collect();
        let is_even = shares.iter().all(|share| *share == shares[0]);
        if !is_even || cluster.groups.iter().any(|group| group.len() != cluster.groups[0].len()) {
            return Err(format!(
                "{} has them spread unevenly over its groups",
                graph.node(node).label()
            ));
        }
    }
    Ok(())
}

fn has_room(cluster: &Cluster) -> Result<(), String> {
    let count = cluster.channels.len();
    let step = cluster.step();
    (count > step).then_some(()).ok_or_else(|| {
        format!("it has {count} separable channels, and must keep a multiple of {step}")
    })
}
