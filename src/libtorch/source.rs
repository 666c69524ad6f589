//! Building a module from its methods and attributes, to run or to save.

use super::memory::with_deep_stack;
use super::{Argument, ExtraFiles, Module, ScriptBlock, Signature, Value, ffi};
use crate::error::Result;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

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
    /// The module that saving and loading would give. It shares the attributes' tensors, which
    /// lie on `device`.
    pub fn to_module(&self, device: tch::Device) -> Result<Module> {
        let object = self.build()?;
        with_deep_stack(|| object.send(ffi::tp_initialize))?;
        Module::new(object, device)
    }

    /// Writes the archive into `file` piece by piece. The inner error is the file system's.
    pub fn save(&self, file: &File) -> Result<io::Result<()>> {
        let extra_files = self
            .extra_files
            .iter()
            .map(|(name, bytes)| Value::tuple([name.as_str().into(), Value::bytes(bytes)]));
        let request =
            [self.build()?, i64::from(file.as_raw_fd()).into(), Value::tuple(extra_files)];
        Ok(match with_deep_stack(|| Value::tuple(request).send(ffi::tp_save))?.int()? {
            0 => Ok(()),
            errno => Err(io::Error::from_raw_os_error(errno as i32)),
        })
    }

    fn build(&self) -> Result<Value> {
        let attributes = self.attributes.iter().map(|Attribute { name, value, is_buffer }| {
            Value::tuple([name.as_str().into(), value.clone(), (*is_buffer).into()])
        });
        let methods = self.methods.iter().map(|(signature, body)| method_record(signature, body));
        let request = [
            self.class_name.as_str().into(),
            Value::tuple(attributes),
            Value::tuple(methods.collect::<Result<Vec<_>>>()?),
        ];
        with_deep_stack(|| Value::tuple(request).send(ffi::tp_build))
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
