//! Trains the embedded model for 4-bit weights in a loop of your own, with tch's optimizer.
//!
//!     cargo run --release --example training_loop -- model.int4.pt

use tchpress::tch::{Device, Tensor, nn, nn::OptimizerConfig};
use tchpress::{Compressed, Config, Dataset, Mode, Model, Result, Session};

const ASSETS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/assets/fashion-mnist");
const CONFIG: &str = r#"{"compression": {"algorithm": "quantization", "weights": {"bits": 4}}}"#;
const BATCH_SIZE: i64 = 32;

/// Returns the result, and the mean loss of each epoch.
fn train(epochs: usize) -> Result<(Compressed, Vec<f64>)> {
    let path = format!("{ASSETS}/calibration.safetensors");
    let data: std::collections::HashMap<_, _> =
        Tensor::read_safetensors(&path)?.into_iter().collect();
    let batches: Vec<_> = data["x"]
        .split(BATCH_SIZE, 0)
        .into_iter()
        .zip(data["labels"].split(BATCH_SIZE, 0))
        .collect();

    let model = Model::load(format!("{ASSETS}/model.pt"), Device::Cpu)?;
    let mut session = Session::builder(&model, &CONFIG.parse::<Config>()?)
        .calibration(Dataset::open(&path)?)
        .validation(Dataset::open(format!("{ASSETS}/validation.safetensors"))?)
        .training(batches.len())
        .build()?;
    let mut optimizer = nn::Adam::default().build(session.var_store(), 1e-4)?;
    let mut losses = vec![0.0; epochs];
    for mean in &mut losses {
        for (images, labels) in &batches {
            let loss = session.forward_ts(&[images], Mode::Train)?.cross_entropy_for_logits(labels)
                + session.loss()?;
            optimizer.backward_step(&loss);
            session.step()?;
            *mean += loss.double_value(&[]) / batches.len() as f64;
        }
    }
    Ok((session.finish()?, losses))
}

fn main() -> Result<()> {
    let (compressed, losses) = train(6)?;
    println!("losses: {losses:.3?}\n\n{}", compressed.summary());
    std::env::args().nth(1).map_or(Ok(()), |path| compressed.save(path))
}

#[test]
fn the_loss_falls_and_the_export_is_accurate() {
    let (compressed, losses) = train(6).unwrap();
    assert!(losses[5] < losses[0], "{losses:?}");
    assert!(compressed.summary().evaluation().accuracy() > Some(0.88));
}
