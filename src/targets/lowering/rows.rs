//! Kernels take matrices, and a linear layer takes tensors of any rank.

use crate::error::Result;
use crate::graph::{Node, Operand, OutPort, Patch};
use crate::libtorch::Type;

/// A matrix with a row for each token of `input`.
pub(crate) fn as_rows(patch: &mut Patch, input: Operand) -> Result<Operand> {
    let width = patch.call("aten::size.int", [input.clone(), (-1).into()])?;
    let shape = patch.list(Type::Int, vec![(-1).into(), width])?;
    patch.call("aten::reshape", [input, shape])
}

/// The number of rows in `input`, which has this `width`.
pub(crate) fn count(patch: &mut Patch, input: Operand, width: i64) -> Result<Operand> {
    let elements = patch.call("aten::numel", [input])?;
    patch.call("aten::floordiv.int", [elements, width.into()])
}

/// Whether `input`, which has this `width`, has from one to `most` rows.
pub(crate) fn are_few(patch: &mut Patch, input: Operand, width: i64, most: i64) -> Result<Operand> {
    let elements = patch.call("aten::numel", [input])?;
    if most == 1 {
        return patch.call("aten::eq.int", [elements, width.into()]);
    }
    let has_some = patch.call("aten::gt.int", [elements.clone(), 0.into()])?;
    let has_few = patch.call("aten::le.int", [elements, (most * width).into()])?;
    patch.call("aten::__and__.bool", [has_some, has_few])
}

/// `rows` with the axes that `input` has before its last, and then the list of sizes `last`.
pub(crate) fn shaped_like(
    patch: &mut Patch,
    rows: Operand,
    input: Operand,
    last: Operand,
) -> Result<Operand> {
    let all = sizes(patch, "aten::size", vec![input])?;
    let leading = sizes(patch, "aten::slice.t", vec![all, 0.into(), (-1).into()])?;
    let shape = sizes(patch, "aten::add.t", vec![leading, last])?;
    patch.call("aten::reshape", [rows, shape])
}

/// A call that gives a list of sizes.
pub(crate) fn sizes(patch: &mut Patch, op: &str, inputs: Vec<Operand>) -> Result<Operand> {
    let call = Node { outputs: vec![Type::list(Type::Int).into()], ..Node::call(op, inputs)? };
    Ok(OutPort::first(patch.add(call)).into())
}
