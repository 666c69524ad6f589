//! Runs large linear kernels as 1x1 convolutions on the CPUs where that is faster.
//!
//! Without AVX-512, oneDNN's matrix product repacks its weight on every call, and its convolution does
//! not. With it, the product stays packed for any number of rows, and the convolution does not. So the
//! file has both, and asks the CPU. ARM's take the product. A step of decoding has one more choice, in
//! `few_rows`.

use super::arm::{self, IS_ARM};
use super::epilogue::Epilogue;
use super::few_rows;
use crate::error::{Error, Result};
use crate::graph::{Graph, Node, Operand, OutPort, Patch};
use crate::libtorch::Literal;
use crate::targets::lowering::{LoweringOptions, rows};

/// Below this many inputs, the reshaping costs as much as is gained.
const LEAST_INPUTS: i64 = 384;
const HAS_AVX512: &str = "mkldnn::_is_mkldnn_bf16_supported";

pub(super) fn offer_kernels(graph: &mut Graph, options: &LoweringOptions) -> Result<()> {
    for id in graph.nodes() {
        let node = graph.node(id);
        if node.op.full_name() != "onednn::qlinear_pointwise" {
            continue;
        }
        let is_matrix = graph.shape(&node.inputs[0]).is_some_and(|shape| shape.len() == 2);
        let packing =
            node.argument("qw").and_then(Operand::value).map(|port| graph.node(port.node));
        let Some([codes, Operand::Literal(Literal::Ints(shape))]) =
            packing.map(|packing| &packing.inputs[..])
        else {
            continue;
        };
        // A convolution has no GELU, and codes cannot get one afterwards.
        let is_possible = !has_gelu(node) || node.argument("output_dtype") != Some(&Operand::NONE);
        let weights = graph.shape(codes).map_or(i64::MAX, |shape| shape.iter().product());
        let may_convolve = is_possible && shape[0] > 1 && shape[1] >= LEAST_INPUTS;
        let for_many_rows = |patch: &mut Patch, node: &Node| {
            let result = match may_convolve {
                true => branch(patch, node, codes.clone(), [shape[0], shape[1]], weights)?,
                false => arm::add_product(patch, node, weights)?,
            };
            // The kernel gives a matrix for an empty input of any rank.
            shape_like_input(patch, node, result)
        };
        let mut patch = Patch::before(graph, id);
        let result = match filters(graph, codes) {
            Some(filters) if options.takes_steps(graph, graph.body_of(id)) => {
                let weight = (codes.clone(), [filters, shape[1]]);
                few_rows::integer_layer(graph, &mut patch, node, weight, for_many_rows)?
            }
            _ if may_convolve || !is_matrix || arm::needs_own_form(node, weights) => {
                for_many_rows(&mut patch, node)?
            }
            _ => continue,
        };
        patch.replace(OutPort::first(id), result);
        graph.apply(patch)?;
    }
    Ok(())
}

/// Of one weight's `codes`, or of several that are joined on loading.
fn filters(graph: &Graph, codes: &Operand) -> Option<i64> {
    let parts = match codes.value() {
        Some(joined) => graph.list_items(&graph.node(joined.node).inputs[0])?,
        None => vec![codes.clone()],
    };
    parts.iter().map(|part| graph.shape(part)?.first().copied()).sum()
}

fn shape_like_input(patch: &mut Patch, product: &Node, result: Operand) -> Result<Operand> {
    let filters = rows::sizes(patch, "aten::size", vec![product.inputs[4].clone()])?;
    rows::shaped_like(patch, result, product.inputs[0].clone(), filters)
}

fn has_gelu(kernel: &Node) -> bool {
    kernel.argument("post_op_name") == Some(&"gelu".into())
}

fn branch(
    patch: &mut Patch,
    kernel: &Node,
    codes: Operand,
    [rows, width]: [i64; 2],
    weights: i64,
) -> Result<Operand> {
    let mut product = kernel.clone();
    let either = [patch.call_at_load(HAS_AVX512, [])?, patch.call_at_load(IS_ARM, [])?];
    let takes_product = patch.call_at_load("aten::__or__.bool", either)?;
    let takes_convolution = patch.call_at_load("aten::__not__", [takes_product.clone()])?;
    let filters = patch.call_at_load("aten::size.int", [codes.clone(), 0.into()])?;
    // The branch that never runs packs a single filter.
    let mut part = |all: &Operand, is_used: &Operand| {
        let is_used = patch.call_at_load("aten::Int.bool", [is_used.clone()])?;
        let count = patch.call_at_load("aten::mul.int", [filters.clone(), is_used])?;
        let count = patch.call_at_load("prim::max.int", [count, 1.into()])?;
        patch.call_at_load("aten::narrow", [all.clone(), 0.into(), 0.into(), count])
    };
    let matrix = part(&codes, &takes_product)?;
    let kernel = part(&codes, &takes_convolution)?;
    let scales = part(&product.inputs[4], &takes_convolution)?;
    product.inputs[3] =
        patch.call_at_load("onednn::qlinear_prepack", [matrix, vec![rows, width].into()])?;
    let kernel = patch.call_at_load("aten::reshape", [kernel, vec![-1, width, 1, 1].into()])?;
    let settings = [
        vec![kernel, scales, 1.0.into(), 0.into()],
        geometry(),
        vec![vec![1, width, rows, 1].into()],
    ];
    let packed = patch.call_at_load("onednn::qconv_prepack", settings.concat())?;

    let either = [patch.call(HAS_AVX512, [])?, patch.call(IS_ARM, [])?];
    let takes_product = patch.call("aten::__or__.bool", either)?;
    patch.branch(
        takes_product,
        |patch| arm::add_product(patch, &product, weights),
        |patch| convolve(patch, &product, packed, width),
    )
}

fn geometry() -> Vec<Operand> {
    vec![vec![1, 1].into(), vec![0, 0].into(), vec![1, 1].into(), 1.into()]
}

/// The rows become a column of pixels, which in the channels-last layout is the same memory.
fn convolve(patch: &mut Patch, product: &Node, packed: Operand, width: i64) -> Result<Operand> {
    let [input, _, _, _, scales, zero_points, bias, output @ .., name, numbers, algorithm] =
        &product.inputs[..]
    else {
        return Err(Error::internal("a linear kernel has too few inputs"));
    };
    let activation = if has_gelu(product) {
        Epilogue::new(None, None).post_operation()
    } else {
        [name, numbers, algorithm].map(Operand::clone)
    };
    let pixels = patch.call("aten::reshape", vec![input.clone(), vec![1, -1, 1, width].into()])?;
    let image = patch.call("aten::permute", vec![pixels, vec![0, 3, 1, 2].into()])?;
    let inputs = vec![
        image,
        1.0.into(),
        0.into(),
        packed,
        scales.clone(),
        zero_points.clone(),
        bias.clone(),
    ];
    let mut result = patch.call(
        super::CONVOLUTION,
        [inputs, geometry(), output.to_vec(), activation.to_vec()].concat(),
    )?;
    if has_gelu(product) {
        result = patch.call("aten::gelu_", vec![result, algorithm.clone()])?;
    }
    patch.call("aten::permute", vec![result, vec![0, 2, 3, 1].into()])
}
