//! Kernels for the few rows of a step of decoding. The file chooses at each call, as a prefill has
//! many rows, for which others are faster.

use super::byte_table::ByteTable;
use super::codes::{FLOAT32, INT32};
use crate::error::Result;
use crate::graph::{Graph, Layer, Node, Operand, OutPort, Patch};
use crate::libtorch::Literal;
use crate::targets::lowering::{IntegerOperands, NibbleWeight, Probe, rows};

pub(super) const NIBBLE_PRODUCT: &str = "aten::_weight_int4pack_mm_for_cpu";
const NIBBLE_TILE: i64 = 16;
/// With more rows than these, expanding the weight is the faster.
const MOST_NIBBLE_ROWS: i64 = 48;
const MOST_BYTE_ROWS: i64 = 8;

/// A layer with an 8-bit weight and a float input.
pub(super) fn byte_layer(graph: &Graph, patch: &mut Patch, layer: &Layer) -> Result<Operand> {
    let input = graph.operand(layer.input());
    let weight = IntegerOperands::add(graph, patch, layer.weight)?;
    let table = ByteTable::new(patch, weight.codes.clone(), [layer.shape[0], layer.shape[1]])?;
    let is_few = rows::are_few(patch, input.clone(), layer.shape[1], MOST_BYTE_ROWS)?;
    let sums = patch.branch(
        is_few,
        |patch| table.multiply(patch, input.clone(), MOST_BYTE_ROWS),
        |patch| table.expand_and_multiply(patch, input.clone()),
    )?;
    let scales = weight.scale_per_channel(patch, layer.filters())?;
    match layer.bias {
        Some(bias) => patch.call("aten::addcmul", [bias.into(), sums, scales]),
        None => patch.call("aten::mul.Tensor", [sums, scales]),
    }
}

/// A layer with groups of up to 4 bits, or what `expanded` adds if the kernel does not take it. That
/// kernel's input and output are `bfloat16`; with floats it is slower than no kernel.
pub(super) fn nibble_layer(
    graph: &Graph,
    patch: &mut Patch,
    layer: &Layer,
    expanded: impl FnOnce(&mut Patch) -> Result<Operand>,
) -> Result<Operand> {
    let Some(weight) = NibbleWeight::of(graph, layer, NIBBLE_TILE) else { return expanded(patch) };
    let input = graph.operand(layer.input());
    let codes = patch.constant(&weight.quantized.codes);
    let codes = patch.call_at_load("aten::reshape", [codes, vec![-1, weight.columns].into()])?;
    let codes = patch.call_at_load("aten::to.dtype", [codes, INT32.into()])?;
    let packed =
        patch.call_at_load("aten::_convert_weight_to_int4pack_for_cpu", [codes, 1.into()])?;
    let grid = weight.scales_and_offsets(patch)?;
    let multiply = |patch: &mut Patch| {
        let narrow = Literal::of_kind(tch::Kind::BFloat16).into();
        let rows = patch.call("aten::to.dtype", [input.clone(), narrow])?;
        let operands = [weight.rows(patch, rows)?, packed, weight.group_size.into(), grid];
        let sums = patch.call_as(graph.node(layer.node).name.clone(), NIBBLE_PRODUCT, operands)?;
        let mut sums = patch.call("aten::to.dtype", [sums, FLOAT32.into()])?;
        if let Some(bias) = layer.bias {
            sums = patch.call("aten::add_.Tensor", [sums, bias.into()])?;
        }
        rows::shaped_like(patch, sums, input.clone(), vec![layer.filters()].into())
    };
    let is_few = rows::are_few(patch, input.clone(), layer.shape[1], MOST_NIBBLE_ROWS)?;
    let result = patch.branch(is_few, multiply, expanded)?;
    Probe::result_of(layer.node, 0.0).add(patch, result.clone())?;
    Ok(result)
}

/// Has one row take a [`ByteTable`] instead of this integer `kernel`, whose `codes` have this `shape`.
/// `many` adds the kernel for the input that it is given.
pub(super) fn integer_layer(
    graph: &Graph,
    patch: &mut Patch,
    kernel: &Node,
    (codes, shape): (Operand, [i64; 2]),
    many: impl FnOnce(&mut Patch, &Node) -> Result<Operand>,
) -> Result<Operand> {
    let activation = match kernel.literal("post_op_name").and_then(Literal::as_str) {
        _ if kernel.argument("output_dtype") == Some(&Operand::NONE) => return many(patch, kernel),
        Some("none") => None,
        Some("relu") => Some(("aten::relu_", None)),
        Some("swish") => Some(("aten::silu_", None)),
        Some("gelu") => Some(("aten::gelu_", kernel.argument("post_op_algorithm").cloned())),
        _ => return many(patch, kernel),
    };
    let table = ByteTable::new(patch, codes, shape)?;
    // The casts to codes move into the other branch, as the table takes floats.
    let casts: Vec<&Node> = std::iter::successors(Some(kernel), |node| {
        let source = graph.node(node.inputs[0].value()?.node);
        (source.op.full_name() == "aten::to.dtype").then_some(source)
    })
    .collect();
    let uncast = casts[casts.len() - 1].inputs[0].clone();
    let one = |patch: &mut Patch| {
        let floats = match casts.len() {
            1 => patch.call("aten::to.dtype", [uncast.clone(), FLOAT32.into()])?,
            _ => patch.call("aten::floor", [uncast.clone()])?,
        };
        let sums = table.multiply(patch, floats, 1)?;
        let operands = [kernel.inputs[6].clone(), sums, kernel.inputs[4].clone()];
        let values = patch.call("aten::addcmul", operands)?;
        activation.map_or(Ok(values.clone()), |(op, form)| {
            patch.call(op, [values].into_iter().chain(form).collect::<Vec<_>>())
        })
    };
    let others = |patch: &mut Patch| {
        let mut kernel = kernel.clone();
        kernel.inputs[0] = casts[1..].iter().rev().fold(uncast.clone(), |input, cast| {
            let mut copy = Node { name: String::new(), ..Node::clone(cast) };
            copy.inputs[0] = input;
            OutPort::first(patch.add(copy)).into()
        });
        many(patch, &kernel)
    };
    let is_one = rows::are_few(patch, uncast.clone(), shape[1], 1)?;
    patch.branch(is_one, one, others)
}
