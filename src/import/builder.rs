//! Builds a graph front to back, and gives its nodes NNCF's names.

use crate::error::{Error, Result};
use crate::graph::{BlockId, Graph, Node, NodeId, Operand, OutPort, Weight, WeightId};
use crate::libtorch::Type;
use crate::limits;
use crate::ops::{Kind, Op, python_spelling};
use crate::weights::TensorIdentity;
use std::collections::HashMap;
use tch::Tensor;

#[derive(Default)]
pub(super) struct Builder {
    pub graph: Graph,
    weights: HashMap<TensorIdentity, WeightId>,
    calls: HashMap<String, usize>,
}

impl Builder {
    pub fn input(&mut self, block: BlockId, ty: Type, is_method: bool) -> Result<Operand> {
        let name = if is_method { self.number("/nncf_model_input") } else { String::new() };
        self.plumbing(block, Node { name, ..Node::new(Op::find("prim::Param")?, vec![], vec![ty]) })
    }

    pub fn output(&mut self, block: BlockId, results: Vec<Operand>, is_method: bool) -> Result<()> {
        let name = if is_method { self.number("/nncf_model_output") } else { String::new() };
        self.append(block, Node { name, ..Node::new(Op::find("prim::Return")?, results, vec![]) })
            .map(drop)
    }

    /// `scope` has `/Class[attribute]` for each module around the node.
    pub fn name(&mut self, scope: &str, node: &mut Node) {
        let gives_tensors = node.outputs.iter().any(|output| output.ty.holds_tensors());
        if gives_tensors && !matches!(node.kind(), Kind::Pack | Kind::Unpack) {
            let spelling = super::normalize::convolution_name(node)
                .unwrap_or_else(|| python_spelling(node.op.name()).to_owned());
            node.name = self.number(&format!("{}{scope}/{spelling}", self.graph.class_name));
        }
    }

    pub fn append(&mut self, block: BlockId, node: Node) -> Result<NodeId> {
        if self.graph.size() >= limits::GRAPH_NODES {
            return Err(Error::Model(format!(
                "it is past the limit of {} nodes",
                limits::GRAPH_NODES
            )));
        }
        Ok(self.graph.append(block, node))
    }

    /// Appends a node without naming it, and gives its first result.
    pub fn plumbing(&mut self, block: BlockId, node: Node) -> Result<Operand> {
        Ok(OutPort::first(self.append(block, node)?).into())
    }

    /// A dict's keys and values come in turn.
    pub fn pack(&mut self, block: BlockId, ty: Type, items: Vec<Operand>) -> Result<Operand> {
        self.plumbing(block, Node::pack(ty, items)?)
    }

    /// Tensors that are the same view of the same memory give one weight.
    pub fn weight(&mut self, tensor: &Tensor, path: &str, is_parameter: bool) -> Result<WeightId> {
        let name = if path.is_empty() {
            Weight::name_of_unnamed(self.weights.len())
        } else {
            path.to_owned()
        };
        if tensor.is_sparse() || tensor.is_mkldnn() {
            return Err(Error::Model(format!(
                "`{name}` is not a dense tensor, so it cannot be imported"
            )));
        }
        if tensor.f_kind().is_err() {
            return Err(Error::Model(format!(
                "`{name}` has an element type that cannot be imported, such as uint16; store it as int32 or float32"
            )));
        }
        let tensor = tensor.f_detach()?;
        let entry = self.weights.entry(TensorIdentity::of(&tensor)?);
        Ok(*entry.or_insert_with(|| {
            self.graph.add_weight(Weight { is_parameter, ..Weight::parameter(name, tensor) })
        }))
    }

    pub fn finish(self) -> Result<Graph> {
        self.graph
            .check()
            .map_err(|fault| Error::Model(format!("it cannot be imported: {fault}")))?;
        Ok(self.graph)
    }

    fn number(&mut self, stem: &str) -> String {
        let calls = self.calls.entry(stem.to_owned()).or_default();
        *calls += 1;
        format!("{stem}_{}", *calls - 1)
    }
}
