//! On ARM, oneDNN's matrix product is a plain loop if it writes codes. So there it writes floats, and
//! other operators round those.

use super::codes::{Coding, codes_from_steps};
use super::epilogue::Epilogue;
use crate::error::{Error, Result};
use crate::graph::{Node, Operand, OutPort, Patch};
use crate::libtorch::Literal;

pub(super) const IS_ARM: &str = "mkldnn::_is_mkldnn_acl_supported";
/// A smaller layer is not worth a branch, which takes time and memory to load on any CPU.
const LEAST_WEIGHTS: i64 = 1 << 13;

pub(super) fn needs_own_form(product: &Node, weights: i64) -> bool {
    product.argument("output_dtype") == Some(&Operand::NONE) && weights >= LEAST_WEIGHTS
}

/// Adds `product`, a linear kernel with this many `weights`, with a form for ARM if it needs one.
pub(super) fn add_product(patch: &mut Patch, product: &Node, weights: i64) -> Result<Operand> {
    let as_it_is = |patch: &mut Patch| Ok(OutPort::first(patch.add(product.clone())).into());
    if !needs_own_form(product, weights) {
        return as_it_is(patch);
    }
    let is_arm = patch.call(IS_ARM, [])?;
    patch.branch(is_arm, |patch| by_way_of_floats(patch, product), as_it_is)
}

fn by_way_of_floats(patch: &mut Patch, product: &Node) -> Result<Operand> {
    let scale = product.literal("output_scale").and_then(Literal::as_number);
    let zero_point = product.literal("output_zero_point").and_then(Literal::as_int);
    let (scale, zero_point) =
        scale.zip(zero_point).ok_or_else(|| Error::internal("a kernel's output has no scale"))?;
    let mut inputs = product.inputs.clone();
    let at = product.op.require_position("output_scale")?;
    inputs.splice(at..at + 3, Epilogue::new(None, None).output());
    let values = patch.call(product.op.full_name(), inputs)?;
    let steps = patch.call("aten::div_.Scalar", [values, scale.into()])?;
    codes_from_steps(patch, steps, Coding { scale, zero_point, max_code: u8::MAX.into() })
}
