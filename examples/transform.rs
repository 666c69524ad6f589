//! A rewrite from outside the crate: the ReLU after each BatchNorm gets an upper bound, except
//! where the metadata says to keep it.
//!
//!     cargo run --example transform

use serde_json::json;
use tchpress::tch::Device;
use tchpress::{
    Config, Dataset, Found, Metadata, Model, Pattern, Replacement, Result, Session, Transform,
};

pub struct BoundRelu(pub f64);

impl Transform for BoundRelu {
    fn name(&self) -> &str {
        "bound ReLU"
    }

    fn pattern(&self) -> Pattern {
        let norm = Pattern::operator("aten::batch_norm").attribute("training", false);
        Pattern::operator("aten::relu").input(0, norm)
    }

    fn replacement(&self, relu: &Found) -> Result<Option<Replacement>> {
        if relu.metadata().is_some_and(|known| known["keep"] == true) {
            return Ok(None);
        }
        let bounded = relu.argument("self")?.call("aten::hardtanh", [0.0.into(), self.0.into()])?;
        let note = json!({"bound": self.0, "after": relu.input(0)?.name()});
        Ok(Some(Replacement::new(bounded).metadata(note)))
    }
}

pub fn main() -> Result<()> {
    let model = Model::load("assets/fashion-mnist/model.pt", Device::Cpu)?;
    let first_relu = "FashionNet/Sequential[stem]/ReLU[2]/relu_0".to_owned();
    let session = Session::builder(&model, &Config::recipe("int8")?)
        .calibration(Dataset::open("assets/fashion-mnist/calibration.safetensors")?)
        .transform(BoundRelu(6.0))
        .metadata(Metadata::from([(first_relu, json!({"keep": true}))]))
        .build()?;
    let compressed = session.finish()?;
    for (node, value) in compressed.metadata() {
        println!("{node}: {value}");
    }
    println!("{}", compressed.summary());
    Ok(())
}
