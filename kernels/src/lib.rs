#![cfg_attr(feature = "libtorch", doc = include_str!("../README.md"))]
#![cfg_attr(not(feature = "libtorch"), allow(dead_code))]
#![deny(unsafe_code, missing_docs)]
//! Kernels for linear layers, convolutions and attention.

mod activation;
mod attention;
mod convolution;
mod depthwise;
mod int8;
mod integer_product;
#[cfg(feature = "libtorch")]
mod libtorch;
#[cfg(test)]
mod tests;
mod threads;
mod token_steps;
mod tokens;
mod weight_only;

/// Makes the `tchpress::` operators known to libtorch. Call it before loading a `native` export.
/// Further calls do nothing.
#[cfg(feature = "libtorch")]
pub fn register() {
    libtorch::register();
}

/// The error is a message for the user.
type Result<T> = std::result::Result<T, String>;

fn ensure(holds: bool, fault: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(fault.to_owned()) }
}

/// The input, the output and any residual must hold the same number of whole rows.
fn require_rows(
    input: usize,
    inputs: usize,
    output: usize,
    filters: usize,
    residual: Option<usize>,
) -> Result<()> {
    let fits = input.is_multiple_of(inputs)
        && output == input / inputs * filters
        && residual.is_none_or(|residual| residual == output);
    ensure(fits, "the input does not fit the weight")
}

/// Compiles a function for each width of vector, and picks the widest that the CPU has.
macro_rules! vectorized {
    ($function:item) => {
        #[multiversion::multiversion(targets(
            "x86_64+avx512f+avx512bw+avx512dq+avx512vl+fma",
            "x86_64+avx2+fma"
        ))]
        $function
    };
}
use vectorized;
