//! Offers the crate's 1x1 and depthwise convolutions beside oneDNN's.
//!
//! oneDNN sets its kernel up anew at each call, and is then the faster. So the file has both, and
//! chooses by the size of the input.

use crate::error::Result;
use crate::graph::{Graph, Node, NodeId, Operand, OutPort, Patch};
use crate::libtorch::Literal;
use crate::targets::cpu::CONVOLUTION;

/// Up to this many multiply-adds, the crate's kernels were the faster on an Ice Lake.
const MOST_POINTWISE_WORK: i64 = 1 << 25;
const MOST_DEPTHWISE_WORK: i64 = 700_000;
/// Their scaling of each sum is the slower, and they compute 64 filters at a time.
const MOST_POINTWISE_SUMS: i64 = 160_000;
const FILTER_MULTIPLE: i64 = 64;
const DEPTHWISE_MULTIPLE: i64 = 16;
const MOST_TAPS: i64 = 512;

pub(super) fn offer_own(graph: &mut Graph) -> Result<()> {
    for id in graph.nodes() {
        if let Some(own) = OwnKernel::beside(graph, id) {
            graph.apply(own.patch(graph)?)?;
        }
    }
    Ok(())
}

struct OwnKernel<'a> {
    id: NodeId,
    /// oneDNN's.
    node: &'a Node,
    codes: Operand,
    is_depthwise: bool,
    /// The most elements in an input that it is used for.
    most_elements: i64,
}

impl<'a> OwnKernel<'a> {
    fn beside(graph: &'a Graph, id: NodeId) -> Option<Self> {
        let node = graph.node(id);
        (node.op.name() == CONVOLUTION).then_some(())?;
        let packing = graph.node(node.argument("qw")?.value()?.node);
        let codes = packing.inputs[0].clone();
        let &[filters, inputs, height, width] = &graph.shape(&codes)?[..] else { return None };
        let sizes = |name| node.literal(name).and_then(Literal::as_ints);
        let groups = node.literal("groups")?.as_int()?;
        // With an activation left over, the output's scale is not in the weights'.
        let activation = node.literal("attr").or(node.literal("unary_attr"))?.as_str()?;
        (activation == "none" && sizes("dilation")? == [1, 1]).then_some(())?;
        let stride = sizes("stride")?;
        let is_pointwise =
            [groups, height, width] == [1; 3] && stride == [1, 1] && sizes("padding")? == [0, 0];
        let is_depthwise = [groups, inputs] == [filters, 1]
            && filters % DEPTHWISE_MULTIPLE == 0
            && height * width <= MOST_TAPS
            && node.argument("qaccum").is_none();
        let most_elements = match (is_pointwise, is_depthwise) {
            (true, _) if inputs <= super::linear::MOST_INPUTS => {
                let computed = (filters + FILTER_MULTIPLE - 1) / FILTER_MULTIPLE * FILTER_MULTIPLE;
                (MOST_POINTWISE_SUMS * inputs).min(MOST_POINTWISE_WORK) / computed
            }
            (_, true) => MOST_DEPTHWISE_WORK * stride[0] * stride[1] / (height * width),
            _ => return None,
        };
        // A second packing is not worth its memory if even one sample is too large.
        let sample: i64 = packing.inputs.last()?.literal()?.as_ints()?.iter().product();
        (sample <= most_elements).then_some(Self { id, node, codes, is_depthwise, most_elements })
    }

    fn patch(&self, graph: &Graph) -> Result<Patch> {
        let argument = |name| self.node.argument(name).cloned().unwrap_or(Operand::NONE);
        let mut patch = Patch::before(graph, self.id);
        let input = self.node.inputs[0].clone();
        let gives_codes = (argument("output_dtype") == Operand::NONE).into();
        let (pack, op, settings) = if self.is_depthwise {
            (
                "tchpress::pack_depthwise_v1",
                "tchpress::conv_depthwise_v1",
                [argument("stride"), argument("padding")],
            )
        } else {
            let scale = self.node.argument("accum_scale").cloned().unwrap_or(0.0.into());
            (
                "tchpress::pack_pointwise_v1",
                "tchpress::conv_pointwise_v1",
                [argument("qaccum"), scale],
            )
        };
        let packed = patch
            .call_at_load(pack, [self.codes.clone(), argument("w_scale"), argument("bias")])?;
        let elements = patch.call("aten::numel", [input.clone()])?;
        let is_small = patch.call("aten::le.int", [elements, self.most_elements.into()])?;
        let result = patch.branch(
            is_small,
            |patch| patch.call(op, [vec![input, packed, gives_codes], settings.to_vec()].concat()),
            |patch| Ok(OutPort::first(patch.add(self.node.clone())).into()),
        )?;
        patch.replace(OutPort::first(self.id), result);
        patch.remove(self.id);
        Ok(patch)
    }
}
