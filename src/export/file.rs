//! An export between being written and being saved under its name.

use super::save::copy_atomically;
use crate::error::Result;
use crate::libtorch::{Module, ModuleSource};
use crate::scratch::Scratch;
use std::fs::File;
use std::path::Path;
use tch::Device;

/// A TorchScript archive in a temporary file.
pub(crate) struct ExportedFile {
    file: File,
    pub bytes: u64,
}

impl ExportedFile {
    pub(super) fn write(source: &ModuleSource, scratch: &Scratch) -> Result<Self> {
        let file = scratch.file()?;
        let written = source.save(&file).map_err(|error| error.at("writing TorchScript"))?;
        let metadata =
            written.and_then(|()| file.metadata()).map_err(|error| scratch.error(&error))?;
        Ok(Self { file, bytes: metadata.len() })
    }

    pub fn load(&self, device: Device) -> Result<Module> {
        Module::load(&self.file, device)
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        copy_atomically(path, &self.file, self.bytes)
    }
}
