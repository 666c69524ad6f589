//! A stripped graph to a TorchScript archive: emission, saving and verification.

mod emit;
mod file;
mod save;
mod store;
mod verify;

pub(crate) use emit::CHECKS_SIZES;
pub(crate) use file::ExportedFile;
pub(crate) use save::{temporary_prefix, write_atomically};
pub(crate) use verify::{Comparison, Verifier};

use crate::error::Result;
use crate::graph::{Graph, Node, WeightId};
use crate::libtorch::{GRAPH_FILE, Module};
use crate::rewrite::{DropActivationQuantizers, DropDropout, fold_norms, rewrite};
use crate::scratch::Scratch;
use crate::targets::Target;
use crate::targets::lowering::{Lowered, LoweringOptions};
use emit::Destination;
use std::collections::HashMap;
use store::Store;
use tch::Device;

pub(crate) struct Artifact {
    pub file: ExportedFile,
    pub lowered: Lowered,

    /// About what each weight takes in the archive.
    pub weight_bytes: HashMap<WeightId, u64>,
}

/// Removes what only training needs.
pub(crate) fn simplify(graph: &mut Graph) -> Result<()> {
    rewrite(graph, &[&DropDropout])?;
    fold_norms(graph)
}

/// A module on `device` that stands in for the model which was imported as `graph`.
pub(crate) fn stand_in(graph: &Graph, device: Device) -> Result<Module> {
    let mut graph = graph.clone();
    graph.move_to(device)?;
    rewrite(&mut graph, &[&DropActivationQuantizers(&Node::rounds_tokens)])?;
    runnable(&graph, device)
}

/// The file embeds `stripped`, and runs `optimized`, which has the same weights.
pub(crate) fn build(
    stripped: &Graph,
    optimized: &Graph,
    target: &'static dyn Target,
    options: &LoweringOptions,
    scratch: &Scratch,
) -> Result<Artifact> {
    let mut store = Store::new(stripped)?;
    let weight_bytes = stripped
        .weight_ids()
        .map(|id| Ok((id, store.bytes_of(&stripped.weight(id).encoding)?)))
        .collect::<Result<_>>()?;
    let listing = stripped.to_json(&mut |fragment| store.list(fragment))?;
    let lowered = Lowered::new(optimized, target, options)?;
    let mut source =
        emit::emit(&lowered.without_probes()?, store, target.follows_device(), Destination::File)?;
    source.extra_files.insert(GRAPH_FILE.to_owned(), listing.as_bytes().into());
    Ok(Artifact { file: ExportedFile::write(&source, scratch)?, lowered, weight_bytes })
}

/// A module that runs the graph as it is.
pub(crate) fn runnable(graph: &Graph, device: Device) -> Result<Module> {
    emit::emit(graph, Store::default(), true, Destination::Memory(device))?.to_module(device)
}
