//! A dry run that follows every filter's channel through the graph, without reading a weight.
//!
//! Each filter starts a symbolic channel. An operator passes channels on, ties some together so
//! that they can only go together, or blocks them with a reason. What comes out is the clusters,
//! and a list of the edits that removing any of their channels calls for.

mod channels;
mod clusters;
mod layers;
mod norms;
mod operators;
mod shapes;
mod sizes;
mod sources;

pub(super) use clusters::Cluster;

use super::Options;
use crate::graph::{BlockId, Graph, InPort, Layer, NodeId, Operand, OutPort, WeightId};
use crate::ops::{Kind, SizeQuery};
use channels::Channels;
use std::collections::{HashMap, HashSet};

/// After the run, tied channels have one number.
pub(super) type Channel = usize;

pub(super) struct Analysis {
    pub clusters: Vec<Cluster>,
    /// In program order.
    pub layers: Vec<TrackedLayer>,
    pub edits: Vec<Edit>,
    pub tracks: HashMap<OutPort, Track>,
}

pub(super) struct TrackedLayer {
    pub layer: Layer,
    pub inputs: Vec<Channel>,
    pub outputs: Vec<Channel>,
}

/// A change to what `port` reads.
pub(super) struct Edit {
    pub port: InPort,
    pub channels: Vec<Channel>,
    /// Channels whose count the port's present value is computed from.
    pub counted: Vec<Channel>,
    pub change: Change,
}

pub(super) enum Change {
    /// A stored tensor keeps only the remaining channels along this axis.
    Select { axis: usize },
    /// An integer becomes the number of remaining channels.
    Count,
    /// This entry of a list of sizes follows the number of remaining channels.
    SizeEntry { position: usize },
    /// A split gets explicit sizes; its pieces had these lengths.
    Pieces { axis: usize, lengths: Vec<usize> },
}

/// The channels to remove.
#[derive(Default)]
pub(super) struct Removal(pub HashSet<Channel>);

impl Edit {
    /// For a stored vector with one value per channel.
    pub fn select(port: InPort, channels: &[Channel]) -> Self {
        Self {
            port,
            channels: channels.to_vec(),
            counted: Vec::new(),
            change: Change::Select { axis: 0 },
        }
    }
}

impl Removal {
    pub fn touches(&self, channels: &[Channel]) -> bool {
        channels.iter().any(|channel| self.0.contains(channel))
    }

    /// The positions in `channels` that stay.
    pub fn kept(&self, channels: &[Channel]) -> Vec<i64> {
        (0..)
            .zip(channels)
            .filter(|(_, channel)| !self.0.contains(channel))
            .map(|(at, _)| at)
            .collect()
    }
}

impl TrackedLayer {
    /// Whether its filters mix channels. A depthwise layer passes its input's channels on.
    pub fn is_consumer(&self) -> bool {
        self.layer.groups() == 1 || self.layer.groups() < self.layer.input_channels()
    }
}

/// The channel at each position along one axis of a tensor.
#[derive(Clone)]
pub(super) struct Track {
    pub axis: usize,
    pub channels: Vec<Channel>,
}

/// Why channels stop at a node, as a phrase that follows its name.
type Stop = &'static str;

struct DryRun<'a> {
    graph: &'a Graph,
    body: BlockId,
    options: &'a Options,
    first_layers: HashSet<NodeId>,
    channels: Channels,
    tracks: HashMap<OutPort, Track>,
    layers: Vec<TrackedLayer>,
    edits: Vec<Edit>,
    /// Pieces of tensors, which keep their widths round just as layers do.
    pieces: Vec<Vec<Channel>>,
    size_readers: Vec<(NodeId, SizeQuery)>,
    group_norms: Vec<clusters::Grouping>,
    /// The columns of each embedding's weight.
    embeddings: HashMap<WeightId, Vec<Channel>>,
}

/// Layers that lose channels keep a multiple of `channel_multiple`.
pub(super) fn analyse(
    graph: &Graph,
    body: BlockId,
    options: &Options,
    channel_multiple: usize,
) -> Analysis {
    let inputs = graph.of_kinds(body, &[Kind::Input]);
    let mut run = DryRun {
        graph,
        body,
        options,
        first_layers: inputs.flat_map(|input| graph.next_of(input, &Kind::WEIGHTED)).collect(),
        channels: Channels::default(),
        tracks: HashMap::new(),
        layers: Vec::new(),
        edits: Vec::new(),
        pieces: Vec::new(),
        size_readers: Vec::new(),
        group_norms: Vec::new(),
        embeddings: HashMap::new(),
    };
    for id in graph.nodes_in(body) {
        if let Err(stop) = run.visit(id) {
            run.block_inputs(id, stop);
        }
    }
    run.follow_sizes();
    run.finish(channel_multiple)
}

impl DryRun<'_> {
    fn track(&self, operand: &Operand) -> Option<Track> {
        self.tracks.get(&operand.value()?).cloned()
    }

    fn shape(&self, operand: &Operand) -> Result<Vec<i64>, Stop> {
        self.graph.shape(operand).ok_or("has an input or output that is not a tensor")
    }

    fn set_track(&mut self, port: OutPort, track: Track) {
        let readers = self.graph.readers(port);
        if self.graph.output(port).pinned {
            self.block(&track.channels, port.node, "gives a tensor that is overwritten in place");
        } else if readers.iter().any(|reader| self.graph.block_of(reader.node) != self.body) {
            self.block(&track.channels, port.node, "gives a tensor that a branch or a loop reads");
        }
        // A lone channel broadcasts, and can never be removed.
        if track.channels.len() > 1 {
            self.tracks.insert(port, track);
        } else {
            self.block(&track.channels, port.node, "has only one channel");
        }
    }

    fn block(&mut self, channels: &[Channel], at: NodeId, stop: Stop) {
        self.channels.block(channels, format!("{} {stop}", self.graph.node(at).label()));
    }

    fn block_inputs(&mut self, id: NodeId, stop: Stop) {
        let graph = self.graph;
        let items = graph.concat_list(id).map_or(&[][..], |list| &graph.node(list).inputs);
        for input in graph.node(id).inputs.iter().chain(items) {
            if let Some(track) = self.track(input) {
                self.block(&track.channels, id, stop);
            }
        }
    }

    /// Channels for a tensor that comes from no filter.
    fn fixed_channels(&mut self, count: i64, at: NodeId) -> Vec<Channel> {
        let channels = self.channels.fresh(count as usize);
        self.block(&channels, at, "ties them to a tensor whose channels cannot be removed");
        channels
    }

    fn edit(&mut self, port: InPort, channels: &[Channel], change: Change) {
        self.edits.push(Edit { port, channels: channels.to_vec(), counted: Vec::new(), change });
    }

    fn finish(mut self, channel_multiple: usize) -> Analysis {
        let (representatives, reasons) = self.channels.resolve();
        let layers =
            self.layers.iter_mut().flat_map(|layer| [&mut layer.inputs, &mut layer.outputs]);
        let edits = self.edits.iter_mut().flat_map(|edit| [&mut edit.channels, &mut edit.counted]);
        let tracks = self.tracks.values_mut().map(|track| &mut track.channels);
        let norms = self.group_norms.iter_mut().map(|norm| &mut norm.channels);
        for channel in
            layers.chain(edits).chain(tracks).chain(norms).chain(&mut self.pieces).flatten()
        {
            *channel = representatives[*channel];
        }
        let clusters = clusters::gather(
            self.graph,
            &self.layers,
            &self.pieces,
            &self.group_norms,
            &self.edits,
            &reasons,
            channel_multiple,
        );
        Analysis { clusters, layers: self.layers, edits: self.edits, tracks: self.tracks }
    }
}
