//! What a TorchScript file's source shows before libtorch compiles it, which takes time and memory.

use crate::data::Fault;
use crate::limits;
use crate::ops::KernelLibrary;
use regex::bytes::Regex;
use std::sync::LazyLock;

/// A call of an operator, or else the end of a line.
static STEPS: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?-u)\b(?:torch|ops\.\w+)\.\w+\(|\n").expect("a valid pattern"));
static QUANTIZED: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"torch\.classes\.(?:quantized|rnn)\.|ops\.quantized\.").expect("a valid pattern")
});

static NAMESPACE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?-u)\bops\.(\w+)\.").expect("a valid pattern"));
static CPU: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#"torch\.device\("cpu"\)"#).expect("a valid pattern"));

#[derive(Default)]
pub(super) struct CodeSurvey {
    calls: usize,
    lines: usize,
    /// It uses the integer kernels or the packed weights of torch.ao.
    pub is_quantized: bool,
    /// It uses the kernels that an export is lowered to.
    uses_kernels: bool,
    names_cpu: bool,
}

impl CodeSurvey {
    /// Takes in one source file.
    pub fn add(&mut self, source: &[u8]) -> Result<(), Fault> {
        for step in STEPS.find_iter(source) {
            *if step.as_bytes() == b"\n" { &mut self.lines } else { &mut self.calls } += 1;
            if self.calls > limits::GRAPH_NODES || self.lines > limits::SCRIPT_STATEMENTS {
                return Err(format!("it is past the limit of {} nodes", limits::GRAPH_NODES).into());
            }
        }
        self.is_quantized |= QUANTIZED.is_match(source);
        let mut namespaces = NAMESPACE.captures_iter(source);
        self.uses_kernels |= namespaces.any(|found| KernelLibrary::exists(&found[1]));
        self.names_cpu |= CPU.is_match(source);
        Ok(())
    }

    /// Another model's graph can stand in for code that names the CPU, but an export's cannot: it is
    /// what the export was simulated by.
    pub fn runs_only_on_cpu(&self, is_export: bool) -> bool {
        self.is_quantized || self.uses_kernels || is_export && self.names_cpu
    }
}
