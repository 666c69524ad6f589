//! How a weight is held in memory, and how it lies in a file.

mod encoding;
mod fragment;
mod grid;
mod packing;
mod quantized;
mod tensors;
mod tokens;

pub(crate) use encoding::{CustomForm, Encoding, ScaledWeight};
pub use fragment::Fragment;
pub(crate) use fragment::{ListedFragment, Term};
pub(crate) use grid::{Grid, in_groups};
pub(crate) use packing::{Packer, cost};
pub(crate) use quantized::Quantized;
pub(crate) use tensors::{
    TensorIdentity, along, byte_size, fresh_copy, is_finite, memory_order, select, straight_through,
};
pub(crate) use tokens::{LEAST_TOKEN_SCALE, TokenCodes};
