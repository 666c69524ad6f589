//! One image file as the tensor that a model takes.

use super::file;
use crate::data::archive::Fault;
use crate::data::geometry::Geometry;
use crate::data::media::Decoder;
use fast_image_resize::ResizeAlg;
use std::path::Path;
use tch::{Kind, Tensor};

/// The weights of red, green and blue in a grey pixel.
const LUMA: [f64; 3] = [0.299, 0.587, 0.114];

/// Of pixels from 0 to 1, for all channels or for each.
#[derive(Clone, Debug)]
pub(in crate::data) struct Normalization {
    pub mean: Vec<f64>,
    pub std: Vec<f64>,
}

#[derive(Debug)]
pub(super) struct ImageDecoder {
    pub geometry: Geometry,
    pub interpolation: ResizeAlg,
    /// The grey level around an image that is smaller than its crop.
    pub padding: u8,
    pub is_grey: bool,
    /// Without one, pixels stay `uint8`.
    pub normalization: Option<Normalization>,
}

impl Decoder for ImageDecoder {
    fn decode(&self, path: &Path) -> Result<Tensor, Fault> {
        let by_channel = |values: &[f64]| {
            Tensor::f_from_slice(values)?.f_to_kind(Kind::Float)?.f_view([-1, 1, 1])
        };
        let mut pixels = file::read(path, self.geometry, self.interpolation, self.padding)?
            .f_contiguous()?
            .f_to_kind(Kind::Float)?;
        if self.is_grey {
            pixels =
                pixels.f_mul_(&by_channel(&LUMA)?)?.f_sum_dim_intlist(0, true, None)?.f_round_()?;
        }
        Ok(match &self.normalization {
            Some(Normalization { mean, std }) => {
                pixels.f_div_scalar_(255)?.f_sub_(&by_channel(mean)?)?.f_div_(&by_channel(std)?)?
            }
            None => pixels.f_to_kind(Kind::Uint8)?,
        })
    }

    fn advice(&self) -> &'static str {
        "--crop HxW sets the size of the images"
    }
}
