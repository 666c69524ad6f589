//! Decides which tensors follow the model to another device, and which stay on the CPU.
//!
//! A file cannot say. Tracing on a CPU records both `x.to(y.device)` and `x.cpu()` as a move to
//! "cpu", and a script may make a tensor without naming a device. So tensors that meet in an operator
//! are grouped into regions. A region stays on the CPU if it is cut off from the model's inputs and
//! weights, and something asks for the CPU there.
//!
//! Afterwards, any device that a graph names stands for the one that it runs on.

use crate::error::Result;
use crate::graph::{Graph, InPort, Node, NodeId, Operand, OutPort, Patch};
use crate::libtorch::{Literal, Type};
use crate::ops::Kind;
use indexmap::IndexSet;
use petgraph::unionfind::UnionFind;
use std::collections::HashSet;

const TO_CPU: &str = "aten::cpu";

pub(super) fn settle(graph: &mut Graph) -> Result<()> {
    let regions = Regions::find(graph);
    for id in graph.nodes() {
        let node = graph.node(id);
        let mut patch = Patch::before(graph, id);
        for port in graph.input_ports(id).filter(|port| node.op.takes_on_cpu(port.index)) {
            if !graph.operand(port).value().is_some_and(|value| regions.stays_on_cpu(value)) {
                let on_cpu = patch.call(TO_CPU, [graph.operand(port).clone()])?;
                patch.set_input(port, on_cpu);
            }
        }
        if let Some(device) = device_port(graph, id) {
            let stays = regions.stays_on_cpu(OutPort::first(id));
            match graph.operand(device).literal() {
                Some(Literal::None) if !stays && !reads_tensor(graph, node) => {
                    patch.set_input(device, Literal::Device("cpu".to_owned()).into());
                }
                Some(Literal::Device(_)) if stays => keep_on_cpu(graph, &mut patch, device)?,
                _ => {}
            }
        }
        graph.apply(patch)?;
    }
    Ok(())
}

fn device_port(graph: &Graph, id: NodeId) -> Option<InPort> {
    let node = graph.node(id);
    let index = node.op.position("device")?;
    (node.outputs.first()?.ty == Type::Tensor).then_some(InPort { node: id, index })
}

fn holds_tensors(graph: &Graph, operand: &Operand) -> bool {
    operand.weight().is_some()
        || operand.value().is_some_and(|port| graph.output(port).ty.holds_tensors())
}

fn reads_tensor(graph: &Graph, node: &Node) -> bool {
    node.inputs.first().is_some_and(|first| holds_tensors(graph, first))
}

/// Says "the CPU" without naming a device.
fn keep_on_cpu(graph: &Graph, patch: &mut Patch, device: InPort) -> Result<()> {
    let node = graph.node(device.node);
    let mut device_of_input = Operand::NONE;
    if reads_tensor(graph, node) {
        let on_cpu = patch.call(TO_CPU, [node.inputs[0].clone()])?;
        device_of_input = patch.call("prim::device", [on_cpu.clone()])?;
        patch.set_input(InPort::first(device.node), on_cpu);
    }
    patch.set_input(device, device_of_input);
    Ok(())
}

/// Whether the node is what `x.cpu()` or `x.to("cpu")` is recorded as.
fn may_move_to_cpu(node: &Node) -> bool {
    matches!(node.op.full_name(), "aten::to.dtype_layout" | "aten::to.prim_Device")
        && node.literal("device") == Some(&Literal::Device("cpu".to_owned()))
}

/// Whether the node's result can lie on another device than its input.
fn moves(node: &Node) -> bool {
    node.op.name() == TO_CPU
        || node.argument("device").is_some_and(|device| *device != Operand::NONE)
}

pub(super) struct Regions {
    values: IndexSet<OutPort>,
    /// It has one more entry than `values`, for the model's inputs and weights.
    sets: UnionFind<usize>,
    on_cpu: HashSet<usize>,
}

impl Regions {
    pub fn find(graph: &Graph) -> Self {
        let nodes = graph.nodes();
        let values: IndexSet<OutPort> =
            nodes.iter().flat_map(|id| graph.output_ports(*id)).collect();
        let sets = UnionFind::new(values.len() + 1);
        let mut regions = Self { values, sets, on_cpu: HashSet::new() };
        nodes.iter().for_each(|id| regions.join_around(graph, *id));

        let region = |operand: &Operand| Some(regions.sets.find(regions.entry(graph, operand)?));
        let left_again: HashSet<usize> = nodes
            .iter()
            .map(|id| graph.node(*id))
            .filter(|node| moves(node))
            .filter_map(|node| region(node.inputs.first()?))
            .collect();
        let mut on_cpu = HashSet::new();
        for id in nodes {
            let node = graph.node(id);
            for port in graph.output_ports(id) {
                on_cpu.extend(region(&port.into()).filter(|region| {
                    node.op.name() == TO_CPU
                        || node.op.gives_on_cpu(port.index)
                        || may_move_to_cpu(node) && !left_again.contains(region)
                }));
            }
            let ports = graph.input_ports(id).filter(|port| node.op.takes_on_cpu(port.index));
            on_cpu.extend(ports.filter_map(|port| region(graph.operand(port))));
        }
        on_cpu.remove(&regions.sets.find(regions.model()));
        Self { on_cpu, ..regions }
    }

    fn model(&self) -> usize {
        self.values.len()
    }

    /// Nothing for what suits any device: what is no tensor, or is a stored one without axes.
    fn entry(&self, graph: &Graph, operand: &Operand) -> Option<usize> {
        match operand {
            Operand::Weight(_) => (!graph.shape(operand)?.is_empty()).then(|| self.model()),
            _ if holds_tensors(graph, operand) => self.values.get_index_of(&operand.value()?),
            _ => None,
        }
    }

    fn join_around(&mut self, graph: &Graph, id: NodeId) {
        let node = graph.node(id);
        // A tensor that is made on, or moved to, the device of another one.
        let source =
            node.argument("device").and_then(Operand::value).map(|port| graph.node(port.node));
        if let Some(other) = source.filter(|source| source.op.name() == "prim::device") {
            return self.join(graph, &[other.inputs[0].clone(), OutPort::first(id).into()], false);
        }
        if moves(node) || node.kind() == Kind::Output || only_gathers_results(graph, id) {
            return;
        }
        let inputs = graph.input_ports(id).filter(|port| !node.op.takes_on_cpu(port.index));
        let outputs = graph.output_ports(id).filter(|port| !node.op.gives_on_cpu(port.index));
        let mut operands: Vec<Operand> = inputs.map(|port| graph.operand(port).clone()).collect();
        operands.extend(outputs.map(Operand::from));
        for inner in node.blocks.iter().flat_map(|block| graph.nodes_in(*block)) {
            match graph.kind(inner) {
                Kind::Input => operands.push(OutPort::first(inner).into()),
                Kind::Output => operands.extend(graph.node(inner).inputs.iter().cloned()),
                _ => {}
            }
        }
        let is_argument = node.kind() == Kind::Input && graph.body_of(id) == graph.block_of(id);
        self.join(graph, &operands, is_argument);
    }

    fn join(&mut self, graph: &Graph, operands: &[Operand], with_model: bool) {
        let mut entries: Vec<usize> =
            operands.iter().filter_map(|operand| self.entry(graph, operand)).collect();
        entries.extend(with_model.then(|| self.model()));
        for pair in entries.windows(2) {
            self.sets.union(pair[0], pair[1]);
        }
    }

    pub fn stays_on_cpu(&self, value: OutPort) -> bool {
        let entry = self.values.get_index_of(&value);
        entry.is_some_and(|entry| self.on_cpu.contains(&self.sets.find(entry)))
    }
}

/// The parts of a method's result may lie on different devices.
fn only_gathers_results(graph: &Graph, id: NodeId) -> bool {
    let is_returned = |reader: InPort| match graph.kind(reader.node) {
        Kind::Output => graph.body_of(reader.node) == graph.block_of(reader.node),
        _ => only_gathers_results(graph, reader.node),
    };
    graph.kind(id) == Kind::Pack && graph.readers(OutPort::first(id)).into_iter().all(is_returned)
}
