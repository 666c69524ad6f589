//! The interpreter.

use super::{Hooks, InsertionPoint, Stopwatch, large_weights};
use crate::error::{Error, Result};
use crate::graph::{BlockId, Graph, InPort, Layer, NodeId, Operand, OutPort, WeightId};
use crate::libtorch::{Literal, Value};
use crate::ops::Kind;
use crate::weights::fresh_copy;
use std::collections::HashMap;
use tch::{Device, Tensor};

pub(crate) struct Executor<'a> {
    graph: &'a Graph,
    body: BlockId,
    device: Device,
    hooks: &'a Hooks<'a>,
    /// The values that nothing reads once a node has run.
    expiring: HashMap<NodeId, Vec<OutPort>>,
    stopwatch: Option<&'a Stopwatch>,
}

/// A run that can be paused between nodes, and continued after weights have changed.
#[derive(Clone, Default)]
pub(crate) struct Frame {
    values: HashMap<OutPort, Value>,
    /// This run's copies of the weights that the model writes to.
    state: HashMap<WeightId, Value>,
    last_run: Option<NodeId>,
}

impl Frame {
    /// The live values.
    pub fn values(&self) -> impl Iterator<Item = (OutPort, &Value)> {
        self.values.iter().map(|(port, value)| (*port, value))
    }

    /// The run cannot go on to a node that reads the value until it is put back.
    pub fn take(&mut self, port: OutPort) -> Option<Value> {
        self.values.remove(&port)
    }

    pub fn put(&mut self, port: OutPort, value: Value) {
        self.values.insert(port, value);
    }
}

impl<'a> Executor<'a> {
    pub fn new(graph: &'a Graph, body: BlockId, device: Device, hooks: &'a Hooks<'a>) -> Self {
        let mut expiring: HashMap<NodeId, Vec<OutPort>> = HashMap::new();
        for node in graph.nodes_under(body) {
            for port in graph.output_ports(node) {
                let readers = graph.readers(port).into_iter();
                let last = readers
                    .filter_map(|reader| graph.enclosing(reader.node, graph.block_of(node)))
                    .fold(node, |last, next| if graph.precedes(last, next) { next } else { last });
                expiring.entry(last).or_default().push(port);
            }
        }
        Self { graph, body, device, hooks, expiring, stopwatch: None }
    }

    pub fn timed_by(self, stopwatch: &'a Stopwatch) -> Self {
        Self { stopwatch: Some(stopwatch), ..self }
    }

    pub fn run(&self, arguments: Vec<Value>) -> Result<Value> {
        let results = self.run_block(&mut Frame::default(), self.body, arguments)?;
        results.into_iter().next().ok_or_else(|| Error::internal("a method has no result"))
    }

    /// A run that has not yet done anything.
    pub fn start(&self, arguments: Vec<Value>) -> Result<Frame> {
        let mut frame = Frame::default();
        self.bind(&mut frame, self.body, arguments)?;
        Ok(frame)
    }

    /// The method's own nodes that the run has yet to do.
    pub fn pending(&self, frame: &Frame) -> Box<dyn Iterator<Item = NodeId> + 'a> {
        match frame.last_run {
            Some(last) => Box::new(self.graph.nodes_after(last)),
            None => Box::new(self.graph.nodes_in(self.body)),
        }
    }

    /// Runs the method's nodes up to `stop`, which is left to do.
    pub fn run_until(&self, frame: &mut Frame, stop: NodeId) -> Result<()> {
        for node in self.pending(frame).take_while(|node| self.graph.precedes(*node, stop)) {
            self.step(frame, node)?;
            frame.last_run = Some(node);
        }
        Ok(())
    }

    /// Runs up to and including `last`. If that ends the method, returns its result.
    pub fn run_past(&self, frame: &mut Frame, last: NodeId) -> Result<Option<Value>> {
        self.run_until(frame, last)?;
        frame.last_run = Some(last);
        Ok(self.step(frame, last)?.into_iter().next())
    }

    /// Runs up to and including `node`, and returns its first output.
    pub fn run_through(&self, frame: &mut Frame, node: NodeId) -> Result<Value> {
        self.run_until(frame, self.graph.nodes_after(node).next().unwrap_or(node))?;
        let output = frame.values.get(&OutPort::first(node)).cloned();
        output.ok_or_else(|| Error::internal("a run went past the node that was asked for"))
    }

    /// What `port` would read now, after its hooks.
    pub fn read(&self, frame: &mut Frame, port: InPort) -> Result<Value> {
        let value = match self.graph.operand(port) {
            Operand::Value(source) => frame.values.get(source).cloned().ok_or_else(|| {
                Error::internal(format!(
                    "{} reads a lost value",
                    self.graph.node(port.node).label()
                ))
            })?,
            Operand::Weight(id) => self.weight(frame, *id)?,
            // Tracing bakes in the device that it ran on.
            Operand::Literal(Literal::Device(_)) => Value::device(self.device)?,
            Operand::Literal(Literal::Bool(false)) if self.is_switched_on(port) => true.into(),
            Operand::Literal(Literal::Float(_)) if self.is_idle_dropout(port) => 0.0.into(),
            Operand::Literal(literal) => literal.to_value()?,
        };
        self.hooks.apply(InsertionPoint::Input(port), value)
    }

    /// Whether `port` is the flag for training, and this run trains.
    fn is_switched_on(&self, port: InPort) -> bool {
        let node = self.graph.node(port.node);
        let flag = match node.kind() {
            // cuDNN keeps what a gradient needs only with the flag on, and eval mode has gradients too.
            Kind::Recurrent if self.device.is_cuda() => {
                return node.op.position("train") == Some(port.index);
            }
            Kind::Dropout | Kind::Recurrent => node.op.position("train"),
            // Only statistics that are variables may be written.
            Kind::BatchNorm
                if self
                    .graph
                    .norm(port.node)
                    .is_some_and(|norm| self.graph.weight(norm.mean).encoding.is_f32()) =>
            {
                node.op.position("training").filter(|_| !self.hooks.freezes_norms)
            }
            _ => None,
        };
        self.hooks.is_training && flag == Some(port.index)
    }

    /// Whether `port` is the dropout between a recurrent node's layers, and this run drops nothing.
    fn is_idle_dropout(&self, port: InPort) -> bool {
        let node = self.graph.node(port.node);
        node.kind() == Kind::Recurrent
            && node.op.position("dropout") == Some(port.index)
            && node.argument("train") == Some(&false.into())
            && !self.hooks.is_training
    }

    fn weight(&self, frame: &mut Frame, id: WeightId) -> Result<Value> {
        if let Some(state) = frame.state.get(&id) {
            return Ok(state.clone());
        }
        let weight = self.graph.weight(id);
        let tensor: Tensor = weight.encoding.decode()?;
        if weight.pinned {
            let copy = Value::from(&fresh_copy(&tensor, tensor.device())?);
            return Ok(frame.state.entry(id).or_insert(copy).clone());
        }
        self.hooks.apply(InsertionPoint::Weight(id), Value::from(&tensor))
    }

    fn bind(&self, frame: &mut Frame, block: BlockId, arguments: Vec<Value>) -> Result<()> {
        let inputs =
            self.graph.nodes_in(block).take_while(|id| self.graph.kind(*id) == Kind::Input);
        inputs
            .zip(arguments)
            .try_for_each(|(id, value)| self.store(frame, OutPort::first(id), value))
    }

    /// Autograd keeps some results, such as a ReLU's, so the model's writes must go to a copy.
    fn writable(&self, port: OutPort, value: Value) -> Result<Value> {
        let node = self.graph.node(port.node);
        let is_fresh = || (0..node.inputs.len()).all(|index| !node.op.may_alias(index));
        let kept =
            (self.graph.output(port).pinned && is_fresh()).then(|| value.as_tensor()).flatten();
        kept.filter(Tensor::requires_grad)
            .map_or(Ok(value), |tensor| Ok(Value::from(&tensor.f_mul_scalar(1)?)))
    }

    fn store(&self, frame: &mut Frame, port: OutPort, value: Value) -> Result<()> {
        frame.values.insert(port, self.hooks.apply(InsertionPoint::Output(port), value)?);
        Ok(())
    }

    fn run_block(
        &self,
        frame: &mut Frame,
        block: BlockId,
        arguments: Vec<Value>,
    ) -> Result<Vec<Value>> {
        self.bind(frame, block, arguments)?;
        self.graph.nodes_in(block).try_fold(Vec::new(), |_, node| self.step(frame, node))
    }

    /// Returns the block's results if the node ends it.
    fn step(&self, frame: &mut Frame, id: NodeId) -> Result<Vec<Value>> {
        let node = self.graph.node(id);
        let mut results = Vec::new();
        match node.kind() {
            Kind::Input => {}
            Kind::Output => results = self.inputs(frame, id)?,
            _ => {
                let outputs = match self.stopwatch.filter(|_| node.at_load) {
                    Some(stopwatch) => stopwatch.once(id, || self.evaluate(frame, id))?,
                    None => self.evaluate(frame, id)?,
                };
                for (port, value) in self.graph.output_ports(id).zip(outputs) {
                    self.store(frame, port, self.writable(port, value)?)?;
                }
            }
        }
        for port in self.expiring.get(&id).into_iter().flatten() {
            frame.values.remove(port);
        }
        Ok(results)
    }

    fn inputs(&self, frame: &mut Frame, id: NodeId) -> Result<Vec<Value>> {
        self.graph.input_ports(id).map(|port| self.read(frame, port)).collect()
    }

    /// Nothing unless the node is a layer with a large weight that no hook wants to see whole.
    fn evaluate_in_parts(&self, frame: &mut Frame, id: NodeId) -> Result<Option<Value>> {
        let is_unhooked = |layer: &Layer| {
            !self.hooks.has(InsertionPoint::Weight(layer.weight))
                && !self.hooks.has(InsertionPoint::Input(layer.weight_port()))
        };
        let Some(layer) = large_weights::find(self.graph, id).filter(is_unhooked) else {
            return Ok(None);
        };
        let input = self.read(frame, layer.input())?.tensor()?;
        let bias = layer.bias.map(|_| self.read(frame, layer.bias_port())?.tensor()).transpose()?;
        let output =
            large_weights::call(&layer, &self.graph.weight(layer.weight).encoding, &input, bias);
        Ok(Some(Value::from(&output.map_err(|error| error.at(self.graph.node(id).label()))?)))
    }

    fn evaluate(&self, frame: &mut Frame, id: NodeId) -> Result<Vec<Value>> {
        if self.stopwatch.is_none()
            && let Some(output) = self.evaluate_in_parts(frame, id)?
        {
            return Ok(vec![output]);
        }
        let node = self.graph.node(id);
        let inputs = self.inputs(frame, id)?;
        match node.kind() {
            Kind::If => self.run_block(frame, node.blocks[usize::from(!inputs[0].bool()?)], vec![]),
            Kind::Loop => {
                let trips = inputs[0].int()?;
                let mut state = inputs[1..].to_vec();
                // The state starts with the condition, in whose place the body takes the count.
                for trip in 0..trips {
                    if !state[0].bool()? {
                        break;
                    }
                    state[0] = trip.into();
                    state = self.run_block(frame, node.blocks[0], state)?;
                }
                Ok(state.split_off(1))
            }
            _ => match self.stopwatch.filter(|_| !node.at_load) {
                Some(stopwatch) => {
                    stopwatch.time(id, self.device, || Self::call(self.graph, id, inputs))
                }
                None => Self::call(self.graph, id, inputs),
            },
        }
    }

    /// Computes a node that has no blocks from the values of its inputs.
    pub fn call(graph: &Graph, id: NodeId, inputs: Vec<Value>) -> Result<Vec<Value>> {
        let node = graph.node(id);
        let outputs = match (node.kind(), node.op.schema()) {
            (_, Some(schema)) => schema.call(inputs),
            (Kind::Pack, _) => Value::container(&node.outputs[0].ty, inputs).map(|all| vec![all]),
            (Kind::FakeQuantize, _) if let Some(codes) = node.token_codes() => {
                inputs[0].tensor().and_then(|tokens| Ok(vec![(&codes.round(&tokens)?).into()]))
            }
            (Kind::Unpack, _) => inputs[0].items(),
            (Kind::ToList, _) => inputs[0]
                .tensor()
                .and_then(|tensor| Value::from_tensor_as(&tensor, &node.outputs[0].ty))
                .map(|all| vec![all]),
            _ => Err(Error::internal(format!("{} cannot be run", node.op.name()))),
        };
        let outputs = outputs.map_err(|error| error.at(node.label()))?;
        if outputs.len() != node.outputs.len() {
            let expected = node.outputs.len();
            let found = outputs.len();
            return Err(Error::Torch(format!(
                "{}: expected {expected} values, found {found}",
                node.label()
            )));
        }
        Ok(outputs)
    }
}
