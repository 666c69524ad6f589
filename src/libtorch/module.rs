//! TorchScript modules: loading, running and listing.

use super::memory::with_deep_stack;
use super::{Argument, ScriptBlock, Type, Value, ffi};
use crate::error::{Error, Result};
use crate::limits;
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex, PoisonError};
use tch::Device;

/// The extra file in which an export carries its graph.
pub(crate) const GRAPH_FILE: &str = "tchpress/graph.json";

/// The files that travel in a model's archive beside it, by name.
pub(crate) type ExtraFiles = std::collections::BTreeMap<String, Arc<[u8]>>;

/// Methods with calls inlined and attributes turned into constants.
pub(crate) struct Bodies {
    pub blocks: Vec<ScriptBlock>,
    /// For each, whether one of the methods calls it.
    pub are_called: Vec<bool>,
    /// The attributes whose new values the blocks keep only until a call ends.
    pub forgotten: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Signature {
    pub name: String,
    pub arguments: Vec<Argument>,
    pub result: Type,
}

impl std::fmt::Display for Signature {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let spell = |argument: &Argument| {
            let default = argument.default.as_ref().map(|default| format!(" = {default}"));
            format!("{}: {}{}", argument.name, argument.ty, default.unwrap_or_default())
        };
        write!(
            f,
            "{}({}) -> {}",
            self.name,
            self.arguments.iter().map(spell).collect::<Vec<_>>().join(", "),
            self.result
        )
    }
}

/// A call may change a module, so it is not `Clone`: [`Self::copy`] gives one for another thread.
pub(crate) struct Module {
    object: Value,
    /// Only for a module that writes to its tensors. Its copies take turns, as they still share the
    /// tensors that tracing left in its code.
    turn: Option<Arc<Mutex<()>>>,
    /// Where its tensors are, and its arguments must be.
    pub device: Device,
    pub class_name: String,
    pub signatures: Vec<Signature>,
    /// Empty unless tchpress wrote the module.
    pub embedded_graph: String,
    /// It is in eval mode by now.
    pub was_training: bool,
}

impl Module {
    pub fn load(file: &File, device: Device) -> Result<Self> {
        tchpress_kernels::register();
        let size = file.metadata().map_err(|error| Error::Torch(error.to_string()))?.len();
        let request = [
            i64::from(file.as_raw_fd()).into(),
            (size as i64).into(),
            Value::device(device)?,
            GRAPH_FILE.into(),
        ];
        let [object, embedded_graph, was_training] =
            with_deep_stack(|| Value::tuple(request).send(ffi::tp_load))?.fields()?;
        Ok(Self {
            embedded_graph: embedded_graph.string()?,
            was_training: was_training.bool()?,
            ..Self::new(object, device)?
        })
    }

    pub(super) fn new(object: Value, device: Device) -> Result<Self> {
        let [class_name, methods] = object.send(ffi::tp_signatures)?.fields()?;
        let signatures = methods.map(|method| {
            let [name, arguments, result] = method.fields()?;
            Ok(Signature {
                name: name.string()?,
                arguments: arguments.map(Argument::from_value)?,
                result: Type::from_value(&result)?,
            })
        })?;
        Ok(Self {
            object,
            turn: None,
            device,
            class_name: class_name.string()?,
            signatures,
            embedded_graph: String::new(),
            was_training: false,
        })
    }

    pub fn attribute(&self, name: &str) -> Result<Value> {
        Value::tuple([self.object.clone(), name.into()]).send(ffi::tp_attribute)
    }

    pub fn set_attribute(&mut self, name: &str, value: Value) -> Result<()> {
        Value::tuple([self.object.clone(), name.into(), value])
            .send(ffi::tp_set_attribute)
            .map(drop)
    }

    /// Says that a call writes to the module's own tensors.
    pub fn mark_stateful(&mut self) {
        self.turn = Some(Arc::default());
    }

    /// The same module with a state of its own. Tensors are shared unless it is marked stateful.
    pub fn copy(&self) -> Result<Self> {
        let request = Value::tuple([self.object.clone(), self.turn.is_some().into()]);
        Ok(Self {
            object: with_deep_stack(|| request.send(ffi::tp_copy_module))?,
            turn: self.turn.clone(),
            device: self.device,
            class_name: self.class_name.clone(),
            signatures: self.signatures.clone(),
            embedded_graph: self.embedded_graph.clone(),
            was_training: self.was_training,
        })
    }

    pub fn call(&self, method: &str, arguments: Vec<Value>) -> Result<Value> {
        let _turn =
            self.turn.as_ref().map(|turn| turn.lock().unwrap_or_else(PoisonError::into_inner));
        let request = [self.object.clone(), method.into(), Value::tuple(arguments)];
        with_deep_stack(|| Value::tuple(request).send(ffi::tp_call_method))
    }

    pub fn read(&self, methods: &[Signature]) -> Result<Bodies> {
        let names = Value::tuple(methods.iter().map(|method| method.name.as_str().into()));
        let [nodes, nesting] =
            [limits::SCRIPT_STATEMENTS, limits::GRAPH_NESTING].map(|most| (most as i64).into());
        let request = Value::tuple([self.object.clone(), names, nodes, nesting]);
        let [blocks, are_called, forgotten] =
            with_deep_stack(|| request.send(ffi::tp_read_methods))?.fields()?;
        Ok(Bodies {
            blocks: blocks.map(ScriptBlock::from_value)?,
            are_called: are_called.map(Value::bool)?,
            forgotten: forgotten.map(Value::string)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::export::runnable;
    use crate::graph::{Graph, Method, Node, OutPort, Weight};
    use crate::ops::Op;
    use tch::Tensor;

    /// Adds 1 to a stored tensor at each call, and gives the sum so far.
    fn counter() -> Module {
        let mut graph = Graph::default();
        let body = graph.add_block();
        let total = graph.add_weight(Weight::constant("total".to_owned(), Tensor::from(0i64)));
        let add = Node::call("aten::add_.Scalar", vec![total.into(), 1.into()]).unwrap();
        let sum = OutPort::first(graph.append(body, add));
        graph.append(body, Node::new(Op::find("prim::Return").unwrap(), vec![sum.into()], vec![]));
        let signature =
            Signature { name: "forward".into(), arguments: vec![], result: Type::Tensor };
        graph.methods.push(Method { signature, body });
        graph.pin_written_values();
        let mut module = runnable(&graph, Device::Cpu).unwrap();
        module.mark_stateful();
        module
    }

    #[test]
    fn copies_on_other_threads_keep_their_own_state() {
        let count = |module: &Module| {
            module.call("forward", vec![]).unwrap().tensor().unwrap().int64_value(&[])
        };
        let original = counter();
        let threads = [(); 2].map(|()| {
            let copy = original.copy().unwrap();
            std::thread::spawn(move || (0..200).map(|_| count(&copy)).collect::<Vec<_>>())
        });
        for thread in threads {
            assert_eq!(thread.join().unwrap(), (1..=200).collect::<Vec<_>>());
        }
        assert_eq!(count(&original), 1);
    }
}
