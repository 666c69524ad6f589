//! Convolutions and products of 16-bit tensors, and what the integer kernels share with them.

use crate::error::Result;
use crate::graph::{Node, Operand, OutPort, Patch};
use crate::libtorch::{Literal, Type};

pub(super) fn cast(patch: &mut Patch, tensor: Operand, kind: tch::Kind) -> Result<Operand> {
    patch.call("aten::to.dtype", [tensor, Literal::of_kind(kind).into()])
}

/// Adds the same call as `node`, on other inputs.
pub(super) fn copy(patch: &mut Patch, node: &Node, inputs: Vec<Operand>) -> Operand {
    let types = node.outputs.iter().map(|output| output.ty.clone()).collect();
    let call = Node { name: node.name.clone(), ..Node::new(node.op.clone(), inputs, types) };
    OutPort::first(patch.add(call)).into()
}

/// Calls `node` on `inputs`, of which those at `floats` are of `kind`. A GPU sums their products in
/// `float32` by itself. A CPU gets them in that type, as it is up to 30 times slower otherwise.
pub(super) fn on_any_device(
    patch: &mut Patch,
    node: &Node,
    inputs: Vec<Operand>,
    floats: &[usize],
    kind: tch::Kind,
) -> Result<Operand> {
    let is_on_gpu = patch.call("prim::is_cuda", [inputs[0].clone()])?;
    let on_cpu = |patch: &mut Patch| {
        let mut wide = inputs.clone();
        for &index in floats {
            wide[index] = cast(patch, inputs[index].clone(), tch::Kind::Float)?;
        }
        let result = copy(patch, node, wide);
        cast(patch, result, kind)
    };
    patch.branch(is_on_gpu, |patch| Ok(copy(patch, node, inputs.clone())), on_cpu)
}

/// `rows`, with rows of zeros after them if they are fewer than `least`.
pub(super) fn with_least_rows(patch: &mut Patch, rows: Operand, least: i64) -> Result<Operand> {
    let count = patch.call("aten::size.int", [rows.clone(), 0.into()])?;
    let is_short = patch.call("aten::lt.int", [count.clone(), least.into()])?;
    let pad = |patch: &mut Patch| {
        let missing = patch.call("aten::sub.int", [least.into(), count])?;
        let ends = patch.list(Type::Int, vec![0.into(), 0.into(), 0.into(), missing])?;
        patch.call("aten::constant_pad_nd", [rows.clone(), ends])
    };
    patch.branch(is_short, pad, |_| Ok(rows.clone()))
}

/// As many of `padded`'s first rows as `rows` has.
pub(super) fn without_padding(
    patch: &mut Patch,
    padded: Operand,
    rows: Operand,
) -> Result<Operand> {
    let count = patch.call("aten::size.int", [rows, 0.into()])?;
    patch.call("aten::narrow", [padded, 0.into(), 0.into(), count])
}
