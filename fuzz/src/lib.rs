//! What the fuzz targets call. `scripts/fuzz` runs them.

#[path = "../../tests/common/readers.rs"]
mod readers;

pub use readers::read;
