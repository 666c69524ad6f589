//! Reports as files. `docs/formats.md` describes the JSON.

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

pub(crate) enum ReportFormat {
    Json,
    Html,
}

impl ReportFormat {
    pub fn of(path: &Path) -> Result<Self> {
        match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
            Some("json") => Ok(Self::Json),
            Some("html" | "htm") => Ok(Self::Html),
            _ => Err(Error::file(path, "a report's name must end in .json or .html")),
        }
    }
}

impl Summary {
    /// Writes a report in the format that the path's extension names: `.json`, or `.html` for one
    /// page with charts.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let text = match ReportFormat::of(path.as_ref())? {
            ReportFormat::Json => self.to_json(),
            ReportFormat::Html => self.to_html(),
        };
        write_atomically(path.as_ref(), format!("{text}\n").as_bytes())
    }
}
