//! The JSON in a `.pt2` archive, as far as it is read.

use super::expression::{Expression, Linear};
use indexmap::IndexMap;
use serde::Deserialize;
use serde::de::IgnoredAny;
use std::collections::HashMap;

#[derive(Deserialize)]
pub(super) struct Header {
    pub schema_version: Version,
}

#[derive(Clone, Copy, Deserialize)]
pub(super) struct Version {
    pub major: u64,
    pub minor: u64,
}

#[derive(Deserialize)]
pub(super) struct Exported {
    pub graph_module: GraphModule,
    /// By the text of a symbol, or of an expression of symbols.
    #[serde(default)]
    pub range_constraints: IndexMap<String, Range>,
    /// Conditions on the inputs, in Python.
    #[serde(default)]
    pub guards_code: Vec<String>,
}

/// An open end is `null`.
#[derive(Deserialize)]
pub(super) struct Range {
    pub min_val: serde_json::Value,
    pub max_val: serde_json::Value,
}

#[derive(Deserialize)]
pub(super) struct GraphModule {
    pub graph: Body,
    pub signature: Specs,
    pub module_call_graph: Vec<ModuleCall>,
    #[serde(default)]
    pub treespec_namedtuple_fields: HashMap<String, TupleFields>,
}

#[derive(Deserialize)]
pub(super) struct TupleFields {
    pub field_names: Vec<String>,
}

#[derive(Deserialize)]
pub(super) struct ModuleCall {
    pub signature: Option<CallSignature>,
}

#[derive(Deserialize)]
pub(super) struct CallSignature {
    pub in_spec: String,
    pub out_spec: String,
    pub forward_arg_names: Option<Vec<String>>,
}

#[derive(Deserialize)]
pub(super) struct Specs {
    pub input_specs: Vec<InputSpec>,
    pub output_specs: Vec<OutputSpec>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum InputSpec {
    Parameter {
        parameter_name: String,
    },
    Buffer {
        buffer_name: String,
    },
    TensorConstant {
        tensor_constant_name: String,
    },
    UserInput(IgnoredAny),
    ConstantInput(IgnoredAny),
    /// It orders the calls that have side effects.
    Token(IgnoredAny),
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum OutputSpec {
    UserOutput(IgnoredAny),
    BufferMutation { buffer_name: String },
    ParameterMutation { parameter_name: String },
    UserInputMutation { user_input_name: String },
    Token(IgnoredAny),
}

#[derive(Deserialize)]
pub(super) struct Body {
    pub inputs: Vec<Argument>,
    pub outputs: Vec<Argument>,
    pub nodes: Vec<Call>,
    pub tensor_values: HashMap<String, TensorMeta>,
    #[serde(default)]
    pub sym_int_values: HashMap<String, Size>,
}

#[derive(Deserialize)]
pub(super) struct Call {
    pub target: String,
    pub inputs: Vec<NamedArgument>,
    pub outputs: Vec<Argument>,
    #[serde(default)]
    pub metadata: Metadata,
}

#[derive(Default, Deserialize)]
pub(super) struct Metadata {
    #[serde(default)]
    pub nn_module_stack: String,
}

#[derive(Deserialize)]
pub(super) struct NamedArgument {
    pub name: String,
    pub arg: Argument,
}

#[derive(Deserialize)]
pub(super) enum Argument {
    #[serde(rename = "as_none")]
    None(IgnoredAny),
    /// Inside a symbolic argument, the value of that name.
    #[serde(rename = "as_name")]
    Name(String),
    #[serde(rename = "as_tensor")]
    Tensor(Named),
    #[serde(rename = "as_tensors")]
    Tensors(Vec<Named>),
    #[serde(rename = "as_optional_tensor")]
    OptionalTensor(Box<Argument>),
    #[serde(rename = "as_optional_tensors")]
    OptionalTensors(Vec<Argument>),
    #[serde(rename = "as_int")]
    Int(i64),
    #[serde(rename = "as_ints")]
    Ints(Vec<i64>),
    #[serde(rename = "as_float")]
    Float(Float),
    #[serde(rename = "as_floats")]
    Floats(Vec<Float>),
    #[serde(rename = "as_bool")]
    Bool(bool),
    #[serde(rename = "as_bools")]
    Bools(Vec<bool>),
    #[serde(rename = "as_string")]
    Str(String),
    #[serde(rename = "as_strings")]
    Strs(Vec<String>),
    #[serde(rename = "as_sym_int")]
    SymInt(Box<Argument>),
    #[serde(rename = "as_sym_float")]
    SymFloat(Box<Argument>),
    #[serde(rename = "as_sym_bool")]
    SymBool(Box<Argument>),
    #[serde(rename = "as_sym_ints", alias = "as_sym_floats", alias = "as_sym_bools")]
    SymList(Vec<Argument>),
    #[serde(rename = "as_scalar_type")]
    ScalarType(u8),
    #[serde(rename = "as_memory_format")]
    MemoryFormat(u8),
    #[serde(rename = "as_layout")]
    Layout(u8),
    #[serde(rename = "as_device")]
    Device {
        #[serde(rename = "type")]
        kind: String,
    },
    #[serde(rename = "as_graph")]
    Graph { graph: Box<Body> },
    /// What a higher-order operator wraps.
    #[serde(rename = "as_operator")]
    Operator(String),
    #[serde(rename = "as_token")]
    Token(IgnoredAny),
}

#[derive(Deserialize)]
pub(super) struct Named {
    pub name: String,
}

/// Infinities and NaN are written as strings.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "serde_json::Value")]
pub(super) struct Float(pub f64);

impl TryFrom<serde_json::Value> for Float {
    type Error = &'static str;

    fn try_from(json: serde_json::Value) -> Result<Self, Self::Error> {
        json.as_f64().or_else(|| json.as_str()?.parse().ok()).map(Self).ok_or("expected a float")
    }
}

#[derive(Deserialize)]
pub(super) struct TensorMeta {
    pub dtype: u8,
    pub sizes: Vec<Size>,
    pub strides: Vec<Size>,
    pub storage_offset: Size,
}

#[derive(Deserialize)]
pub(super) enum Size {
    #[serde(rename = "as_int")]
    Fixed(i64),
    #[serde(rename = "as_expr")]
    Dynamic { expr_str: String, hint: Option<Box<Size>> },
}

impl Size {
    /// What it was for the example that the model was exported with.
    pub fn example(&self) -> Option<i64> {
        match self {
            Self::Fixed(size) => Some(*size),
            Self::Dynamic { hint, .. } => hint.as_ref()?.example(),
        }
    }

    pub fn as_linear(&self) -> Option<Linear> {
        let Self::Dynamic { expr_str, .. } = self else { return None };
        Expression::parse(expr_str)?.as_linear()
    }
}

#[derive(Default, Deserialize)]
pub(super) struct Payloads {
    pub config: HashMap<String, Payload>,
}

#[derive(Deserialize)]
pub(super) struct Payload {
    pub path_name: String,
    pub use_pickle: bool,
    pub tensor_meta: Option<TensorMeta>,
}

pub(super) fn kind_of(scalar_type: u8) -> Result<tch::Kind, String> {
    use tch::Kind::*;
    let kinds = [
        Uint8,
        Int8,
        Int16,
        Int,
        Int64,
        Half,
        Float,
        Double,
        ComplexHalf,
        ComplexFloat,
        ComplexDouble,
        Bool,
        BFloat16,
    ];
    let kind = kinds.get(usize::from(scalar_type).wrapping_sub(1));
    kind.copied().ok_or_else(|| {
        let (name, instead) = match scalar_type {
            28 => ("uint16", "int32"),
            34 => ("uint32", "int64"),
            35 => ("uint64", "int64"),
            29..=33 => ("float8", "float16"),
            _ => return format!("the element type number {scalar_type} is not supported"),
        };
        format!("the element type {name} is not supported; export the model with {instead} instead")
    })
}
