//! All `unsafe` code and all C++: what tchpress needs of libtorch beyond `tch`.
#![allow(unsafe_code)]

mod convert;
mod cuda;
mod ffi;
mod identifier;
mod literal;
mod memory;
mod module;
mod operator;
mod script;
mod source;
mod storage;
mod types;
mod value;

pub(crate) use convert::{GivenCall, to_f64s};
pub(crate) use cuda::{WithoutTf32, cuda_devices, load_cuda_only_on_request, require_device};
pub(crate) use identifier::identifier;
pub(crate) use literal::Literal;
pub(crate) use memory::{AllocatorMode, keep_spare_memory, release_spare_memory};
pub(crate) use module::{ExtraFiles, GRAPH_FILE, Module, Signature};
pub(crate) use operator::{Argument, Operator, expanding_linear};
pub(crate) use script::{ScriptBlock, Statement, Variable};
pub(crate) use source::{Attribute, ModuleSource};
pub(crate) use storage::{from_bytes, move_storage, storage_bytes, with_bytes, with_own_storage};
pub(crate) use types::Type;
pub(crate) use value::{Tag, Value, device_name};

use crate::error::{Error, Result};
use std::path::Path;

/// Of the libtorch that this was built against.
pub(crate) fn version() -> String {
    // SAFETY: it returns a string literal.
    unsafe { std::ffi::CStr::from_ptr(ffi::tp_version()) }.to_string_lossy().into_owned()
}

/// Loads a shared library of custom operators, such as torchvision's, for the models that are
/// loaded from now on. That runs the library's code.
pub fn load_library(path: impl AsRef<Path>) -> Result<()> {
    let path = path.as_ref();
    let whole = path.canonicalize().map_err(|error| Error::file(path, error))?;
    let loaded = Value::bytes(whole.as_os_str().as_encoded_bytes()).send(ffi::tp_load_library);
    loaded
        .map(drop)
        .map_err(|cause| Error::file(path, format!("it cannot be loaded as a library: {cause}")))
}
