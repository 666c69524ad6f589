//! A weight compression algorithm from outside the crate: each filter keeps only its largest
//! weights, as 16-bit floats beside their positions.
//!
//!     cargo run --example weight_compression

use serde::Deserialize;
use tchpress::tch::{Device, Kind, Tensor};
use tchpress::{Config, Dataset, Fragment, LayerInfo, Model, Result, Session, WeightCompression};

/// Read from the section's `params`.
#[derive(Deserialize)]
pub struct TopK {
    share: f64,
}

fn inputs_per_filter(layer: &LayerInfo) -> i64 {
    layer.shape()[1..].iter().product()
}

impl WeightCompression for TopK {
    fn refusal(&self, layer: &LayerInfo) -> Option<String> {
        let fits = (64..=i64::from(i16::MAX)).contains(&inputs_per_filter(layer));
        (!fits).then(|| "its filters are too short or too long".to_owned())
    }

    /// The values learn in training. The positions are integers, so they stay.
    fn training_tensors(&self, layer: &LayerInfo, weight: &Tensor) -> Result<Vec<Tensor>> {
        let (rows, count) =
            (weight.f_flatten(1, -1)?, inputs_per_filter(layer) as f64 * self.share);
        let (_, positions) = rows.f_abs()?.f_topk(count.ceil() as i64, 1, true, false)?;
        Ok(vec![rows.f_gather(1, &positions, false)?, positions])
    }

    fn project(&self, layer: &LayerInfo, tensors: &[Tensor]) -> Result<Tensor> {
        let shape = [layer.shape()[0], inputs_per_filter(layer)];
        let zeros = Tensor::f_zeros(shape, (Kind::Float, tensors[0].device()))?;
        Ok(zeros.f_scatter(1, &tensors[1], &tensors[0])?)
    }

    fn compress(&self, _layer: &LayerInfo, tensors: &[Tensor]) -> Result<Vec<Tensor>> {
        Ok(vec![tensors[0].f_to_kind(Kind::Half)?, tensors[1].f_to_kind(Kind::Int16)?])
    }

    fn decompress(&self, layer: &LayerInfo, stored: &[Fragment]) -> Result<Fragment> {
        let values = stored[0].call("aten::to.dtype", [Kind::Float.into()])?;
        let positions = stored[1].call("aten::to.dtype", [Kind::Int64.into()])?;
        let shape = [layer.shape()[0], inputs_per_filter(layer)];
        let zeros = values.call("aten::new_zeros", [shape[..].into()])?;
        zeros.call("aten::scatter.src", [1.into(), positions, values])
    }
}

pub fn main() -> Result<()> {
    Config::register::<TopK>("top_k")?;
    let config: Config =
        r#"{"compression": {"algorithm": "top_k", "params": {"share": 0.6}}}"#.parse()?;

    let model = Model::load("assets/fashion-mnist/model.pt", Device::Cpu)?;
    let session = Session::builder(&model, &config)
        .calibration(Dataset::open("assets/fashion-mnist/calibration.safetensors")?)
        .validation(Dataset::open("assets/fashion-mnist/validation.safetensors")?)
        .build()?;
    println!("{}", session.finish()?.summary());
    Ok(())
}
