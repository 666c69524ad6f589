//! Nodes, their ports, and what flows between them.

use super::BlockId;
use crate::error::{Error, Result};
use crate::libtorch::{Literal, Type};
use crate::ops::{Kind, Op, ROUND_TOKENS};
use crate::weights::{Encoding, TokenCodes};

const UNNAMED: &str = "constant_";

pub(crate) type NodeId = petgraph::stable_graph::NodeIndex;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct InPort {
    pub node: NodeId,
    pub index: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct OutPort {
    pub node: NodeId,
    pub index: usize,
}

impl InPort {
    pub fn first(node: NodeId) -> Self {
        Self { node, index: 0 }
    }
}

impl OutPort {
    pub fn first(node: NodeId) -> Self {
        Self { node, index: 0 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct WeightId(pub(super) usize);

/// A tensor that the model stores: a parameter, a buffer or a constant.
#[derive(Clone, Debug)]
pub(crate) struct Weight {
    pub name: String,
    pub encoding: Encoding,
    pub is_parameter: bool,
    /// The model writes to it, so it is state and must be left alone.
    pub pinned: bool,
    /// The `cpu` export expands it at each call instead of on loading, to save memory.
    pub stays_packed: bool,
    pub zeros: Constraint,
    /// The few values that its elements share.
    pub clusters: Constraint,
}

/// A structure that whatever fits or trains a weight later must leave in place.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Constraint {
    #[default]
    Free,
    /// The weight's values show it.
    Fixed,
    /// An algorithm is learning it, and keeps it up with a hook.
    Live,
}

impl Constraint {
    pub fn holds(self) -> bool {
        self != Self::Free
    }
}

impl Weight {
    pub fn parameter(name: String, tensor: tch::Tensor) -> Self {
        Self {
            name,
            encoding: Encoding::Dense(tensor),
            is_parameter: true,
            pinned: false,
            stays_packed: false,
            zeros: Constraint::Free,
            clusters: Constraint::Free,
        }
    }

    pub fn constant(name: String, tensor: tch::Tensor) -> Self {
        Self { is_parameter: false, ..Self::parameter(name, tensor) }
    }

    /// The name of the tensor at this place among those that a model's code holds itself.
    pub fn name_of_unnamed(place: usize) -> String {
        format!("{UNNAMED}{place}")
    }

    /// Whether it is no attribute of the model, but a constant that tracing left in its code.
    pub fn is_unnamed(&self) -> bool {
        self.name.strip_prefix(UNNAMED).is_some_and(|place| place.parse::<usize>().is_ok())
    }

    pub fn with_encoding(&self, encoding: Encoding) -> Self {
        Self { encoding, ..self.clone() }
    }
}

/// What an input port reads.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Operand {
    Value(OutPort),
    Weight(WeightId),
    Literal(Literal),
}

impl Operand {
    pub const NONE: Self = Self::Literal(Literal::None);

    pub fn value(&self) -> Option<OutPort> {
        if let Self::Value(port) = self { Some(*port) } else { None }
    }

    pub fn weight(&self) -> Option<WeightId> {
        if let Self::Weight(id) = self { Some(*id) } else { None }
    }

    pub fn literal(&self) -> Option<&Literal> {
        if let Self::Literal(literal) = self { Some(literal) } else { None }
    }
}

macro_rules! operand_from {
    ($($source:ty => $make:expr),* $(,)?) => {$(
        impl From<$source> for Operand {
            fn from(source: $source) -> Self {
                $make(source)
            }
        }
    )*};
}

operand_from! {
    OutPort => Self::Value,
    WeightId => Self::Weight,
    Literal => Self::Literal,
    bool => |value| Self::Literal(Literal::Bool(value)),
    i64 => |value| Self::Literal(Literal::Int(value)),
    f64 => |value| Self::Literal(Literal::Float(value)),
    Vec<i64> => |items| Self::Literal(Literal::Ints(items)),
    &str => |text: &str| Self::Literal(Literal::Str(text.to_owned())),
}

/// A tensor as it was in the example run. Other inputs may give other sizes.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Example {
    pub shape: Vec<i64>,
    pub kind: tch::Kind,
    pub contiguous: bool,
}

impl Example {
    pub fn elements(&self) -> u64 {
        self.shape.iter().product::<i64>() as u64
    }

    pub fn bytes(&self) -> u64 {
        self.elements() * self.kind.elt_size_in_bytes() as u64
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Output {
    pub ty: Type,
    pub example: Option<Example>,
    /// Its memory is written in place, through this value or an alias.
    pub pinned: bool,
}

impl From<Type> for Output {
    fn from(ty: Type) -> Self {
        Self { ty, example: None, pinned: false }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Node {
    pub op: Op,
    /// NNCF's name for it, such as `ResNet/Conv2d[conv1]/conv2d_0`. Empty for plumbing.
    pub name: String,
    pub inputs: Vec<Operand>,
    pub outputs: Vec<Output>,
    pub blocks: Vec<BlockId>,
    /// It depends on weights alone, and the export computes it once, on loading.
    pub at_load: bool,
    pub purpose: Purpose,
}

/// Why a node is there, for the ones that tchpress adds and must know again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Purpose {
    #[default]
    Model,
    /// Divides a layer's input by the factors that its weight has taken on.
    InputScaling,
    /// Takes the means off a layer's input, which its bias has taken on.
    InputShift,
    /// Divides each token of a layer's input by its own size.
    TokenScaling,
    /// The last step in making up for that in the layer's output.
    TokenRescaling,
    /// Multiplies a layer's outlier channels in float, and so must not become a layer itself.
    OutlierProduct,
    /// Adds that product to the layer's output.
    OutlierSum,
    /// A branch that packs a tensor's real tokens or spreads them out, or else gives it as it is.
    Packing,
    /// Marks a value for verification.
    Probe,
}

impl Purpose {
    /// How the name of such a node ends, after that of its layer.
    pub fn suffix(self) -> &'static str {
        match self {
            Self::Model | Self::Packing | Self::Probe => "",
            Self::InputScaling => "/scaling",
            Self::InputShift => "/shift",
            Self::TokenScaling => "/token_scaling",
            Self::TokenRescaling => "/token_rescaling",
            Self::OutlierProduct => "/outliers",
            Self::OutlierSum => "/outliers/sum",
        }
    }

    /// Whether the node stands between a value and the layers that read it, to even it out.
    pub fn adapts_input(self) -> bool {
        matches!(self, Self::InputScaling | Self::InputShift | Self::TokenScaling)
    }

    /// A file stores only names.
    pub(super) fn of_stored_name(name: &str) -> Self {
        let stored = [
            Self::InputScaling,
            Self::InputShift,
            Self::TokenScaling,
            Self::TokenRescaling,
            Self::OutlierProduct,
            Self::OutlierSum,
        ];
        stored.into_iter().find(|purpose| name.ends_with(purpose.suffix())).unwrap_or_default()
    }
}

impl Node {
    /// A call of an operator with a schema; arguments left out take their defaults.
    pub fn call(full_name: &str, mut inputs: Vec<Operand>) -> Result<Self> {
        let op = Op::find(full_name)?;
        for argument in op.arguments().iter().skip(inputs.len()) {
            let missing = || Error::internal(format!("{full_name} needs `{}`", argument.name));
            inputs.push(argument.default.clone().ok_or_else(missing)?.into());
        }
        let outputs = match op.schema() {
            Some(schema) => schema.results.iter().map(|result| result.ty.clone()).collect(),
            None => vec![Type::Tensor],
        };
        Ok(Self::new(op, inputs, outputs))
    }

    pub fn new(op: Op, inputs: Vec<Operand>, outputs: Vec<Type>) -> Self {
        let outputs = outputs.into_iter().map(Output::from).collect();
        Self {
            op,
            name: String::new(),
            inputs,
            outputs,
            blocks: Vec::new(),
            at_load: false,
            purpose: Purpose::Model,
        }
    }

    /// Builds a list, a tuple or a dict, whose keys and values come in turn.
    pub fn pack(ty: Type, items: Vec<Operand>) -> Result<Self> {
        let op = match ty {
            Type::Dict(..) => "prim::DictConstruct",
            Type::Tuple { .. } => "prim::TupleConstruct",
            _ => "prim::ListConstruct",
        };
        Ok(Self::new(Op::find(op)?, items, vec![ty]))
    }

    pub fn kind(&self) -> Kind {
        self.op.kind()
    }

    /// Its name, or failing that its operator's.
    pub fn label(&self) -> &str {
        if self.name.is_empty() { self.op.name() } else { &self.name }
    }

    pub fn argument(&self, name: &str) -> Option<&Operand> {
        self.inputs.get(self.op.position(name)?)
    }

    pub fn literal(&self, name: &str) -> Option<&Literal> {
        self.argument(name)?.literal()
    }

    /// Whether it is a quantizer that gives each token a scale of its own.
    pub fn rounds_tokens(&self) -> bool {
        self.op.full_name() == ROUND_TOKENS
    }

    /// Nothing unless it rounds tokens.
    pub fn token_codes(&self) -> Option<TokenCodes> {
        let [_, max_code, is_symmetric] = &self.inputs[..] else { return None };
        let max_code = max_code.literal()?.as_int().filter(|_| self.rounds_tokens())?;
        Some(TokenCodes { max_code, is_symmetric: is_symmetric.literal()?.as_bool()? })
    }

    /// Whether it may go once nothing reads its outputs.
    pub fn is_pure(&self) -> bool {
        !self.outputs.is_empty()
            && self.blocks.is_empty()
            && self.kind() != Kind::Input
            && !self.op.writes()
    }
}
