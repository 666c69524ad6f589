//! The embedded model and its data.

use std::path::{Path, PathBuf};
use tchpress::tch::Tensor;

pub fn asset(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("assets/fashion-mnist").join(name)
}

/// `x` or `labels` of the validation samples.
pub fn validation(name: &str) -> Tensor {
    let tensors = Tensor::read_safetensors(asset("validation.safetensors")).unwrap();
    tensors.into_iter().find(|(key, _)| key == name).unwrap().1
}
