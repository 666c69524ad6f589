//! What a state may be at the first call. A `.pt2` has examples; TorchScript keeps no shapes, so
//! there they come from the operators that read the state.

use super::Protocol;
use super::calls::Inputs;
use super::roles::{Role, Wiring};
use super::state::{Slot, State};
use super::{StateSpec, Step};
use crate::data::InputSpec;
use crate::data::callee::Callee;
use crate::error::Result;
use crate::graph::{Graph, NodeId, OutPort};
use crate::libtorch::{Argument, Literal, Type, Value};
use crate::ops::Kind;
use crate::runtime::{Executor, Hooks, InsertionPoint};
use std::cell::RefCell;
use tch::Tensor;

/// The ranks that a cache of unknown shape is tried with.
const CACHE_RANKS: [usize; 4] = [4, 3, 5, 2];

/// The likeliest first. `inputs` are those of a sample.
pub(super) fn candidates(callee: &Callee, protocol: &Protocol, inputs: &Inputs) -> Vec<State> {
    let wiring = &protocol.wiring;
    if !wiring.roles.contains(&Role::State) {
        return vec![State::default()];
    }
    let mut all = Vec::new();
    if callee.examples.is_empty() {
        all.push(State { starts_absent: true, ..State::default() });
        let guessed = callee.graph.and_then(|graph| guess(callee, graph, protocol, inputs));
        // A list whose length the code does not show has no tensors to guess.
        let guessed = guessed.filter(|state| !state.slots.is_empty());
        let has_shapes = callee.sequence.state.iter().any(|spec| spec.first.is_some());
        all.splice(if has_shapes { 0..1 } else { 1..1 }, guessed);
    } else {
        all.extend([true, false].map(|is_empty| exported(callee, wiring, is_empty)));
    }
    for slot in all.iter_mut().flat_map(|state| &mut state.slots) {
        if let Some(first) = given_shape(&callee.sequence.state, &slot.name) {
            slot.first = first.clone();
        }
    }
    all
}

fn given_shape<'a>(specs: &'a [StateSpec], name: &str) -> Option<&'a InputSpec> {
    specs.iter().filter(|spec| spec.rest_of(name).is_some()).find_map(|spec| spec.first.as_ref())
}

/// For one sample, unless the batch is fixed. The other free axes are as in the example, or empty.
fn exported(callee: &Callee, wiring: &Wiring, is_empty: bool) -> State {
    let checks = callee.graph.and_then(|graph| graph.size_checks.get(&wiring.method.name));
    let inputs = checks.map_or(&[][..], |checks| &checks.inputs);
    let batch = inputs.first().and_then(|input| input.axes.first()).filter(|axis| !axis.is_fixed);
    let mut slots = Vec::new();
    for (input, example) in inputs.iter().zip(callee.examples) {
        let root = input.name.split('.').next();
        if wiring.arguments_for(Role::State).all(|(_, state)| Some(&state.name[..]) != root) {
            continue;
        }
        let batch_axis = (input.axes.iter())
            .position(|axis| !axis.is_fixed && batch.is_some_and(|b| b.example == axis.example));
        let sizes = input.axes.iter().enumerate().map(|(at, axis)| match () {
            () if batch_axis == Some(at) => 1,
            () if is_empty && !axis.is_fixed => 0,
            () => axis.example,
        });
        slots.push(Slot::new(
            input.name.clone(),
            InputSpec::new(None, sizes.collect(), example.kind),
        ));
    }
    State { slots, ..State::default() }
}

/// Nothing unless each tensor gets a shape.
fn guess(callee: &Callee, graph: &Graph, protocol: &Protocol, inputs: &Inputs) -> Option<State> {
    let body = graph.method(&protocol.wiring.method.name).ok()?.body;
    let nodes: Vec<NodeId> = graph.nodes_in(body).collect();
    let mut slots = Vec::new();
    let mut unknown = Vec::new();
    for (at, argument) in protocol.wiring.arguments_for(Role::State) {
        let shape = shape_from_reader(graph, nodes[at]);
        for name in tensor_names(graph, &argument.name, &argument.ty, OutPort::first(nodes[at])) {
            let given = given_shape(&callee.sequence.state, &name).map(|spec| spec.shape.clone());
            let shape = given.or(shape.clone());
            unknown.extend(shape.is_none().then_some(slots.len()));
            slots.push(Slot::new(
                name,
                InputSpec::new(None, shape.unwrap_or_default(), callee.floats),
            ));
        }
    }
    let mut state = State { slots, ..State::default() };
    if unknown.is_empty() {
        return Some(state);
    }
    for rank in CACHE_RANKS {
        unknown.iter().for_each(|at| state.slots[*at].first.shape = vec![0; rank]);
        let arguments = state.first(inputs.rows, callee.device).and_then(|first| {
            protocol.arguments(inputs, &[1, 1], Step { from: 0, to: 2 }, &first, callee.device)
        });
        let shapes = shapes_from_joins(callee, graph, arguments.ok()?, rank);
        if !shapes.is_empty() {
            let is_one_each = shapes.len() == unknown.len();
            for (place, at) in unknown.into_iter().enumerate() {
                state.slots[at].first.shape = shapes[if is_one_each { place } else { 0 }].clone();
            }
            return Some(state);
        }
    }
    None
}

/// The dotted names of the tensors in a value. A list is as long as the code takes it to be.
fn tensor_names(graph: &Graph, name: &str, ty: &Type, value: OutPort) -> Vec<String> {
    let parts = parts_of(graph, value);
    let item_types = match ty {
        Type::Tensor => return vec![name.to_owned()],
        Type::Optional(inner) => return tensor_names(graph, name, inner, value),
        Type::Tuple { items, .. } => items.clone(),
        Type::List(item) => {
            vec![Type::clone(item); parts.iter().map(|(at, _)| at + 1).max().unwrap_or(0)]
        }
        _ => Vec::new(),
    };
    let names = item_types.iter().enumerate().flat_map(|(at, ty)| {
        let part = parts.iter().find(|(place, _)| *place == at).map_or(value, |(_, part)| *part);
        tensor_names(graph, &format!("{name}.{at}"), ty, part)
    });
    names.collect()
}

/// The items that the code takes out of a list or a tuple, with their places.
fn parts_of(graph: &Graph, value: OutPort) -> Vec<(usize, OutPort)> {
    let mut parts = Vec::new();
    for reader in graph.readers(value) {
        let node = graph.node(reader.node);
        let index = node.inputs.get(1).and_then(|index| index.literal()?.as_int());
        match (node.kind(), index.and_then(|index| usize::try_from(index).ok())) {
            (Kind::Unpack, _) => parts.extend(graph.output_ports(reader.node).enumerate()),
            (_, Some(index)) if index < crate::limits::STATE_TENSORS && node.outputs.len() == 1 => {
                parts.push((index, OutPort::first(reader.node)));
            }
            _ => {}
        }
    }
    parts
}

/// For one sample, if a recurrent or a linear layer reads the argument before anything joins it.
fn shape_from_reader(graph: &Graph, argument: NodeId) -> Option<Vec<i64>> {
    let kinds = [Kind::Recurrent, Kind::Linear, Kind::Concat, Kind::Attention, Kind::MatMul];
    // A scripted recurrent layer gets its state through a branch, which no path crosses.
    let mut all = graph.nodes_under(graph.block_of(argument)).into_iter();
    let first = graph.next_of(argument, &kinds).first().copied();
    let reader = graph.node(first.or_else(|| all.find(|id| graph.kind(*id) == Kind::Recurrent))?);
    let width = |weight| graph.shape(weight)?.last().copied();
    match (reader.kind(), reader.argument("w_hh")) {
        (Kind::Linear, _) => Some(vec![1, width(reader.argument("weight")?)?]),
        (Kind::Recurrent, Some(weight)) => Some(vec![1, width(weight)?]),
        (Kind::Recurrent, None) => {
            let weights = graph.list_items(reader.argument("params")?)?;
            let directions = 1 + i64::from(reader.literal("bidirectional")?.as_bool()?);
            let layers = reader.literal("num_layers")?.as_int()?;
            Some(vec![layers * directions, 1, width(weights.get(1)?)?])
        }
        _ => None,
    }
}

/// Runs the graph on a state with no elements. Wherever that is joined to another tensor, the other
/// one shows what its shape should have been.
fn shapes_from_joins(
    callee: &Callee,
    graph: &Graph,
    arguments: Vec<Value>,
    rank: usize,
) -> Vec<Vec<i64>> {
    let Ok(method) = graph.method(&callee.signature.name) else { return Vec::new() };
    let shapes = RefCell::new(Vec::new());
    let has_state = std::cell::Cell::new(false);
    let mut hooks = Hooks::default();
    let (shapes_seen, has_state) = (&shapes, &has_state);
    for id in graph.nodes_under(method.body) {
        let Some(list) = graph.concat_list(id) else { continue };
        let axis = graph.node(id).literal("dim").and_then(Literal::as_int).unwrap_or(0);
        for port in graph.input_ports(list) {
            // libtorch lets an empty vector be joined to anything.
            hooks.add(InsertionPoint::Input(port), move |item| -> Result<Tensor> {
                let is_state = item.size() == vec![0; rank];
                has_state.set(has_state.get() || is_state);
                Ok(if is_state { item.f_reshape([0])? } else { item.shallow_clone() })
            });
        }
        hooks.add(InsertionPoint::Output(OutPort::first(id)), move |joined| {
            match has_state.take() {
                true if joined.numel() == 0 => return Ok(joined.f_reshape(vec![0; rank])?),
                true if joined.dim() == rank => {
                    let mut shape = joined.size();
                    shape[axis.rem_euclid(rank as i64) as usize] = 0;
                    shapes_seen.borrow_mut().push(shape);
                }
                _ => {}
            }
            Ok(joined.shallow_clone())
        });
    }
    // What was seen before a failure still holds, and the caller tries it.
    drop(Executor::new(graph, method.body, callee.device, &hooks).run(arguments));
    drop(hooks);
    shapes.into_inner()
}

/// The slots of a state that started absent: each argument takes a part of the first call's
/// `result` that has its type.
pub(super) fn from_result(callee: &Callee, wiring: &Wiring, result: &Value) -> Result<Vec<Slot>> {
    let mut free: Vec<(String, &Type)> = match &wiring.method.result {
        Type::Tuple { items, .. } => {
            items.iter().enumerate().skip(1).map(|(at, ty)| (format!("output.{at}"), ty)).collect()
        }
        _ => Vec::new(),
    };
    let outputs = result.tensors("output")?;
    let mut slots = Vec::new();
    for (_, Argument { name, ty, .. }) in wiring.arguments_for(Role::State) {
        let plain = |ty: &Type| {
            if let Type::Optional(inner) = ty { Type::clone(inner) } else { ty.clone() }
        };
        let spec = callee.sequence.state.iter().find(|spec| spec.argument == *name);
        let source = spec.and_then(|spec| spec.output.clone()).or_else(|| {
            let at = free.iter().position(|(_, given)| plain(given) == plain(ty))?;
            Some(free.remove(at).0)
        });
        let source = StateSpec { argument: source.unwrap_or_default(), output: None, first: None };
        let before = slots.len();
        for (output, tensor) in &outputs {
            if let Some(rest) = source.rest_of(output) {
                let first = InputSpec::new(None, vec![0; tensor.dim()], tensor.f_kind()?);
                let output = Some(output.clone());
                slots.push(Slot { output, ..Slot::new(format!("{name}{rest}"), first) });
            }
        }
        if slots.len() == before {
            return Err(crate::Error::Model(format!("no output has the type of `{name}`")));
        }
    }
    Ok(slots)
}
