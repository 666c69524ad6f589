//! What is known of the method that data goes to.

use super::example::InputSpec;
use super::media_input::{MediaInput, PixelRange};
use super::state_spec::StateSpec;
use crate::graph::Graph;
use crate::libtorch::{Module, Signature};
use tch::{Device, Kind};

/// The method that data goes to.
pub(crate) struct Callee<'a> {
    pub module: &'a Module,
    pub signature: &'a Signature,
    /// `None` if the model cannot be imported.
    pub graph: Option<&'a Graph>,
    /// The tensors that it was exported with. Empty unless it came from a `.pt2`.
    pub examples: &'a [InputSpec],
    pub sequence: &'a SequenceOptions,
    /// Training keeps its batches where a state is optional.
    pub will_train: bool,
    /// The model whose answers and state count as right.
    pub teacher: &'a Module,
    /// Where the feed is to put its calls, once the module has been tried on them.
    pub device: Device,
    /// The type of the model's weights.
    pub floats: Kind,
    /// The batch size that it was exported with.
    pub example_batch_size: Option<usize>,
    /// The largest batch to try on a model that does not take every size.
    pub most_samples: usize,
    pub media_input: &'a dyn Fn() -> MediaInput,
    /// What it takes if it normalises its own images, found by trying it on one of this shape.
    pub pixel_range: &'a dyn Fn([i64; 3]) -> Option<PixelRange>,
}

/// What a user has said of a model's sequences.
#[derive(Clone, Debug, Default)]
pub(crate) struct SequenceOptions {
    pub state: Vec<StateSpec>,
    /// Empty unless they were given.
    pub start_tokens: Vec<i64>,
}
