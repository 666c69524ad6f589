//! Input shapes for a model that came with no data: a saved trace keeps none.

use crate::data::InputSpec;
use crate::graph::{Graph, Method, NodeId};
use crate::libtorch::Type;
use crate::ops::Kind;

const SIDES: [i64; 9] = [224, 256, 299, 384, 128, 64, 32, 28, 16];

/// Inputs that suit the first layers, likeliest first. `graph` must be normalized.
pub(crate) fn likely_inputs(graph: &Graph, method: &Method) -> Vec<Vec<InputSpec>> {
    let has_tokens = graph.of_kinds(method.body, &[Kind::Embedding]).next().is_some();
    let spec = |name: &str, input: NodeId, side: i64| {
        let first =
            graph.next_of(input, &Kind::WEIGHTED).into_iter().find_map(|id| graph.layer(id));
        let (shape, kind) = match first {
            _ if has_tokens => (vec![1, side / 4], tch::Kind::Int64),
            Some(layer) if layer.kind != Kind::TransposedConvolution => {
                let axes = layer.shape.len() - 2;
                let sides = std::iter::repeat_n(if axes > 2 { side / 4 } else { side }, axes);
                (
                    [1, layer.shape[1] * layer.groups()].into_iter().chain(sides).collect(),
                    tch::Kind::Float,
                )
            }
            _ => return None,
        };
        Some(InputSpec::new(Some(name.to_owned()), shape, kind))
    };
    let inputs = |side| {
        let arguments = method.signature.arguments.iter().zip(graph.nodes_in(method.body));
        arguments
            .filter(|(argument, _)| argument.default.is_none())
            .map(|(argument, input)| {
                spec(&argument.name, input, side).filter(|_| argument.ty == Type::Tensor)
            })
            .collect()
    };
    SIDES.into_iter().filter_map(inputs).collect()
}
