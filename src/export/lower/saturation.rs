//! Asks this CPU's kernels whether they saturate.

use super::codes::FLOAT32;
use super::epilogue::Epilogue;
use crate::error::Result;
use crate::graph::Operand;
use crate::libtorch::Value;
use tch::{Device, Tensor};

/// Whether this CPU's kernels add the largest codes without saturating.
pub(in crate::export) fn sums_are_exact() -> Result<bool> {
    const WIDTH: i64 = 64;
    let call = |name: &str, inputs| crate::ops::Op::find(name)?.call(inputs);
    let filled = |shape: &[i64], value: i64, kind| {
        Tensor::f_full(shape, value, (kind, Device::Cpu)).map(|t| Value::from(&t))
    };
    let weight = filled(&[WIDTH, WIDTH], 127, tch::Kind::Int8)?;
    let mut inputs = vec![filled(&[WIDTH, WIDTH], 255, tch::Kind::Uint8)?, 1.0.into(), 0.into()];
    inputs.push(call("onednn::qlinear_prepack", vec![weight, Value::none()])?);
    inputs.extend([filled(&[WIDTH], 1, tch::Kind::Float)?, filled(&[WIDTH], 0, tch::Kind::Int64)?]);
    inputs.extend([Value::none(), 1.0.into(), 0.into(), FLOAT32.into()]);
    for setting in Epilogue::new(None, None).post_operation().iter().filter_map(Operand::literal) {
        inputs.push(setting.to_value()?);
    }
    let sums = call("onednn::qlinear_pointwise", inputs)?.tensor()?;
    Ok(sums.f_min()?.f_int64_value(&[])? == WIDTH * 255 * 127)
}
