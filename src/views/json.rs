//! JSON reports. `docs/formats.md` describes them.

use crate::error::{Error, Result};
use crate::export::write_atomically;
use crate::summary::{Benchmark, Evaluation, Inspection, Summary, versioned_json};
use std::path::Path;

macro_rules! to_json {
    ($($report:ty),*) => {$(
        impl $report {
            /// All of it as JSON, with a `format_version`.
            pub fn to_json(&self) -> String {
                versioned_json(self)
            }
        }
    )*};
}

to_json!(Summary, Inspection, Evaluation, Benchmark);

impl Summary {
    /// Writes a report in the format that the path's extension names: `.json`.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        if !path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json")) {
            return Err(Error::file(path, "a report's name must end in .json"));
        }
        write_atomically(path, format!("{}\n", self.to_json()).as_bytes())
    }
}
