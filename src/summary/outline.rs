//! A graph as it is drawn: its named nodes and quantizers, without the plumbing between them.

use indexmap::IndexMap;

#[derive(Clone, Debug, Default)]
pub(crate) struct Outline {
    pub vertices: Vec<Vertex>,
    /// From one vertex to another, with the tensor's shape in the example run.
    pub edges: IndexMap<[usize; 2], Option<Vec<i64>>>,
}

#[derive(Clone, Debug)]
pub(crate) enum Vertex {
    Node(String),
    /// By its place in the plan.
    Quantizer(usize),
}
