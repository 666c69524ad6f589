//! Opening a model file, and saying why when it cannot be opened.

use super::code::CodeSurvey;
use super::foreign::Foreign;
use super::mapping::MappedFile;
use super::pt2;
use super::unusable::{QUANTIZED_BY_TORCH_AO, missing_operator};
use crate::data::{Archive, Fault};
use crate::error::{Error, Result};
use crate::graph::Graph;
use crate::libtorch::{ExtraFiles, GRAPH_FILE, Module, release_spare_memory};
use crate::limits;
use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;
use tch::Device;

/// Enough of a pickle to reach the first module's attributes.
const SNIFFED_BYTES: u64 = 1 << 16;

pub(crate) enum ModelFile {
    /// A module can be run even if it has no graph.
    TorchScript(Module, Result<Graph>),
    Exported(Graph),
}

pub(crate) fn open(path: &Path, device: Device) -> Result<ModelFile> {
    let fail = |cause: Fault| Error::file(path, cause);
    let mut start = Vec::new();
    let file = File::open(path)
        .and_then(|file| (&file).take(SNIFFED_BYTES).read_to_end(&mut start).map(|_| file));
    let file = file.map_err(|error| Error::file(path, error))?;
    if start.is_empty() {
        return Err(Error::file(path, "the file is empty"));
    }
    if !start.starts_with(b"PK") {
        return Err(Foreign::of_bytes(&start).error(path));
    }
    let mut archive = Archive::open(BufReader::new(&file)).map_err(fail)?;
    let entries = archive.entries().map_err(fail)?;
    // PyTorch puts everything into one folder, of any name.
    let root = entries
        .first()
        .and_then(|entry| entry.name.split_inclusive('/').next())
        .filter(|root| root.ends_with('/'))
        .unwrap_or_default();
    let names: Vec<&str> =
        entries.iter().filter_map(|entry| entry.name.strip_prefix(root)).collect();
    let is_text = |name: &str| {
        name.ends_with(".py")
            || name.ends_with(".json") && !name.contains("/extra/")
            || name.ends_with(GRAPH_FILE)
    };
    if let Some(entry) =
        entries.iter().find(|entry| is_text(&entry.name) && entry.bytes > limits::GRAPH_TEXT_BYTES)
    {
        return Err(Error::file(
            path,
            format!("`{}` is past the limit of {} bytes", entry.name, limits::GRAPH_TEXT_BYTES),
        ));
    }
    let mut read = |name: &str| archive.read(&format!("{root}{name}"));
    let mut extra_files = ExtraFiles::new();
    for name in names
        .iter()
        .filter_map(|name| name.strip_prefix("extra/"))
        .filter(|name| *name != GRAPH_FILE && !name.is_empty() && !name.ends_with('/'))
    {
        extra_files.insert(name.to_owned(), read(&format!("extra/{name}")).map_err(fail)?.into());
    }
    let mapping =
        MappedFile::new(path, file.metadata().map_err(|error| Error::file(path, error))?.len());
    if names.contains(&"constants.pkl") {
        let mut code = CodeSurvey::default();
        for name in names.iter().filter(|name| name.starts_with("code/") && name.ends_with(".py")) {
            read(name).and_then(|source| code.add(&source)).map_err(fail)?;
        }
        let is_export = names.iter().any(|name| name.strip_prefix("extra/") == Some(GRAPH_FILE));
        let must_stay = device != Device::Cpu && code.runs_only_on_cpu(is_export);
        if must_stay {
            tracing::info!("{} was made for CPUs, and runs on the CPU", path.display());
        }
        let module = load_module(&file, path, if must_stay { Device::Cpu } else { device })?;
        let mut graph = super::read_graph(&module, code.is_quantized);
        graph.iter_mut().for_each(|graph| graph.extra_files.clone_from(&extra_files));
        if let Some((mapping, graph)) = mapping.zip(graph.as_ref().ok()) {
            mapping.replace_copies(graph, &entries)?;
            release_spare_memory();
        }
        return Ok(ModelFile::TorchScript(module, graph));
    }
    if names.iter().any(|name| {
        name.starts_with("data/weights/") && name.ends_with(".pt")
            || *name == "serialized_exported_program.json"
    }) {
        return Err(Foreign::OldExport.error(path));
    }
    if names.iter().any(|name| pt2::method_of(name).is_some()) {
        let entries =
            entries.iter().filter_map(|entry| Some((entry.name.strip_prefix(root)?, entry)));
        let mut files = pt2::Files { archive, root, entries: entries.collect(), mapping };
        let mut graph = pt2::read(&names, &mut files).map_err(fail)?;
        graph.extra_files = extra_files;
        return Ok(ModelFile::Exported(graph));
    }
    Err(read("data.pkl").map_or(Foreign::Unknown, |pickle| Foreign::of_pickle(&pickle)).error(path))
}

fn load_module(file: &File, path: &Path, device: Device) -> Result<Module> {
    Module::load(file, device).map_err(|error| {
        let cause = error.to_string();
        let reason = match cause.strip_prefix("Unknown builtin op: ") {
            Some(name) => missing_operator(name.trim_end_matches('.')),
            None if cause.contains("PytorchStreamReader failed") => {
                format!("the archive is truncated or damaged ({cause}); copy or save it again")
            }
            None if cause.contains("torch.classes.quantized.") || cause.contains("quantized::") => {
                format!("{QUANTIZED_BY_TORCH_AO}. This libtorch cannot load it: {cause}")
            }
            None if cause.contains("__torch__.torch.classes.") => {
                format!("{cause}; give the library that defines it with --load-library")
            }
            None => format!("libtorch cannot load it: {cause}"),
        };
        Error::file(path, reason)
    })
}
