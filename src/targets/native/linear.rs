//! Turns linear layers with 8-bit or 4-bit weights, and the nodes after them, into one kernel each.

use crate::error::{Error, Result};
use crate::graph::{Graph, InPort, Layer, NodeId, Operand, OutPort, Patch, Purpose};
use crate::libtorch::{Literal, Type};
use crate::ops::{Activation, Kind};
use crate::runtime::InsertionPoint;
use crate::targets::lowering::{IntegerOperands, LoweringOptions, Probe, group_scales};

const INT8: &str = "tchpress::linear_int8_v1";
pub(super) const INT8_WEIGHTS: &str = "tchpress::linear_int8_weights_v1";
pub(super) const INT4: &str = "tchpress::linear_int4_v1";
/// The sums of more could overflow.
pub(super) const MOST_INPUTS: i64 = 1 << 16;

pub(super) fn use_kernels(graph: &mut Graph, options: &LoweringOptions) -> Result<()> {
    for id in graph.nodes() {
        let Some(layer) = graph.contains(id).then(|| graph.layer(id)).flatten() else { continue };
        if let Some(call) =
            KernelCall::find(graph, layer, options.takes_steps(graph, graph.body_of(id)))
        {
            graph.apply(call.patch(graph)?)?;
        }
    }
    match graph.nodes().into_iter().find(|id| graph.node(*id).rounds_tokens()) {
        Some(left) => Err(Error::internal(format!("no kernel takes {}", graph.node(left).label()))),
        None => Ok(()),
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Form {
    /// With the node that rounds its input by tokens.
    Int8(NodeId),
    /// These two take floats.
    Int8Weights,
    Int4,
}

struct KernelCall {
    layer: Layer,
    form: Form,
    /// Its method is called for each token, where expanding any weight would cost time.
    takes_steps: bool,
    activation: &'static str,
    residual: Option<Operand>,
    /// The last node that it takes over.
    last: NodeId,
}

impl KernelCall {
    fn find(graph: &Graph, layer: Layer, takes_steps: bool) -> Option<Self> {
        let weight = graph
            .weight(layer.weight)
            .encoding
            .as_quantized()
            .filter(|_| layer.kind == Kind::Linear)?;
        let form = if weight.grid.has_groups() {
            (weight.bits <= 4).then_some(Form::Int4)?
        } else {
            let quantizer = graph.operand(layer.input()).value()?.node;
            match graph.node(quantizer).rounds_tokens() {
                _ if weight.grid.scale.size()[1] != 1 => return None,
                true => Form::Int8(quantizer),
                false if graph.kind(quantizer) == Kind::FakeQuantize => return None,
                false if takes_steps || graph.weight(layer.weight).stays_packed => {
                    Form::Int8Weights
                }
                false => return None,
            }
        };
        let mut call =
            Self { last: layer.node, layer, form, takes_steps, activation: "none", residual: None };
        // The kernel runs where the last node did, and must still find its input unchanged.
        if graph.is_pinned(&call.input(graph)) {
            return Some(call);
        }
        if let Some((node, name)) = activation_after(graph, call.last) {
            (call.last, call.activation) = (node, name);
        }
        if let Some(other) = residual_after(graph, call.last) {
            (call.last, call.residual) = (other.node, Some(graph.operand(other).clone()));
        }
        Some(call)
    }

    fn input(&self, graph: &Graph) -> Operand {
        match self.form {
            Form::Int8(quantizer) => {
                graph.node(scaling_before(graph, quantizer).unwrap_or(quantizer)).inputs[0].clone()
            }
            Form::Int8Weights | Form::Int4 => graph.operand(self.layer.input()).clone(),
        }
    }

    fn is_bare(&self, graph: &Graph) -> bool {
        self.last == self.layer.node
            && !graph.output(self.layer.output()).pinned
            && !graph.is_pinned(&self.input(graph))
    }

    /// This layer and the later ones that can share its kernel, such as an attention's keys and values.
    fn layers(&self, graph: &Graph) -> Vec<Layer> {
        let input = graph.operand(self.layer.input()).value().filter(|_| self.is_bare(graph));
        let readers = input.into_iter().flat_map(|input| graph.readers(input));
        let later = readers.map(|reader| reader.node).filter(|id| {
            graph.block_of(*id) == graph.block_of(self.layer.node)
                && graph.precedes(self.layer.node, *id)
        });
        let group_size =
            |layer: &Layer| graph.weight(layer.weight).encoding.as_quantized()?.grid.group_size;
        let others = later
            .filter_map(|id| Self::find(graph, graph.layer(id)?, self.takes_steps))
            .filter(|other| {
                other.is_bare(graph)
                    && other.form == self.form
                    && group_size(&other.layer) == group_size(&self.layer)
            });
        [self.layer.clone()].into_iter().chain(others.map(|other| other.layer)).collect()
    }

    fn patch(&self, graph: &Graph) -> Result<Patch> {
        let layers = self.layers(graph);
        let input = self.input(graph);
        let mut patch = Patch::before(graph, self.last);
        let mut inputs = vec![input.clone(), self.pack(graph, &mut patch, &layers)?];
        if let Form::Int8(quantizer) = self.form {
            inputs.push(graph.node(quantizer).inputs[1].clone());
            // From the same floats, the kernel and the simulation round alike. One probe serves all
            // of the quantizer's layers, so the last to go adds it.
            if graph.value_readers(OutPort::first(quantizer)).len() == layers.len() {
                let first = scaling_before(graph, quantizer).unwrap_or(quantizer);
                let point = InsertionPoint::Input(InPort::first(first));
                patch.move_before(first);
                Probe { point, slack: 0.0 }.add(&mut patch, input)?;
                patch.move_before(self.last);
            }
        }
        inputs.extend([self.activation.into(), self.residual.clone().unwrap_or(Operand::NONE)]);
        let op = match self.form {
            Form::Int8(_) => INT8,
            Form::Int8Weights => INT8_WEIGHTS,
            Form::Int4 => INT4,
        };
        let result = patch.call_as(graph.node(self.layer.node).name.clone(), op, inputs)?;
        if layers.len() == 1 {
            Probe::result_of(self.last, 0.0).add(&mut patch, result.clone())?;
            patch.replace(OutPort::first(self.last), result);
            return Ok(patch);
        }
        let mut start = 0;
        for layer in &layers {
            let bounds = [result.clone(), (-1).into(), start.into(), layer.filters().into()];
            let slice = patch.call("aten::narrow", bounds)?;
            Probe::result_of(layer.node, 0.0).add(&mut patch, slice.clone())?;
            patch.replace(layer.output(), slice);
            start += layer.filters();
        }
        Ok(patch)
    }

    fn pack(&self, graph: &Graph, patch: &mut Patch, layers: &[Layer]) -> Result<Operand> {
        let parts = layers.iter().map(|layer| stored_parts(graph, patch, layer));
        let parts = parts.collect::<Result<Vec<_>>>()?;
        let join =
            |at: usize| patch.cat_at_load(parts.iter().map(|own| own[at].clone()).collect(), 0);
        let mut inputs = (0..parts[0].len()).map(join).collect::<Result<Vec<_>>>()?;
        let (op, last) = match self.form {
            Form::Int8(quantizer) => {
                let scaling = scaling_before(graph, quantizer);
                let factors = scaling.map_or(Operand::NONE, |id| graph.node(id).inputs[1].clone());
                ("tchpress::pack_int8_v1", Some(factors))
            }
            Form::Int8Weights => ("tchpress::pack_int8_weights_v1", None),
            Form::Int4 => ("tchpress::pack_int4_v1", Some(self.layer.input_channels().into())),
        };
        inputs.extend(last);
        patch.call_at_load(op, inputs)
    }
}

/// The node that evens out the channels for this quantizer alone, which the kernel can do too.
fn scaling_before(graph: &Graph, quantizer: NodeId) -> Option<NodeId> {
    let id = graph.node(quantizer).inputs[0].value()?.node;
    let node = graph.node(id);
    (node.purpose == Purpose::InputScaling && graph.sole_reader(id).is_some()).then_some(())?;
    let width = *graph.shape(&node.inputs[0])?.last()?;
    let fits = node.inputs[1].weight().is_some() && graph.shape(&node.inputs[1])? == [width];
    (fits && !graph.is_pinned(&node.inputs[0])).then_some(id)
}

/// The layer's codes, its scales, any zero points, and its bias. Each has its filters first.
fn stored_parts(graph: &Graph, patch: &mut Patch, layer: &Layer) -> Result<Vec<Operand>> {
    let weight = graph.weight(layer.weight).encoding.as_quantized();
    let weight = weight.ok_or_else(|| Error::internal("a kernel has a float weight"))?;
    let float = || Operand::from(Literal::of_kind(tch::Kind::Float));
    let bias = match layer.bias {
        Some(bias) => bias.into(),
        None => patch.call_at_load("aten::zeros", [vec![layer.filters()].into(), float()])?,
    };
    let Some(zero_points) = &weight.grid.zero_point else {
        let weight = IntegerOperands::add(graph, patch, layer.weight)?;
        let scales = weight.scale_per_channel(patch, layer.filters())?;
        return Ok(vec![weight.codes, scales, bias]);
    };
    let scales = group_scales(patch, weight)?;
    Ok(vec![patch.constant(&weight.codes), scales, patch.constant(zero_points), bias])
}

/// With the kernels' name for it.
fn activation_after(graph: &Graph, id: NodeId) -> Option<(NodeId, &'static str)> {
    let next = graph.sole_reader(id)?.node;
    let name = match graph.kind(next) {
        Kind::Activation(Activation::Relu) => "relu",
        Kind::Activation(Activation::Silu) => "silu",
        Kind::Activation(Activation::Gelu) => {
            match graph.node(next).literal("approximate")?.as_str()? {
                "tanh" => "gelu_tanh",
                _ => "gelu",
            }
        }
        _ => return None,
    };
    Some((next, name))
}

/// The other input of an add that alone reads the node's result. The kernel broadcasts if it must.
fn residual_after(graph: &Graph, id: NodeId) -> Option<InPort> {
    let reader = graph.sole_reader(id)?;
    let add = graph.node(reader.node);
    let is_plain =
        add.op.full_name() == "aten::add.Tensor" && add.literal("alpha")?.as_number()? == 1.0;
    let other =
        InPort { node: reader.node, index: 1usize.checked_sub(reader.index).filter(|_| is_plain)? };
    let is_tensor =
        graph.operand(other).value().is_some_and(|port| graph.output(port).ty == Type::Tensor);
    // The sum lies in memory as its first input does, and the kernel's is contiguous.
    let keeps_layout =
        graph.example(&OutPort::first(reader.node).into()).is_some_and(|sum| sum.contiguous);
    (is_tensor && keeps_layout).then_some(other)
}
