//! Trees of operators to look for.

use crate::graph::{Graph, Node, NodeId};
use crate::libtorch::Literal;
use crate::ops::Kind;

pub(crate) struct Pattern {
    accepts: Box<dyn Fn(&Node) -> bool>,
    arguments: Vec<(&'static str, Literal)>,
    inputs: Vec<(usize, Pattern)>,
    may_be_shared: bool,
}

/// The matched nodes: the root, then each input's pattern in turn, depth first.
pub(crate) struct Match {
    pub nodes: Vec<NodeId>,
}

impl Match {
    pub fn root(&self) -> NodeId {
        self.nodes[0]
    }
}

impl Pattern {
    pub fn when(accepts: impl Fn(&Node) -> bool + 'static) -> Self {
        let accepts = Box::new(accepts);
        Self { accepts, arguments: Vec::new(), inputs: Vec::new(), may_be_shared: false }
    }

    pub fn kinds(kinds: &[Kind]) -> Self {
        let kinds = kinds.to_vec();
        Self::when(move |node| kinds.contains(&node.kind()))
    }

    /// Operators by name, in any overload.
    pub fn named(names: &'static [&'static str]) -> Self {
        Self::when(|node| names.contains(&node.op.name()))
    }

    pub fn argument(mut self, name: &'static str, value: Literal) -> Self {
        self.arguments.push((name, value));
        self
    }

    pub fn input(mut self, port: usize, source: Self) -> Self {
        self.inputs.push((port, source));
        self
    }

    /// Lets an inner node match although nodes outside the pattern read it too.
    pub fn shared(mut self) -> Self {
        self.may_be_shared = true;
        self
    }

    pub fn matches(&self, graph: &Graph, root: NodeId) -> Option<Match> {
        let (mut nodes, mut exclusive) = (Vec::new(), Vec::new());
        self.collect(graph, root, &mut nodes, &mut exclusive)?;
        let leaks = |inner: &NodeId| {
            graph.output_ports(*inner).any(|port| {
                let is_read_outside = graph.readers(port).iter().any(|r| !nodes.contains(&r.node));
                is_read_outside || graph.output(port).pinned
            })
        };
        (!exclusive.iter().any(leaks)).then_some(Match { nodes })
    }

    fn collect(
        &self,
        graph: &Graph,
        id: NodeId,
        nodes: &mut Vec<NodeId>,
        exclusive: &mut Vec<NodeId>,
    ) -> Option<()> {
        let node = graph.node(id);
        let has_arguments = self.arguments.iter().all(|(name, v)| node.literal(name) == Some(v));
        (graph.contains(id) && (self.accepts)(node) && has_arguments).then_some(())?;
        nodes.push(id);
        for (port, pattern) in &self.inputs {
            let source = node.inputs.get(*port)?.value()?.node;
            if !pattern.may_be_shared {
                exclusive.push(source);
            }
            pattern.collect(graph, source, nodes, exclusive)?;
        }
        Some(())
    }
}
