//! Has a 16-bit model compute in `float32`, which the algorithms and the integer kernels need.
//!
//! Each layer computes in that type, between casts. The casts after layers then move down past
//! whatever reads them, until they meet the next layer's. So methods keep their types.

use crate::error::Result;
use crate::graph::{Example, Graph, Node, NodeId, Operand, OutPort, Patch, WeightId};
use crate::libtorch::{Literal, Type};
use crate::ops::Kind;
use crate::weights::Encoding;
use std::collections::HashMap;

const CAST: &str = "aten::to.dtype";

/// Returns the type that the layers' weights had, if it was a narrow one.
pub(crate) fn widen(graph: &mut Graph) -> Result<Option<tch::Kind>> {
    let kind = |id: WeightId| {
        graph
            .element_kind(&id.into())
            .filter(|kind| matches!(kind, tch::Kind::Half | tch::Kind::BFloat16))
    };
    let Some(narrow) =
        graph.weight_ids().filter(|id| graph.weight(*id).is_parameter).find_map(kind)
    else {
        return Ok(None);
    };
    let mut widener = Widener { narrow, weights: HashMap::new() };
    for id in graph.nodes() {
        if let Some(patch) =
            graph.contains(id).then(|| widener.patch(graph, id)).transpose()?.flatten()
        {
            graph.apply(patch)?;
        }
    }
    Ok(Some(narrow))
}

struct Widener {
    narrow: tch::Kind,
    weights: HashMap<WeightId, Operand>,
}

impl Widener {
    /// The `float32` value that `operand` is cast from.
    fn source<'a>(&self, graph: &'a Graph, operand: &Operand) -> Option<&'a Operand> {
        let node = graph.node(operand.value()?.node);
        let is_cast =
            node.op.full_name() == CAST && node.inputs[1] == Literal::of_kind(self.narrow).into();
        node.inputs.first().filter(|source| {
            is_cast
                && graph.element_kind(source) == Some(tch::Kind::Float)
                && !graph.is_pinned(operand)
                && !graph.is_pinned(source)
        })
    }

    fn patch(&mut self, graph: &Graph, id: NodeId) -> Result<Option<Patch>> {
        let node = graph.node(id);
        let output = OutPort::first(id);
        let mut patch = Patch::before(graph, id);
        let list = graph.concat_list(id);
        let inputs = &graph.node(list.unwrap_or(id)).inputs;
        let Some(first) = inputs.first().filter(|_| node.is_pure() && node.outputs.len() == 1)
        else {
            return Ok(None);
        };
        let result = graph.element_kind(&output.into());
        if let Some(source) = self.source(graph, first).filter(|_| {
            node.kind() == Kind::Size
                || node.kind() == Kind::Cast && result == Some(tch::Kind::Float)
        }) {
            patch.set_input(crate::graph::InPort::first(id), source.clone());
            return Ok(Some(patch));
        }
        let is_layer = graph
            .layer(id)
            .is_some_and(|layer| graph.element_kind(&layer.weight.into()) == Some(self.narrow));
        let follows =
            !matches!(node.kind(), Kind::Unknown | Kind::Cast | Kind::Pack | Kind::Unpack)
                && result == Some(self.narrow)
                && node.argument("dtype").is_none_or(|kind| *kind == Operand::NONE)
                && inputs.iter().any(|input| self.source(graph, input).is_some())
                && inputs.iter().all(|input| {
                    !graph.is_pinned(input)
                        && input.value().is_none_or(|port| {
                            graph.output(port).ty == Type::Tensor
                                || !graph.output(port).ty.holds_tensors()
                        })
                });
        if !is_layer && !follows {
            return Ok(None);
        }
        let mut wide = Vec::new();
        for input in inputs {
            wide.push(self.widened(
                graph,
                &mut patch,
                input,
                is_layer && node.kind() != Kind::Embedding,
            )?);
        }
        if list.is_some() {
            wide = vec![patch.list(Type::Tensor, wide)?, node.inputs[1].clone()];
        }
        let copy = Node {
            name: node.name.clone(),
            purpose: node.purpose,
            ..Node::new(node.op.clone(), wide, vec![Type::Tensor])
        };
        let copy = Operand::from(OutPort::first(patch.add(copy)));
        patch.describe(&copy, as_wide(graph.example(&output.into())).as_ref());
        let cast = patch.call_as(
            format!("{}/narrow", node.name),
            CAST,
            [copy, Literal::of_kind(self.narrow).into()],
        )?;
        patch.replace(output, cast);
        Ok(Some(patch))
    }

    /// `is_float` says so of a tensor that the example run has not shown.
    fn widened(
        &mut self,
        graph: &Graph,
        patch: &mut Patch,
        input: &Operand,
        is_float: bool,
    ) -> Result<Operand> {
        if let Some(source) = self.source(graph, input) {
            return Ok(source.clone());
        }
        let is_narrow = graph
            .element_kind(input)
            .map_or(is_float && input.value().is_some(), |kind| kind == self.narrow);
        Ok(match input.weight() {
            _ if !is_narrow => input.clone(),
            Some(id) if self.weights.contains_key(&id) => self.weights[&id].clone(),
            Some(id) => {
                let weight = graph.weight(id);
                let values = weight.encoding.decode()?;
                // Vectors are too small to matter, and pinned weights are written to.
                let encoding = match values.dim() > 1 && !weight.pinned {
                    true => Encoding::Widened(values),
                    false => Encoding::Dense(values.f_to_kind(tch::Kind::Float)?),
                };
                let wide = patch.add_weight(weight.with_encoding(encoding));
                self.weights.entry(id).or_insert(wide).clone()
            }
            None => {
                let cast =
                    patch.call(CAST, [input.clone(), Literal::of_kind(tch::Kind::Float).into()])?;
                patch.describe(&cast, as_wide(graph.example(input)).as_ref());
                cast
            }
        })
    }
}

fn as_wide(example: Option<&Example>) -> Option<Example> {
    example.map(|example| Example { kind: tch::Kind::Float, ..example.clone() })
}

/// Rounds the weights that are still floats to `narrow`, so that the file stores them as it did.
pub(crate) fn narrow_weights(graph: &mut Graph, narrow: tch::Kind) -> Result<()> {
    for id in graph.weight_ids().collect::<Vec<_>>() {
        let weight = graph.weight(id);
        if let (Encoding::Dense(values), true) =
            (&weight.encoding, weight.is_parameter && weight.encoding.is_f32() && !weight.pinned)
        {
            let rounded = values.f_to_kind(narrow)?;
            if values.dim() > 1 && crate::weights::is_finite(&rounded)? {
                graph.set_encoding(id, Encoding::Widened(rounded))?;
            }
        }
    }
    Ok(())
}
