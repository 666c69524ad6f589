//! Data files to calls of a model.
//!
//! From the bottom up: `media` and `tokens` give values, and a `Column` is one tensor of those or of
//! a file. The readers make columns, and a `Part` is the columns of one file. A `Dataset` is what was
//! opened, `Samples` binds it to a method, and a `Feed` cuts that into batches, as `probe` finds that
//! the model takes them. For a model with a state or a decoder, `sequence` makes each sample several
//! calls.

mod archive;
mod binding;
mod callee;
mod column;
mod content;
mod conversions;
mod dataset;
mod digest;
mod epoch;
mod example;
mod feed;
mod folder;
mod geometry;
mod images;
mod media;
mod media_input;
mod nan;
mod numpy;
mod options;
mod packing;
mod part;
mod positions;
mod preprocessor;
mod probe;
mod safetensors_file;
mod samples;
mod sequence;
mod sound;
mod split;
mod state_spec;
mod text;
mod text_file;
mod tokens;

pub(crate) use archive::{Archive, ArchiveEntry, Fault};
pub(crate) use callee::{Callee, SequenceOptions};
pub(crate) use content::tensor_bytes;
pub use dataset::Dataset;
pub(crate) use digest::{digest, digest_of};
pub(crate) use epoch::TrainingBatch;
pub(crate) use example::InputSpec;
pub(crate) use feed::{Batch, Feed};
pub(crate) use media_input::{MediaInput, PixelRange};
pub use options::DataOptions;
pub(crate) use safetensors_file::SAFETENSORS_KINDS;
pub(crate) use sequence::{Caller, Carried, decoder_method, encoder_of, has_state_argument};
pub(crate) use state_spec::StateSpec;
pub(crate) use text_file::read_text;
pub(crate) use tokens::IGNORED_LABEL;
