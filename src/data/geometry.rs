//! The size that an image is resized to, and the part of it that the model gets.

use crate::limits;
use std::fmt;

/// In pixels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Shape {
    pub height: u32,
    pub width: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Resize {
    Keep,
    /// The shorter side becomes `side`, or less if the other would be past `longest`.
    Shorter {
        side: u32,
        longest: Option<u32>,
    },
    /// It is stretched.
    Exactly(Shape),
    /// To the smallest size that covers this shape.
    Covering(Shape),
    /// To the largest size that fits within this shape.
    Within(Shape),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Crop {
    None,
    /// From the centre. An image that is smaller is padded.
    To(Shape),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Geometry {
    pub resize: Resize,
    pub crop: Crop,
    /// As Hugging Face's processors do. torchvision and YOLO round to the nearest pixel.
    pub rounds_down: bool,
}

/// Along one axis, the part of an image that is used and where it goes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Span {
    /// Its start and its length in the file's own pixels.
    pub source: [f64; 2],
    /// The padding before it.
    pub offset: u32,
    /// Its length once resized.
    pub length: u32,
}

impl Shape {
    pub const fn square(side: u32) -> Self {
        Self { height: side, width: side }
    }

    pub fn is_square(self) -> bool {
        self.height == self.width
    }

    pub fn sides(self) -> [u32; 2] {
        [self.height, self.width]
    }

    pub fn shorter_side(self) -> u32 {
        self.height.min(self.width)
    }
}

/// As `--crop` takes it.
impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.is_square() {
            true => write!(f, "{}", self.height),
            false => write!(f, "{}x{}", self.height, self.width),
        }
    }
}

/// Whether each length that they name is one that an image may have.
pub(super) fn are_within_limits(resize: Resize, crop: Crop) -> bool {
    let crop_sides = crop.shape().into_iter().flat_map(Shape::sides);
    crop_sides.chain(resize.lengths()).all(|side| (1..=limits::IMAGE_SIDE).contains(&side))
}

impl Resize {
    fn lengths(self) -> Vec<u32> {
        match self {
            Self::Keep => Vec::new(),
            Self::Shorter { side, longest } => [side].into_iter().chain(longest).collect(),
            Self::Exactly(shape) | Self::Covering(shape) | Self::Within(shape) => {
                shape.sides().to_vec()
            }
        }
    }
}

impl Crop {
    pub fn shape(self) -> Option<Shape> {
        if let Self::To(shape) = self { Some(shape) } else { None }
    }
}

impl Geometry {
    /// The shape of every result, if they all have one.
    pub fn fixed_shape(self) -> Option<Shape> {
        match self.resize {
            Resize::Exactly(shape) => self.crop.shape().or(Some(shape)),
            _ => self.crop.shape(),
        }
    }

    /// What the model gets of an image of the shape `source`.
    pub fn shape(self, source: Shape) -> Shape {
        self.crop.shape().unwrap_or_else(|| self.resized(source))
    }

    /// Down the image, and across it.
    pub(super) fn spans(self, source: Shape) -> [Span; 2] {
        let resized = self.resized(source).sides();
        let result = self.shape(source).sides();
        [0, 1].map(|axis| {
            let side = f64::from(source.sides()[axis]);
            let length = resized[axis].min(result[axis]);
            let step = side / f64::from(resized[axis]);
            let start = self.round(f64::from(resized[axis] - length) / 2.0) * step;
            Span {
                source: [start, (f64::from(length) * step).min(side - start)],
                offset: (result[axis] - length) / 2,
                length,
            }
        })
    }

    fn resized(self, source: Shape) -> Shape {
        let sides = source.sides().map(f64::from);
        let ratios = |to: Shape| [0, 1].map(|axis| f64::from(to.sides()[axis]) / sides[axis]);
        let [height, width] = match self.resize {
            Resize::Keep => sides,
            Resize::Exactly(shape) => shape.sides().map(f64::from),
            Resize::Shorter { side, longest } => {
                let short = sides[0].min(sides[1]);
                let long = sides[0].max(sides[1]);
                let most = longest.map_or(f64::INFINITY, |most| f64::from(most) * short / long);
                let exact = f64::from(side).min(most);
                let rounded = exact.round_ties_even();
                sides.map(|length| match length == short {
                    _ if short == rounded => length,
                    true => rounded,
                    false => (exact * long / short).floor(),
                })
            }
            Resize::Covering(shape) => {
                let [down, across] = ratios(shape);
                sides.map(|length| (length * down.max(across)).round())
            }
            Resize::Within(shape) => {
                let [down, across] = ratios(shape);
                sides.map(|length| self.round(length * down.min(across)))
            }
        };
        Shape { height: (height as u32).max(1), width: (width as u32).max(1) }
    }

    fn round(self, pixels: f64) -> f64 {
        if self.rounds_down { pixels.floor() } else { pixels.round_ties_even() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::seeded;
    use proptest::prelude::*;
    use rstest::rstest;

    fn shape([height, width]: [u32; 2]) -> Shape {
        Shape { height, width }
    }

    #[rstest]
    #[case(Resize::Shorter { side: 800, longest: Some(1333) }, [480, 640], [800, 1066])]
    #[case(Resize::Shorter { side: 800, longest: Some(1333) }, [1000, 300], [1333, 400])]
    #[case(Resize::Within(Shape::square(640)), [1080, 1920], [360, 640])]
    #[case(Resize::Covering(shape([32, 100])), [50, 50], [100, 100])]
    #[case(Resize::Within(Shape::square(4)), [1, 900], [1, 4])]
    fn known_sizes(#[case] resize: Resize, #[case] source: [u32; 2], #[case] expected: [u32; 2]) {
        let geometry = Geometry { resize, crop: Crop::None, rounds_down: false };
        assert_eq!(geometry.shape(shape(source)), shape(expected));
    }

    proptest! {
        #![proptest_config(seeded(2000))]

        #[test]
        fn spans_lie_within_the_file_and_the_result(
            source in [1u32..3000, 1u32..3000],
            target in [1u32..300, 1u32..300],
            kind in 0usize..5,
            crops: bool,
            rounds_down: bool,
        ) {
            let (source, target) = (shape(source), shape(target));
            let shorter = Resize::Shorter { side: target.height, longest: Some(target.width) };
            let resize = [Resize::Keep, shorter, Resize::Exactly(target), Resize::Covering(target), Resize::Within(target)][kind];
            let geometry = Geometry { resize, crop: if crops { Crop::To(target) } else { Crop::None }, rounds_down };
            for (axis, span) in geometry.spans(source).into_iter().enumerate() {
                let (side, result) = (f64::from(source.sides()[axis]), geometry.shape(source).sides()[axis]);
                prop_assert!(span.source[0] >= 0.0 && span.source[1] > 0.0 && span.source[0] + span.source[1] <= side);
                prop_assert!(span.length > 0 && span.offset + span.length <= result);
                match resize {
                    Resize::Covering(_) => prop_assert_eq!(span.length, result),
                    Resize::Within(_) => prop_assert!((span.source[1] - side).abs() < 1e-6),
                    _ => {}
                }
            }
        }
    }
}
