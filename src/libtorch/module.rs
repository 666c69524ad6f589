//! TorchScript modules: loading, running, listing and saving.

use super::memory::with_deep_stack;
use super::{Argument, ScriptBlock, Type, Value, ffi};
use crate::error::Result;
use crate::limits;
use serde::{Deserialize, Serialize};
use std::path::Path;
use tch::Device;

/// The extra file in which an export carries its graph.
pub(crate) const GRAPH_FILE: &str = "tchpress/graph.json";

/// The files that travel in a model's archive beside it, by name.
pub(crate) type ExtraFiles = std::collections::BTreeMap<String, std::sync::Arc<[u8]>>;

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
        let spell = |own: &Argument| {
            format!(
                "{}: {}{}",
                own.name,
                own.ty,
                own.default.as_ref().map_or(String::new(), |default| format!(" = {default}"))
            )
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

#[derive(Clone)]
pub(crate) struct Module {
    object: Value,
    pub class_name: String,
    pub signatures: Vec<Signature>,
    /// Empty unless tchpress wrote the module.
    pub embedded_graph: String,
    /// It is in eval mode by now.
    pub was_training: bool,
}

impl Module {
    pub fn load(path: &Path, device: Device) -> Result<Self> {
        Self::open(path.as_os_str().as_encoded_bytes(), true, device)
    }

    pub fn from_archive(archive: &[u8], device: Device) -> Result<Self> {
        Self::open(archive, false, device)
    }

    fn open(source: &[u8], is_path: bool, device: Device) -> Result<Self> {
        let request =
            [Value::bytes(source), is_path.into(), Value::device(device)?, GRAPH_FILE.into()];
        let [object, embedded_graph, was_training] =
            with_deep_stack(|| Value::tuple(request).send(ffi::tp_load))?.fields()?;
        let [class_name, methods] = object.send(ffi::tp_signatures)?.fields()?;
        let signatures = methods.map(|method| {
            let [name, arguments, result] = method.fields()?;
            Ok(Signature {
                name: name.string()?,
                arguments: arguments.map(Argument::from_value)?,
                result: Type::from_value(&result)?,
            })
        })?;
        let (class_name, embedded_graph) = (class_name.string()?, embedded_graph.string()?);
        Ok(Self {
            object,
            class_name,
            signatures,
            embedded_graph,
            was_training: was_training.bool()?,
        })
    }

    pub fn attribute(&self, name: &str) -> Result<Value> {
        Value::tuple([self.object.clone(), name.into()]).send(ffi::tp_attribute)
    }

    pub fn call(&self, method: &str, arguments: Vec<Value>) -> Result<Value> {
        let request = [self.object.clone(), method.into(), Value::tuple(arguments)];
        with_deep_stack(|| Value::tuple(request).send(ffi::tp_call_method))
    }

    pub fn read(&self, methods: &[Signature]) -> Result<Bodies> {
        let names = Value::tuple(methods.iter().map(|method| method.name.as_str().into()));
        // Constants and attributes count there too.
        let [nodes, nesting] =
            [10 * limits::GRAPH_NODES, limits::GRAPH_NESTING].map(|most| (most as i64).into());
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

pub(crate) struct Attribute {
    pub name: String,
    pub value: Value,
    /// Buffers follow `.to(device)`; other attributes stay where they are.
    pub is_buffer: bool,
}

/// A module to write. In its blocks, variable 0 is the module itself.
pub(crate) struct ModuleSource {
    pub class_name: String,
    pub attributes: Vec<Attribute>,
    pub methods: Vec<(Signature, ScriptBlock)>,
    pub extra_files: ExtraFiles,
}

impl ModuleSource {
    pub fn to_archive(&self) -> Result<Vec<u8>> {
        let attributes = self.attributes.iter().map(|attribute| {
            let Attribute { name, value, is_buffer } = attribute;
            Value::tuple([name.as_str().into(), value.clone(), (*is_buffer).into()])
        });
        let methods: Result<Vec<Value>> =
            self.methods.iter().map(|(signature, body)| method_record(signature, body)).collect();
        let request =
            Value::tuple([
                self.class_name.as_str().into(),
                Value::tuple(attributes),
                Value::tuple(methods?),
                Value::tuple(self.extra_files.iter().map(|(name, bytes)| {
                    Value::tuple([name.as_str().into(), Value::bytes(bytes)])
                })),
            ]);
        Ok(with_deep_stack(|| request.send(ffi::tp_write))?.as_bytes()?.to_vec())
    }
}

fn method_record(signature: &Signature, body: &ScriptBlock) -> Result<Value> {
    let mut arguments = Vec::new();
    for Argument { name, default, keyword_only, .. } in &signature.arguments {
        let value = default.as_ref().map_or_else(|| Ok(Value::none()), |d| d.to_value())?;
        let fields =
            [name.as_str().into(), default.is_some().into(), value, (*keyword_only).into()];
        arguments.push(Value::tuple(fields));
    }
    Ok(Value::tuple([
        signature.name.as_str().into(),
        Value::tuple(arguments),
        signature.result.to_value(),
        body.to_value(),
    ]))
}
