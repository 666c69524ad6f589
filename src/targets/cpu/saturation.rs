//! Without VNNI, the kernels add pairs of products in 16 bits, and saturate with weight codes past 64.

use super::codes::FLOAT32;
use super::epilogue::Epilogue;
use super::is_onednn_kernel;
use crate::error::{Error, Result};
use crate::graph::{Graph, InPort, NodeId, Operand, OutPort, Patch};
use crate::libtorch::{Literal, Value};
use crate::targets::{CodeLimit, Overflow};
use tch::{Device, Tensor};

/// 2 * 255 * 63 still fits, and so does 2 * 127 * 128.
pub(crate) const CODE_LIMIT: CodeLimit =
    CodeLimit { largest: 63, harmless_input: 127, purpose: "CPUs without VNNI do not overflow" };

const ADVICE: &str = "set `overflow_fix` to `enable`, or score it on a CPU with VNNI";
const WARNING: &str = "this CPU has no VNNI, so the 8-bit weights \
    that `overflow_fix` allows overflow here: the file is right only on CPUs with VNNI";

/// `graph` with kernels that give here what they would with VNNI; nothing if they do already.
pub(super) fn avoid(graph: &Graph) -> Result<Option<Overflow>> {
    let mut kernels = graph.nodes();
    kernels.retain(|id| is_onednn_kernel(graph.node(*id)));
    if kernels.is_empty() || sums_are_exact()? {
        return Ok(None);
    }
    let mut exact = graph.clone();
    kernels.into_iter().try_for_each(|kernel| halve_codes(&mut exact, kernel))?;
    Ok(Some(Overflow { exact, warning: WARNING, advice: ADVICE }))
}

/// Has a kernel read each input channel twice, with half of the weight's code each time.
fn halve_codes(graph: &mut Graph, kernel: NodeId) -> Result<()> {
    let node = graph.node(kernel);
    let weight = InPort { node: kernel, index: node.op.require_position("qw")? };
    let packing = graph.operand(weight).value().map(|port| graph.node(port.node));
    let mut packing = packing.ok_or_else(|| Error::internal("a weight is not packed"))?.clone();
    let [codes, .., Operand::Literal(Literal::Ints(input_shape))] = &mut packing.inputs[..] else {
        return Err(Error::internal("a weight is packed for no input"));
    };
    let groups = node.literal("groups").and_then(Literal::as_int);
    // A filter that reads one channel has no pairs to add.
    if groups == Some(input_shape[1]) {
        return Ok(());
    }
    let mut patch = Patch::before(graph, kernel);
    let whole = patch.call_at_load("aten::unsqueeze", [codes.clone(), 2.into()])?;
    let half = patch.call_at_load("aten::floor_divide.Scalar", [whole.clone(), 2.into()])?;
    let rest = patch.call_at_load("aten::sub.Tensor", [whole, half.clone()])?;
    let pairs = patch.cat_at_load(vec![half, rest], 2)?;
    *codes = patch.call_at_load("aten::flatten.using_ints", [pairs, 1.into(), 2.into()])?;
    input_shape[1] *= 2;
    let packed = patch.add(packing);
    patch.set_input(weight, OutPort::first(packed).into());

    let channel_axis = if groups.is_some() { 1 } else { -1 };
    let inputs = [node.inputs[0].clone(), 2.into(), channel_axis.into()];
    let twice = patch.call("aten::repeat_interleave.self_int", inputs)?;
    patch.set_input(InPort::first(kernel), twice);
    graph.apply(patch)
}

/// Asks the kernels themselves, since oneDNN can be held to an older instruction set.
fn sums_are_exact() -> Result<bool> {
    const WIDTH: i64 = 64;
    let call = |name: &str, inputs| crate::ops::Op::find(name)?.call(inputs);
    let filled = |shape: &[i64], value: i64, kind| {
        Tensor::f_full(shape, value, (kind, Device::Cpu)).map(|t| Value::from(&t))
    };
    let weight = filled(&[WIDTH, WIDTH], 127, tch::Kind::Int8)?;
    let mut inputs = vec![filled(&[WIDTH, WIDTH], 255, tch::Kind::Uint8)?, 1.0.into(), 0.into()];
    inputs.push(call("onednn::qlinear_prepack", vec![weight, Value::none()])?);
    inputs.extend([filled(&[WIDTH], 1, tch::Kind::Float)?, filled(&[WIDTH], 0, tch::Kind::Int64)?]);
    inputs.extend([Value::none(), 1.0.into(), 0.into(), FLOAT32.into()]);
    for setting in Epilogue::new(None, None).post_operation().iter().filter_map(Operand::literal) {
        inputs.push(setting.to_value()?);
    }
    let sums = call("onednn::qlinear_pointwise", inputs)?.tensor()?;
    Ok(sums.f_min()?.f_int64_value(&[])? == WIDTH * 255 * 127)
}
