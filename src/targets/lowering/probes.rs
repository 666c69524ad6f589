//! Marks the values at which verification compares a lowered graph with the stripped one: the
//! results of quantizers and integer kernels, and what a choice is made from.
//!
//! A probe is a node that prints its value, so it follows that value through every later rewrite.
//! No file keeps one.

use crate::error::{Error, Result};
use crate::graph::{Graph, InPort, Node, NodeId, Operand, OutPort, Patch, Purpose};
use crate::libtorch::{Type, Value};
use crate::ops::Kind;
use crate::runtime::InsertionPoint;
use tch::Tensor;

/// Where [`Probe::slack`] is among a probe node's inputs.
const SLACK_INPUT: usize = 1;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Probe {
    /// Where the stripped graph has the same value.
    pub point: InsertionPoint,
    /// How far the kernel's float arithmetic can move an element, however small that is.
    pub slack: f64,
}

impl Probe {
    pub fn result_of(node: NodeId, slack: f64) -> Self {
        Self { point: InsertionPoint::Output(OutPort::first(node)), slack }
    }

    pub fn add(self, patch: &mut Patch, value: Operand) -> Result<()> {
        let (node, is_input, index) = match self.point {
            InsertionPoint::Output(port) => (port.node, false, port.index),
            InsertionPoint::Input(port) => (port.node, true, port.index),
            InsertionPoint::Weight(_) => return Err(Error::internal("a probe is on a weight")),
        };
        let [node, index] = [node.index(), index].map(|number| Operand::from(number as i64));
        let inputs = vec![value, self.slack.into(), node, is_input.into(), index];
        patch.add(Node { purpose: Purpose::Probe, ..Node::call("prim::Print", inputs)? });
        Ok(())
    }

    fn of(node: &Node) -> Option<Self> {
        (node.purpose == Purpose::Probe).then_some(())?;
        let [_, slack, id, is_input, index] = &node.inputs[..] else { return None };
        let node = NodeId::new(id.literal()?.as_int()? as usize);
        let index = index.literal()?.as_int()? as usize;
        let point = match is_input.literal()?.as_bool()? {
            true => InsertionPoint::Input(InPort { node, index }),
            false => InsertionPoint::Output(OutPort { node, index }),
        };
        Some(Self { point, slack: slack.literal()?.as_number()? })
    }
}

/// For the probes on `codes`, which a kernel is about to compute.
pub(crate) fn set_slack(graph: &Graph, patch: &mut Patch, codes: OutPort, slack: f64) {
    for InPort { node, .. } in graph.readers(codes) {
        if Probe::of(graph.node(node)).is_some() {
            patch.set_input(InPort { node, index: SLACK_INPUT }, slack.into());
        }
    }
}

/// Probes the quantizers and the choices of `stripped` that lowering has left as they were.
pub(super) fn add_remaining(graph: &mut Graph, stripped: &Graph) -> Result<()> {
    for id in stripped.nodes().into_iter().filter(|id| graph.contains(*id)).collect::<Vec<_>>() {
        let mut patch = Patch::before(graph, id);
        if is_activation_quantizer(stripped.node(id)) {
            patch.move_after(graph, id);
            Probe::result_of(id, 0.0).add(&mut patch, OutPort::first(id).into())?;
        } else if chooses(stripped, id) {
            // What the node may write to must stay the tensor that its other readers have.
            let is_only_read = |port: &InPort| {
                !stripped.node(id).op.may_alias(port.index)
                    || !stripped.is_pinned(stripped.operand(*port))
            };
            for port in float_inputs(stripped, id).filter(is_only_read) {
                let probe = Probe { point: InsertionPoint::Input(port), slack: 0.0 };
                probe.add(&mut patch, graph.operand(port).clone())?;
            }
        }
        graph.apply(patch)?;
    }
    Ok(())
}

/// Whether the last bit of a float input can change the node's result by any amount, as at a tie
/// of an `argmax`.
pub(crate) fn chooses(graph: &Graph, id: NodeId) -> bool {
    let node = graph.node(id);
    let mut examples = node.outputs.iter().filter_map(|output| output.example.as_ref());
    let has_steps = matches!(
        node.op.name().trim_end_matches('_'),
        "aten::sign" | "aten::round" | "aten::floor" | "aten::ceil" | "aten::trunc"
    );
    let is_discrete = examples.any(|example| !is_float(example.kind));
    (has_steps || is_discrete || node.op.may_select()) && float_inputs(graph, id).next().is_some()
}

pub(crate) fn is_activation_quantizer(node: &Node) -> bool {
    node.kind() == Kind::FakeQuantize && node.inputs[0].value().is_some()
}

fn float_inputs(graph: &Graph, id: NodeId) -> impl Iterator<Item = InPort> {
    graph.input_ports(id).filter(|port| {
        graph.example(graph.operand(*port)).is_some_and(|example| is_float(example.kind))
    })
}

pub(crate) fn is_float(kind: tch::Kind) -> bool {
    use tch::Kind::*;
    matches!(kind, Half | BFloat16 | Float | Double | ComplexHalf | ComplexFloat | ComplexDouble)
}

pub(super) fn remove(graph: &mut Graph) -> Result<()> {
    let mut patch = Patch::before(graph, NodeId::end());
    let probes = graph.nodes().into_iter().filter(|id| Probe::of(graph.node(*id)).is_some());
    probes.for_each(|id| patch.remove(id));
    graph.apply(patch)
}

/// Keeps one method, and has it return what its probes see too. [`Recording::read`] takes that
/// result apart.
pub(super) fn record(graph: &mut Graph, method: &str) -> Result<Vec<Probe>> {
    graph.methods.retain(|candidate| candidate.signature.name == method);
    let body = graph.method(method)?.body;
    let mut statements = graph.nodes_in(body).filter(|id| graph.kind(*id) != Kind::Input);
    let start = statements.next().ok_or_else(|| Error::internal("a method has no result"))?;
    let end = statements.next_back().unwrap_or(start);
    drop(statements);

    let mut patch = Patch::before(graph, start);
    let numbers = patch.list(Type::Int, vec![])?;
    let values = patch.list(Type::Tensor, vec![])?;
    let mut parts = vec![graph.node(end).inputs[0].clone(), numbers.clone(), values.clone()];
    let mut found: Vec<(NodeId, Probe)> =
        graph.nodes().into_iter().filter_map(|id| Some((id, Probe::of(graph.node(id))?))).collect();
    // Writes to a list slow TorchScript's optimiser down, so only probes in branches and loops make
    // any. The others come first, and each gets an item of the result.
    found.sort_by_key(|(id, _)| graph.block_of(*id) != body);
    for (number, &(id, _)) in (0i64..).zip(&found) {
        patch.move_before(id);
        // A later node may overwrite the value.
        let copy = patch.call("aten::clone", [graph.node(id).inputs[0].clone()])?;
        if graph.block_of(id) == body {
            parts.push(copy);
        } else {
            append(&mut patch, &numbers, number.into(), Type::Int)?;
            append(&mut patch, &values, copy, Type::Tensor)?;
        }
        patch.remove(id);
    }
    let result = &graph.methods[0].signature.result;
    let mut items = vec![result.clone(), Type::list(Type::Int), Type::list(Type::Tensor)];
    items.resize(parts.len(), Type::Tensor);
    let ty = Type::Tuple { items, name: String::new(), fields: Vec::new() };
    patch.move_before(end);
    let tuple = patch.add(Node::pack(ty.clone(), parts)?);
    patch.set_input(InPort::first(end), OutPort::first(tuple).into());
    graph.methods[0].signature.result = ty;
    graph.apply(patch)?;
    Ok(found.into_iter().map(|(_, probe)| probe).collect())
}

fn append(patch: &mut Patch, list: &Operand, item: Operand, ty: Type) -> Result<()> {
    let call = Node::call("aten::append.t", vec![list.clone(), item])?;
    patch.add(Node { outputs: vec![Type::list(ty).into()], ..call });
    Ok(())
}

/// One call of a method that records its probes.
pub(crate) struct Recording {
    pub result: Value,
    /// For each probe, its value each time that the call passed it. A quantizer's may be its codes.
    pub values: Vec<Vec<Tensor>>,
}

impl Recording {
    pub fn read(returned: &Value, probes: &[Probe]) -> Result<Self> {
        let [result, numbers, tensors, outermost @ ..] = &returned.items()?[..] else {
            return Err(Error::internal("a call recorded no probes"));
        };
        let mut values: Vec<Vec<Tensor>> = probes.iter().map(|_| Vec::new()).collect();
        for (seen, tensor) in values.iter_mut().zip(outermost) {
            seen.push(tensor.tensor()?);
        }
        for (number, tensor) in numbers.items()?.iter().zip(tensors.items()?) {
            values[number.int()? as usize].push(tensor.tensor()?);
        }
        Ok(Self { result: result.clone(), values })
    }
}
