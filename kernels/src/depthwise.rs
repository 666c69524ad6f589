//! Convolutions with one filter for each channel, on channels-last `u8` codes. `rten-gemm` has none.

use crate::convolution::{Element, Scaling};
use crate::threads::Tile;
use crate::{Result, ensure, vectorized};

/// The channels that are computed together. A layer has a multiple of them.
const LANES: usize = 16;
/// Sums of this many products of codes are exact in `f32`, which multiplies faster than integers.
const MOST_TAPS: usize = 512;
/// One such multiply-add takes about as long as this many in a matrix product.
const TAP_COST: usize = 16;

type Lanes = [f32; LANES];

/// Each has a height and a width.
#[derive(Clone, Copy, Debug)]
pub struct Geometry {
    pub input: [usize; 2],
    pub stride: [usize; 2],
    /// With the code 0.
    pub padding: [usize; 2],
}

pub struct Depthwise {
    /// For each tap, the weights of all channels.
    taps: Vec<Vec<Lanes>>,
    size: [usize; 2],
    scaling: Scaling,
}

impl Depthwise {
    /// `codes` is `[channels, height, width]`.
    pub fn pack(codes: &[i8], size: [usize; 2], scales: &[f32], bias: &[f32]) -> Result<Self> {
        let scaling = Scaling::new(scales, bias, codes.len())?;
        let count = codes.len() / scales.len();
        ensure(size[0].checked_mul(size[1]) == Some(count), "the filters have another size")?;
        ensure(count <= MOST_TAPS, "a filter may have at most 512 weights")?;
        ensure(scales.len().is_multiple_of(LANES), "the channels must be a multiple of 16")?;
        let lanes = |filters: &[i8], tap: usize| -> Lanes {
            std::array::from_fn(|lane| filters[lane * count + tap].into())
        };
        let tap = |tap| codes.chunks(LANES * count).map(|filters| lanes(filters, tap)).collect();
        Ok(Self { taps: (0..count).map(tap).collect(), size, scaling })
    }

    fn output_size(&self, geometry: Geometry, axis: usize) -> Option<usize> {
        let padded = geometry.input[axis].checked_add(geometry.padding[axis].checked_mul(2)?)?;
        Some(padded.checked_sub(self.size[axis])?.checked_div(geometry.stride[axis])? + 1)
    }

    pub fn run<T: Element>(
        &self,
        input: &[u8],
        geometry: Geometry,
        output: &mut [T],
    ) -> Result<()> {
        let channels = self.scaling.scales.len();
        let [Some(height), Some(width)] = [0, 1].map(|axis| self.output_size(geometry, axis))
        else {
            return Err("the input is smaller than a filter".to_owned());
        };
        let image_length = geometry.input[0] * geometry.input[1] * channels;
        ensure(image_length > 0, "the input has no pixels")?;
        crate::require_rows(
            input.len(),
            image_length,
            output.len(),
            height * width * channels,
            None,
        )?;
        let work = output.len() * self.taps.len() * TAP_COST;
        let line = width * channels;
        Tile::whole(output, line).share_out([1, line], work, |mut tile| {
            let row = tile.rows.start;
            let image = &input[row / height * image_length..][..image_length];
            convolve_line(self, image, geometry, row % height, tile.row(row));
        });
        Ok(())
    }
}

vectorized! {
    fn convolve_line<T: Element>(layer: &Depthwise, image: &[u8], geometry: Geometry, row: usize, line: &mut [T]) {
        let Scaling { scales, bias } = &layer.scaling;
        let channels = scales.len();
        let groups = channels / LANES;
        let pixels = image.as_chunks::<LANES>().0;
        let [scales, bias] = [scales, bias].map(|all| &all.as_chunks::<LANES>().0[..groups]);
        // The pixel and the weights of each tap that lies inside the image.
        let mut inside: Vec<(&[[u8; LANES]], &[Lanes])> = Vec::with_capacity(layer.taps.len());
        for (column, pixel) in line.chunks_exact_mut(channels).enumerate() {
            let position = |axis: usize, output: usize, tap: usize| {
                let padded = output * geometry.stride[axis] + tap;
                padded.checked_sub(geometry.padding[axis]).filter(|at| *at < geometry.input[axis])
            };
            inside.clear();
            for (down, taps) in layer.taps.chunks(layer.size[1]).enumerate() {
                let Some(y) = position(0, row, down) else { continue };
                for (across, weights) in taps.iter().enumerate() {
                    let Some(x) = position(1, column, across) else { continue };
                    inside.push((&pixels[(y * geometry.input[1] + x) * groups..][..groups], weights));
                }
            }
            for (group, elements) in pixel.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
                let mut sums = [0f32; LANES];
                for (codes, weights) in &inside {
                    let codes = &codes[group];
                    let weights = &weights[group];
                    for lane in 0..LANES {
                        sums[lane] = f32::from(codes[lane]).mul_add(weights[lane], sums[lane]);
                    }
                }
                for lane in 0..LANES {
                    elements[lane] = T::of(sums[lane] * scales[group][lane] + bias[group][lane]);
                }
            }
        }
    }
}
