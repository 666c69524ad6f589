//! libtorch's CUDA half, and its settings.

use super::{Value, ffi};
use crate::error::{Error, Result};
use std::sync::{Mutex, MutexGuard, PoisonError};
use tch::Device;

/// Loads libtorch's CUDA half. Nothing if it has none.
pub(crate) fn cuda_devices() -> Option<i64> {
    // SAFETY: takes no arguments and only calls dlopen.
    unsafe { ffi::tp_load_cuda() }.then(tch::Cuda::device_count)
}

/// For a program that calls [`cuda_devices`] before anything else if it wants CUDA. Any other has
/// CUDA loaded as soon as libtorch asks for it, which takes time and memory.
pub(crate) fn load_cuda_only_on_request() {
    // SAFETY: takes no arguments and only sets a flag.
    unsafe { ffi::tp_load_cuda_only_on_request() }
}

/// Makes sure that `device` can be used.
pub(crate) fn require_device(device: Device) -> Result<()> {
    let Device::Cuda(index) = device else { return Ok(()) };
    let count = cuda_devices().unwrap_or(0);
    if (index as i64) < count {
        return Ok(());
    }
    let other = if count > 0 { "`cuda`, which is the first, or " } else { "" };
    Err(Error::Torch(format!(
        "device cuda:{index} is not available: libtorch sees {count} CUDA devices; use {other}the CPU"
    )))
}

/// For as long as one lives, GPUs keep all of `float32`'s bits. By default their convolutions round
/// to TF32, which has 10. The setting is the whole process's.
pub(crate) struct WithoutTf32(());

/// How many guards live, and whether cuDNN and cuBLAS used TF32 before the first.
fn guards() -> MutexGuard<'static, (usize, [bool; 2])> {
    static GUARDS: Mutex<(usize, [bool; 2])> = Mutex::new((0, [false; 2]));
    GUARDS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn allow_tf32(allowed: [bool; 2]) -> Result<[bool; 2]> {
    let [cudnn, cublas] =
        Value::tuple(allowed.map(Value::from)).send(ffi::tp_allow_tf32)?.fields()?;
    Ok([cudnn.bool()?, cublas.bool()?])
}

impl WithoutTf32 {
    /// Nothing unless `device` is a GPU.
    pub fn on(device: Device) -> Result<Option<Self>> {
        if !device.is_cuda() {
            return Ok(None);
        }
        let (count, before) = &mut *guards();
        if *count == 0 {
            *before = allow_tf32([false; 2])?;
        }
        *count += 1;
        Ok(Some(Self(())))
    }
}

impl Drop for WithoutTf32 {
    fn drop(&mut self) {
        let (count, before) = &mut *guards();
        *count -= 1;
        if *count == 0 {
            drop(allow_tf32(*before));
        }
    }
}
