//! Opening a model file, and saying what it is when it cannot be opened.

use crate::error::{Error, Result};
use crate::libtorch::Module;
use std::io::Read;
use std::path::Path;
use tch::Device;

pub(crate) fn load_module(path: &Path, device: Device) -> Result<Module> {
    let mut start = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(16).read_to_end(&mut start))
        .map_err(|error| Error::file(path, error))?;
    if !start.starts_with(b"PK") {
        let what = match start.get(8) {
            None if start.is_empty() => "the file is empty",
            Some(b'{') => "this is a safetensors file, not a TorchScript model",
            _ => "this is not a TorchScript model",
        };
        return Err(Error::file(
            path,
            format!("{what}; write one with torch.jit.trace(...).save(...)"),
        ));
    }
    Module::load(path, device).map_err(|error| {
        let cause = error.to_string();
        let reason = if cause.contains("failed reading zip archive") {
            "the archive is truncated or damaged; copy or save it again".to_owned()
        } else if cause.contains("failed locating file") || cause.contains("not in a subdirectory")
        {
            "this archive is not a TorchScript model; write one with torch.jit.trace(...).save(...)"
                .to_owned()
        } else {
            format!("libtorch cannot load it: {cause}")
        };
        Error::file(path, reason)
    })
}
