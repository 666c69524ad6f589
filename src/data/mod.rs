//! Data files to calls of a model.

mod archive;
mod binding;
mod column;
mod dataset;
mod epoch;
mod example;
mod feed;
mod safetensors_file;

pub(crate) use archive::{Archive, Fault};
pub use dataset::Dataset;
pub(crate) use epoch::Step;
pub(crate) use example::InputSpec;
pub(crate) use feed::{Batch, Feed};
pub(crate) use safetensors_file::SAFETENSORS_KINDS;
