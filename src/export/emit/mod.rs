//! A lowered graph as the methods and attributes of one TorchScript module.
//!
//! Only stored tensors go into the file. `__setstate__` restores them, and then runs the nodes
//! marked `at_load`, which expand or pack weights.

mod checks;
mod loading;

pub(crate) use checks::CHECKS_SIZES;

use super::Store;
use crate::error::{Error, Result};
use crate::graph::{BlockId, Graph, Operand, OutPort};
use crate::libtorch::{
    Attribute, Literal, ModuleSource, ScriptBlock, Statement, Type, Value, Variable, identifier,
    with_own_storage,
};
use crate::ops::Kind;
use crate::weights::{Term, fresh_copy};
use indexmap::IndexMap;
use std::collections::{HashMap, HashSet};
use tch::{Device, Tensor};

const SELF: i64 = 0;
/// A buffer whose only job is to be on the module's device.
const DEVICE_MARKER: &str = "device_marker";

/// What will be done with a module.
#[derive(Clone, Copy)]
pub(super) enum Destination {
    File,
    /// It runs on this device without being saved.
    Memory(Device),
}

pub(super) fn emit(
    graph: &Graph,
    store: Store,
    follows_device: bool,
    destination: Destination,
) -> Result<ModuleSource> {
    let mut emitter = Emitter {
        graph,
        store,
        follows_device,
        last_variable: SELF,
        variables: HashMap::new(),
        loading: ScriptBlock::default(),
        loaded: IndexMap::new(),
        restored: HashMap::new(),
        computed: IndexMap::new(),
        buffers: HashSet::new(),
        read_directly: HashSet::new(),
        constants: ScriptBlock::default(),
        literals: HashMap::new(),
        vectors: IndexMap::new(),
        vector_lists: Vec::new(),
    };
    let mut methods = Vec::new();
    for method in &graph.methods {
        let mut body = emitter.block(method.body)?;
        emitter.unpack_vectors(&mut body);
        let checks = graph.size_checks.get(&method.signature.name);
        if let Some(block) = checks.and_then(|checks| checks.block) {
            emitter.check_sizes(block, &mut body)?;
        }
        emitter.literals.clear();
        body.statements.splice(..0, std::mem::take(&mut emitter.constants.statements));
        methods.push((method.signature.clone(), body));
    }
    let mut stored = std::mem::take(&mut emitter.store).into_tensors();
    for (_, tensor) in &mut stored {
        *tensor = match destination {
            // A view would drag its whole storage into the file.
            Destination::File => with_own_storage(tensor)?,
            // The module's writes must not reach the graph.
            Destination::Memory(device) if graph.has_state() => {
                fresh_copy(&tensor.f_detach()?, device)?
            }
            Destination::Memory(device) => {
                tensor.f_detach()?.f_to_device(device)?.f_contiguous()?
            }
        };
    }
    let names: Vec<&str> = stored.iter().map(|(name, _)| name.as_str()).collect();
    methods.extend([emitter.get_state(&names), emitter.set_state(&names)]);

    let placeholder = Tensor::f_zeros([1], (tch::Kind::Float, Device::Cpu))?;
    let computed = emitter.computed.values().map(|name| (name.as_str(), &placeholder));
    let tensors = stored.iter().map(|(name, tensor)| (name.as_str(), tensor)).chain(computed);
    let attribute = |(name, tensor): (&str, &Tensor)| Attribute {
        name: name.to_owned(),
        value: tensor.into(),
        is_buffer: emitter.buffers.contains(name),
    };
    let mut attributes: Vec<Attribute> = tensors.map(attribute).collect();
    for (name, _) in &emitter.vector_lists {
        attributes.push(Attribute {
            name: name.clone(),
            value: Value::container(&Type::list(Type::Tensor), Vec::new())?,
            is_buffer: false,
        });
    }
    for (name, value) in emitter.flags() {
        attributes.push(Attribute { name: name.to_owned(), value: value.into(), is_buffer: false });
    }
    Ok(ModuleSource {
        class_name: identifier(&graph.class_name),
        attributes,
        methods,
        extra_files: graph.extra_files.clone(),
    })
}

struct Emitter<'a> {
    graph: &'a Graph,
    store: Store,
    follows_device: bool,
    last_variable: i64,
    variables: HashMap<OutPort, i64>,
    /// The statements that `__setstate__` runs once the stored tensors are back.
    loading: ScriptBlock,
    /// Load-time values by the text of their computation, so that equal ones are made once.
    loaded: IndexMap<String, i64>,
    /// The variables of the stored tensors there, by their names.
    restored: HashMap<String, i64>,
    /// The attributes that hold the load-time values which the methods read.
    computed: IndexMap<i64, String>,
    buffers: HashSet<String>,
    /// The stored tensors that methods read as they are.
    read_directly: HashSet<String>,
    /// The plain constants that this method starts with, and their variables by their text.
    constants: ScriptBlock,
    literals: HashMap<String, i64>,
    /// The scales and biases of this method's kernels: from each load-time value to its variable there.
    vectors: IndexMap<i64, i64>,
    /// For each method that has any, the attribute that holds those, and its load-time value.
    vector_lists: Vec<(String, i64)>,
}

fn is_bool(graph: &Graph, operand: &Operand) -> bool {
    matches!(operand, Operand::Literal(Literal::Bool(_)))
        || operand.value().is_some_and(|port| graph.output(port).ty == Type::Bool)
}

impl Emitter<'_> {
    /// The attributes that are no tensors, as they are on loading.
    fn flags(&self) -> Vec<(&'static str, bool)> {
        let checks = (!self.graph.size_checks.is_empty()).then_some((CHECKS_SIZES, true));
        [("training", false)].into_iter().chain(checks).collect()
    }

    fn block(&mut self, block: BlockId) -> Result<ScriptBlock> {
        let graph = self.graph;
        let mut script = ScriptBlock::default();
        for id in graph.nodes_in(block) {
            let node = graph.node(id);
            if node.at_load {
                self.load(id)?;
                continue;
            }
            let inputs = node.inputs.iter().map(|input| {
                match input.value().map(|port| (port, graph.node(port.node))) {
                    Some((port, source))
                        if node.kind() == Kind::IntegerKernel
                            && source.at_load
                            && source.kind() != Kind::WeightPacking =>
                    {
                        self.vector(port)
                    }
                    _ => self.operand(&mut script, input),
                }
            });
            let inputs = inputs.collect::<Result<Vec<i64>>>()?;
            let outputs: Vec<Variable> =
                graph.output_ports(id).map(|port| self.define(port)).collect();
            match node.kind() {
                Kind::Input => script.parameters.extend(outputs),
                Kind::Output => script.results = inputs,
                _ if node.is_assertion() && is_bool(graph, &node.inputs[0]) => {
                    script.statements.push(self.assertion(id, &inputs));
                }
                _ => {
                    let blocks = node
                        .blocks
                        .iter()
                        .map(|inner| self.block(*inner))
                        .collect::<Result<_>>()?;
                    script.statements.push(Statement {
                        blocks,
                        ..Statement::new(node.op.name(), inputs, outputs)
                    });
                }
            }
        }
        Ok(script)
    }

    fn operand(&mut self, script: &mut ScriptBlock, operand: &Operand) -> Result<i64> {
        let (attribute, is_buffer) = match operand {
            Operand::Literal(Literal::Device(_)) => return self.device(script),
            Operand::Literal(literal) => return self.literal(script, literal),
            Operand::Value(port) if !self.graph.node(port.node).at_load => {
                return self.variable(*port);
            }
            Operand::Value(port) => (self.keep(self.variable(*port)?), self.follows_device),
            Operand::Weight(id) => {
                let weight = self.graph.weight(*id);
                let form = self.store.form_of(&weight.encoding.to_fragment()?)?;
                match &form.0 {
                    // Tracing stores Python numbers as scalar tensors, which suit any device and type.
                    Term::Tensor(tensor) => {
                        let is_number = tensor.dim() == 0 && weight.is_unnamed() && !weight.pinned;
                        let name = self.store.name_of(tensor)?;
                        self.read_directly.insert(name.clone());
                        (name, !is_number)
                    }
                    _ => {
                        let variable = self.load_fragment(&form)?;
                        (self.keep(variable), self.follows_device)
                    }
                }
            }
        };
        if is_buffer {
            self.buffers.insert(attribute.clone());
        }
        Ok(self.get(script, &attribute))
    }

    /// Equal plain constants in a method are one, which keeps a deep model's graph small.
    fn literal(&mut self, script: &mut ScriptBlock, literal: &Literal) -> Result<i64> {
        let value = literal.to_value()?;
        if matches!(literal, Literal::Ints(_) | Literal::Container(..)) {
            return Ok(self.constant(script, value));
        }
        let key = format!("{literal:?}");
        if let Some(known) = self.literals.get(&key) {
            return Ok(*known);
        }
        let mut constants = std::mem::take(&mut self.constants);
        let variable = self.constant(&mut constants, value);
        self.constants = constants;
        self.literals.insert(key, variable);
        Ok(variable)
    }

    fn vector(&mut self, port: OutPort) -> Result<i64> {
        let loaded = self.variable(port)?;
        let fresh = self.fresh(Type::Tensor).id;
        Ok(*self.vectors.entry(loaded).or_insert(fresh))
    }

    /// TorchScript's optimiser compares every read of an attribute with every other, during the second
    /// call. So a method reads all its kernels' vectors from one.
    fn unpack_vectors(&mut self, body: &mut ScriptBlock) {
        let vectors = std::mem::take(&mut self.vectors);
        let list = Type::list(Type::Tensor);
        if vectors.is_empty() {
            return;
        }
        let name = format!("vectors{}", self.vector_lists.len());
        let mut start = ScriptBlock::default();
        let all = self.push(
            &mut start,
            Statement {
                attribute: name.clone(),
                ..Statement::new("prim::GetAttr", vec![SELF], vec![])
            },
            list.clone(),
        );
        let outputs = vectors.values().map(|id| Variable { id: *id, ty: Type::Tensor }).collect();
        start.statements.push(Statement::new("prim::ListUnpack", vec![all], outputs));
        body.statements.splice(..0, start.statements);
        let packing = Statement::new("prim::ListConstruct", vectors.into_keys().collect(), vec![]);
        let loaded = self.while_loading(|emitter, loading| emitter.push(loading, packing, list));
        self.vector_lists.push((name, loaded));
    }

    /// Tracing bakes in the device that it ran on.
    fn device(&mut self, script: &mut ScriptBlock) -> Result<i64> {
        if !self.follows_device {
            return Ok(self.constant(script, Value::device(Device::Cpu)?));
        }
        if self.buffers.insert(DEVICE_MARKER.to_owned()) {
            let marker =
                self.store.name_of(&Tensor::f_zeros([1], (tch::Kind::Uint8, Device::Cpu))?)?;
            let variable = self.restored(&marker).id;
            self.computed.insert(variable, DEVICE_MARKER.to_owned());
        }
        let marker = self.get(script, DEVICE_MARKER);
        Ok(self.push(script, Statement::new("prim::device", vec![marker], vec![]), Type::Device))
    }

    fn get(&mut self, script: &mut ScriptBlock, name: &str) -> i64 {
        let statement = Statement::new("prim::GetAttr", vec![SELF], vec![]);
        self.push(script, Statement { attribute: name.to_owned(), ..statement }, Type::Tensor)
    }

    /// libtorch takes a constant's type from its value.
    fn constant(&mut self, script: &mut ScriptBlock, constant: Value) -> i64 {
        let statement = Statement::new("prim::Constant", vec![], vec![]);
        self.push(script, Statement { constant, ..statement }, Type::Any)
    }

    fn push(&mut self, script: &mut ScriptBlock, statement: Statement, ty: Type) -> i64 {
        script.statements.push(Statement { outputs: vec![self.fresh(ty)], ..statement });
        self.last_variable
    }

    fn fresh(&mut self, ty: Type) -> Variable {
        self.last_variable += 1;
        Variable { id: self.last_variable, ty }
    }

    fn define(&mut self, port: OutPort) -> Variable {
        let variable = self.fresh(self.graph.output(port).ty.clone());
        // The inputs of a block of checks already stand for the method's.
        Variable { id: *self.variables.entry(port).or_insert(variable.id), ..variable }
    }

    fn variable(&self, port: OutPort) -> Result<i64> {
        self.variables
            .get(&port)
            .copied()
            .ok_or_else(|| Error::internal("a value was emitted out of order"))
    }
}
