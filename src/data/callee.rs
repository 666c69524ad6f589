//! What is known of the method that data goes to.

use super::example::InputSpec;
use super::images::Shape;
use super::state_spec::StateSpec;
use crate::graph::{ExportedAxis, Graph};
use crate::libtorch::{Module, Signature};
use crate::limits;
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

/// The argument that takes images or sound.
#[derive(Clone, Debug, Default)]
pub(crate) struct MediaInput {
    pub name: String,
    /// The argument that tells it from its padding, with its type, if the model needs one.
    pub mask: Option<(String, Kind)>,
    /// As it was exported. Empty unless the model came from a `.pt2`.
    pub axes: Vec<ExportedAxis>,
    pub is_grey: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum PixelRange {
    /// Floats from 0 to 1.
    Unit,
    /// Floats from 0 to 255.
    Byte,
    Uint8,
}

impl MediaInput {
    /// The shape of the images that it was exported with, and whether it takes no other.
    pub(super) fn exported_image(&self) -> Option<(Shape, bool)> {
        let is_colour = |axis: ExportedAxis| matches!(axis.example, 1 | 3);
        let (down, across) = match self.axes[..] {
            // An image in a list has no axis for the batch.
            [_, channels, down, across] | [channels, down, across] if is_colour(channels) => {
                (down, across)
            }
            [_, down, across, channels] if is_colour(channels) => (down, across),
            _ => return None,
        };
        let side = |axis: ExportedAxis| {
            u32::try_from(axis.example).ok().filter(|side| (1..=limits::IMAGE_SIDE).contains(side))
        };
        let shape = Shape { height: side(down)?, width: side(across)? };
        Some((shape, down.is_fixed || across.is_fixed))
    }
}

/// What a user has said of a model's sequences.
#[derive(Clone, Debug, Default)]
pub(crate) struct SequenceOptions {
    pub state: Vec<StateSpec>,
    /// Empty unless they were given.
    pub start_tokens: Vec<i64>,
}
