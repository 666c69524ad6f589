//! Operators that only a target's lowering brings in.

use super::Kind;

/// A target registers one of these from its folder, for kernels that run on a CPU. No result of these operators may depend on
/// how an input lies in memory.
pub(crate) struct KernelLibrary {
    /// The namespace that their names start with.
    pub prefix: &'static str,
    /// Takes the rest of a name.
    pub kind_of: fn(&str) -> Kind,
}

inventory::collect!(KernelLibrary);

impl KernelLibrary {
    pub fn exists(namespace: &[u8]) -> bool {
        let has = |library: &Self| library.prefix.trim_end_matches(':').as_bytes() == namespace;
        inventory::iter::<Self>().any(has)
    }
}

/// Nothing unless some target has registered the operator.
pub(super) fn kind_of(name: &str) -> Option<Kind> {
    inventory::iter::<KernelLibrary>()
        .find_map(|library| name.strip_prefix(library.prefix).map(library.kind_of))
}
