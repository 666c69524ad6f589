//! `torch.export` archives. Each program in one becomes a method.

mod arguments;
mod calls;
mod control;
mod interface;
mod schema;
mod scopes;
mod tensors;
mod tree;

use super::builder::Builder;
use crate::data::{Fault, InputSpec};
use crate::graph::{BlockId, Graph, Operand};
use crate::libtorch::identifier;
use schema::{Exported, Header, Version};
use std::collections::HashMap;

const MAJOR_VERSION: u64 = 8;

pub(crate) struct Program {
    pub graph: Graph,
    /// The inputs that each method was exported with.
    pub examples: HashMap<String, Vec<InputSpec>>,
}

/// Gives a file of the archive.
type Files<'a> = &'a mut dyn FnMut(&str) -> Result<Vec<u8>, Fault>;

/// Turns one of the archive's graphs into one block.
struct Reader<'a> {
    builder: &'a mut Builder,
    block: BlockId,
    values: HashMap<String, Operand>,
    /// For the nodes that name no scope of their own.
    scope: String,
}

/// The name of the program that this file of an archive holds.
pub(super) fn method_of(file: &str) -> Option<&str> {
    file.strip_prefix("models/")?.strip_suffix(".json")
}

pub(super) fn read(names: &[&str], files: Files) -> Result<Program, Fault> {
    if names.contains(&"byteorder") && files("byteorder")? != b"little" {
        return Err("it was written on a big-endian machine".into());
    }
    let mut programs: Vec<&str> = names.iter().filter_map(|name| method_of(name)).collect();
    programs.sort_by_key(|name| (!matches!(*name, "model" | "forward"), *name));
    let (mut builder, mut examples, mut store) =
        (Builder::default(), HashMap::new(), tensors::Store::default());
    for name in programs {
        let json = files(&format!("models/{name}.json"))?;
        let header: Header = serde_json::from_slice(&json)
            .map_err(|cause| format!("its graph is damaged: {cause}"))?;
        let Version { major, minor } = header.schema_version;
        if major != MAJOR_VERSION {
            let advice = if major > MAJOR_VERSION {
                "upgrade tchpress"
            } else {
                "export it again with a newer PyTorch"
            };
            return Err(format!("it has schema version {major}.{minor}, and this tchpress reads {MAJOR_VERSION}.x; {advice}").into());
        }
        let exported: Exported = serde_json::from_slice(&json).map_err(|cause| {
            let cause = cause.to_string();
            format!(
                "its graph, of schema version {major}.{minor}, cannot be read: {}",
                cause.split(", expected one of").next().unwrap_or_default()
            )
        })?;
        let module = exported.graph_module;
        if builder.graph.methods.is_empty() {
            builder.graph.class_name = scopes::class_name(&module.graph);
        }
        let (stored, block) = (store.read(name, names, files)?, builder.graph.add_block());
        let method = if name == "model" { "forward".to_owned() } else { identifier(name) };
        let reader =
            Reader { builder: &mut builder, block, values: HashMap::new(), scope: String::new() };
        examples.insert(method.clone(), reader.method(method, &module, &stored)?);
    }
    Ok(Program { graph: builder.finish()?, examples })
}
