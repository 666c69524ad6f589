//! The C interface between `operators.cpp` and the kernels.
//!
//! The C++ checks types and devices, and hands over contiguous memory with its length. The kernels
//! check those lengths. A function that fails returns false or 0, and leaves its message in
//! `tk_last_error`.
#![allow(unsafe_code)]

mod layers;
mod threads;

pub use threads::parallel_for;

use crate::Result;
use crate::activation::{Activation, Epilogue};
use crate::attention::{Attention, Heads, Sizes};
use crate::convolution::{Pointwise, Residual};
use crate::depthwise::{Depthwise, Geometry};
use crate::int8::Int8Linear;
use crate::token_steps;
use crate::weight_only::{Groups, Int4Linear, Int8WeightLinear};
use layers::Layer;
use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};
// It links libtorch.
use torch_sys as _;

const OTHER_KERNEL: &str = "the weight was packed for another operator";

unsafe extern "C" {
    safe fn tk_register_operators();
}

/// The shared library exports this, which keeps the C++ in it.
#[unsafe(export_name = "tchpress_kernels_register")]
pub extern "C" fn register() {
    tk_register_operators();
}

/// Memory that the caller lends for one call. It is null if the argument is absent.
#[repr(C)]
struct Span<T> {
    start: *mut T,
    length: usize,
}

impl<T> Span<T> {
    fn get(&self) -> &[T] {
        self.optional().unwrap_or_default()
    }

    fn optional(&self) -> Option<&[T]> {
        // SAFETY: only the C++ makes spans, from contiguous tensors that outlive the call.
        (!self.start.is_null())
            .then(|| unsafe { std::slice::from_raw_parts(self.start, self.length) })
    }

    fn get_mut(&mut self) -> &mut [T] {
        if self.start.is_null() {
            return &mut [];
        }
        // SAFETY: the same, and an output is a new tensor that nothing else has.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.length) }
    }
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// A panic must not unwind into C++.
fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Option<T> {
    let outcome = catch_unwind(AssertUnwindSafe(work));
    let outcome = outcome.unwrap_or_else(|_| Err("a kernel failed, which is a bug".to_owned()));
    outcome.map_err(|cause| LAST_ERROR.set(CString::new(cause).unwrap_or_default())).ok()
}

fn keep(pack: impl FnOnce() -> Result<Layer>) -> u64 {
    guarded(pack).map_or(0, layers::keep)
}

fn run(key: u64, work: impl FnOnce(&Layer) -> Result<()>) -> bool {
    guarded(|| work(&*layers::find(key)?)).is_some()
}

#[unsafe(no_mangle)]
extern "C" fn tk_last_error() -> *const c_char {
    LAST_ERROR.with_borrow(|message| message.as_ptr())
}

#[unsafe(no_mangle)]
extern "C" fn tk_release(key: u64) {
    layers::release(key);
}

#[unsafe(no_mangle)]
extern "C" fn tk_pack_int8(
    codes: Span<i8>,
    scales: Span<f32>,
    bias: Span<f32>,
    input_factors: Span<f32>,
) -> u64 {
    keep(|| {
        Int8Linear::pack(codes.get(), scales.get(), bias.get(), input_factors.optional())
            .map(Layer::Int8)
    })
}

#[unsafe(no_mangle)]
extern "C" fn tk_pack_int8_weights(codes: Span<i8>, scales: Span<f32>, bias: Span<f32>) -> u64 {
    keep(|| Int8WeightLinear::pack(codes.get(), scales.get(), bias.get()).map(Layer::Int8Weights))
}

#[unsafe(no_mangle)]
extern "C" fn tk_pack_int4(
    codes: Span<u8>,
    scales: Span<f32>,
    zero_points: Span<u8>,
    bias: Span<f32>,
    inputs: usize,
) -> u64 {
    let weight =
        Groups { codes: codes.get(), scales: scales.get(), zero_points: zero_points.get(), inputs };
    keep(|| Int4Linear::pack(&weight, bias.get()).map(Layer::Int4))
}

#[unsafe(no_mangle)]
extern "C" fn tk_pack_pointwise(codes: Span<i8>, scales: Span<f32>, bias: Span<f32>) -> u64 {
    keep(|| Pointwise::pack(codes.get(), scales.get(), bias.get()).map(Layer::Pointwise))
}

#[unsafe(no_mangle)]
extern "C" fn tk_pack_depthwise(
    codes: Span<i8>,
    size: &[usize; 2],
    scales: Span<f32>,
    bias: Span<f32>,
) -> u64 {
    keep(|| Depthwise::pack(codes.get(), *size, scales.get(), bias.get()).map(Layer::Depthwise))
}

/// `max_code` is that of the input's codes, or 0 for a layer that takes floats.
#[unsafe(no_mangle)]
extern "C" fn tk_linear(
    key: u64,
    input: Span<f32>,
    max_code: u8,
    activation: Span<u8>,
    residual: Span<f32>,
    mut output: Span<f32>,
) -> bool {
    run(key, |layer| {
        let activation = Activation::named(&String::from_utf8_lossy(activation.get()))?;
        let epilogue = Epilogue { activation, residual: residual.optional() };
        match (layer, max_code) {
            (Layer::Int8(layer), 1..) => {
                layer.run(input.get(), max_code, epilogue, output.get_mut())
            }
            (Layer::Int8Weights(layer), 0) => layer.run(input.get(), epilogue, output.get_mut()),
            (Layer::Int4(layer), 0) => layer.run(input.get(), epilogue, output.get_mut()),
            _ => Err(OTHER_KERNEL.to_owned()),
        }
    })
}

/// One of its two spans is absent.
#[repr(C)]
struct Output {
    codes: Span<u8>,
    floats: Span<f32>,
}

#[unsafe(no_mangle)]
extern "C" fn tk_pointwise(
    key: u64,
    input: Span<u8>,
    residual: Span<u8>,
    scale: f32,
    output: &mut Output,
) -> bool {
    let residual = residual.optional().map(|codes| Residual { codes, scale });
    run(key, |layer| match (layer, output.codes.start.is_null()) {
        (Layer::Pointwise(layer), false) => {
            layer.run(input.get(), residual, output.codes.get_mut())
        }
        (Layer::Pointwise(layer), true) => {
            layer.run(input.get(), residual, output.floats.get_mut())
        }
        _ => Err(OTHER_KERNEL.to_owned()),
    })
}

#[unsafe(no_mangle)]
extern "C" fn tk_depthwise(
    key: u64,
    input: Span<u8>,
    &[size, stride, padding]: &[[usize; 2]; 3],
    output: &mut Output,
) -> bool {
    let geometry = Geometry { input: size, stride, padding };
    run(key, |layer| match (layer, output.codes.start.is_null()) {
        (Layer::Depthwise(layer), false) => {
            layer.run(input.get(), geometry, output.codes.get_mut())
        }
        (Layer::Depthwise(layer), true) => {
            layer.run(input.get(), geometry, output.floats.get_mut())
        }
        _ => Err(OTHER_KERNEL.to_owned()),
    })
}

#[repr(C)]
struct Strided {
    values: Span<f32>,
    strides: [usize; 3],
}

impl Strided {
    fn heads(&self) -> Heads<'_> {
        Heads { values: self.values.get(), strides: self.strides }
    }
}

#[unsafe(no_mangle)]
extern "C" fn tk_attention(
    [queries, keys, values, mask]: &[Strided; 4],
    &sizes: &Sizes,
    scale: f32,
    mut output: Span<f32>,
) -> bool {
    let mask = mask.values.optional().map(|_| mask.heads());
    let attention = Attention {
        queries: queries.heads(),
        keys: keys.heads(),
        values: values.heads(),
        mask,
        sizes,
        scale,
    };
    guarded(|| attention.run(output.get_mut())).is_some()
}

#[unsafe(no_mangle)]
extern "C" fn tk_rms_norm(
    input: Span<f32>,
    gain: Span<f32>,
    epsilon: f32,
    mut output: Span<f32>,
) -> bool {
    guarded(|| token_steps::rms_norm(input.get(), gain.get(), epsilon, output.get_mut())).is_some()
}

#[unsafe(no_mangle)]
extern "C" fn tk_rotate(inputs: &[Strided; 3], &sizes: &[usize; 3], mut output: Span<f32>) -> bool {
    let inputs = inputs.each_ref().map(Strided::heads);
    guarded(|| token_steps::rotate(inputs, sizes, output.get_mut())).is_some()
}
