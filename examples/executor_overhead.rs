//! Times a session that compresses nothing beside libtorch's own interpreter, and prints the ratio.
//!
//!     cargo run --release --example executor_overhead -- MODEL 1x3x224x224

use std::time::Instant;
use tchpress::tch::{self, CModule, Device, Kind, Tensor};
use tchpress::{Dataset, Mode, Model, Session};

const ROUNDS: usize = 41;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [path, shape] = &arguments[..] else {
        return Err("give a model and the shape of its input".into());
    };
    let sizes: Vec<i64> = shape.split('x').map(str::parse).collect::<Result<_, _>>()?;
    let inputs = [Tensor::f_randn(sizes, (Kind::Float, Device::Cpu))?];
    let (module, model) = (CModule::load(path)?, Model::load(path, Device::Cpu)?);
    let mut session =
        Session::builder(&model, &"{}".parse()?).example(Dataset::example([shape])?).build()?;

    let (_guard, mut ratios) = (tch::no_grad_guard(), Vec::new());
    for _ in 0..ROUNDS {
        let start = Instant::now();
        drop(module.forward_ts(&inputs)?);
        let theirs = start.elapsed();
        drop(session.forward_ts(&inputs, Mode::Eval)?);
        ratios.push((start.elapsed() - theirs).div_duration_f64(theirs));
    }
    ratios.sort_by(f64::total_cmp);
    println!("{:.2}", ratios[ROUNDS / 2]);
    Ok(())
}
