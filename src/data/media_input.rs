//! What a model shows of the images or the sound that it takes.

use super::geometry::Shape;
use crate::graph::ExportedAxis;
use crate::limits;
use tch::Kind;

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
