//! A GELU that is written out becomes one operator, which a kernel can then take over.
//!
//! People write it in many ways. So any arithmetic on one tensor is tried on a range of values.

use crate::error::Result;
use crate::graph::{Graph, NodeId, Operand, OutPort, Patch};
use crate::libtorch::Value;
use crate::ops::{Activation, Kind};
use crate::rewrite::{Match, Pattern, Rule};
use crate::runtime::Executor;
use std::collections::HashMap;
use tch::{Device, Tensor};

const MOST_NODES: usize = 16;
/// People round the constants to about seven digits. The two forms of GELU differ by 0.0005.
const TOLERANCE: f64 = 2e-6;

pub(super) struct FuseGelu;

impl Rule for FuseGelu {
    fn name(&self) -> &str {
        "fuse GELU"
    }

    fn pattern(&self) -> Pattern {
        Pattern::kinds(&[Kind::Multiply, Kind::Divide, Kind::Add])
    }

    fn rewrite(&self, graph: &Graph, found: &Match) -> Result<Option<Patch>> {
        let result = OutPort::first(found.root());
        let is_float = |value: OutPort| graph.element_kind(&value.into()) == Some(tch::Kind::Float);
        let Some(formula) = Formula::ending_in(graph, found.root()) else { return Ok(None) };
        if !is_float(result) || !is_float(formula.input) || graph.is_pinned(&formula.input.into()) {
            return Ok(None);
        }
        let tried = Tensor::f_linspace(-30, 30, 1201, (tch::Kind::Double, Device::Cpu))?;
        // What fails here is no GELU.
        let Ok(values) = formula.evaluate(graph, &tried) else { return Ok(None) };
        for form in ["none", "tanh"] {
            if values.f_allclose(&tried.f_gelu(form)?, TOLERANCE, TOLERANCE, false)? {
                let mut patch = Patch::before(graph, found.root());
                let gelu = patch.call("aten::gelu", [formula.input.into(), form.into()])?;
                patch.replace(result, gelu);
                return Ok(Some(patch));
            }
        }
        Ok(None)
    }
}

/// Nodes that compute a function of each element of `input`, from it and from numbers.
struct Formula {
    input: OutPort,
    /// The last first.
    nodes: Vec<NodeId>,
}

impl Formula {
    /// Nothing unless it has an `erf` or a `tanh`, and reads its input again after that.
    fn ending_in(graph: &Graph, last: NodeId) -> Option<Self> {
        let mut nodes = Vec::new();
        let mut pending = vec![OutPort::first(last)];
        let is_curve =
            |id: &NodeId| matches!(graph.node(*id).op.name(), "aten::erf" | "aten::tanh");
        // Taking the latest value each time, the walk comes down to one just at the input.
        while pending.len() > 1 || !nodes.iter().any(is_curve) {
            let latest = (0..pending.len()).reduce(|a, b| {
                if graph.precedes(pending[a].node, pending[b].node) { b } else { a }
            })?;
            let id = pending.swap_remove(latest).node;
            (nodes.len() < MOST_NODES && is_arithmetic(graph, id)).then_some(())?;
            nodes.push(id);
            for source in graph.node(id).inputs.iter().filter_map(Operand::value) {
                if !pending.contains(&source) {
                    pending.push(source);
                }
            }
        }
        Some(Self { input: *pending.first()?, nodes })
    }

    fn evaluate(&self, graph: &Graph, input: &Tensor) -> Result<Tensor> {
        let mut values = HashMap::from([(self.input, Value::from(input))]);
        let mut result = Value::none();
        for &id in self.nodes.iter().rev() {
            let read = |operand: &Operand| match operand {
                Operand::Value(port) => Ok(values.get(port).cloned().unwrap_or_else(Value::none)),
                Operand::Weight(id) => {
                    Ok((&graph.weight(*id).encoding.decode()?.f_to_device(Device::Cpu)?).into())
                }
                Operand::Literal(literal) => literal.to_value(),
            };
            let inputs = graph.node(id).inputs.iter().map(read).collect::<Result<_>>()?;
            result = Executor::call(graph, id, inputs)?.remove(0);
            values.insert(OutPort::first(id), result.clone());
        }
        result.tensor()
    }
}

fn is_arithmetic(graph: &Graph, id: NodeId) -> bool {
    let node = graph.node(id);
    let is_number = |input: &Operand| !graph.is_pinned(input) && graph.shape(input) == Some(vec![]);
    let has_kind = matches!(
        node.kind(),
        Kind::Add
            | Kind::Subtract
            | Kind::Multiply
            | Kind::Divide
            | Kind::Activation(Activation::Other)
    );
    has_kind
        && node.inputs.iter().all(|input| input.weight().is_none() || is_number(input))
        && node.inputs.iter().all(|input| !graph.is_pinned(input))
}
