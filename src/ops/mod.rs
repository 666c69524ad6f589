//! What each operator means.

mod channels;
mod extension;
mod kind;
mod spelling;
mod table;

pub(crate) use channels::{ChannelFlow, ListAccess, Permutation, SizeQuery, SizesArgument};
pub(crate) use extension::KernelLibrary;
pub(crate) use kind::{Activation, Kind, Precision};
pub(crate) use spelling::python_spelling;

use crate::error::{Error, Result};
use crate::libtorch::{Argument, Operator, Type, Value};
use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

/// Takes a tensor, the largest code, and whether the codes are symmetric. It rounds each row along the
/// last axis with a scale of its own.
pub(crate) const ROUND_TOKENS: &str = "tchpress::round_tokens";

/// An operator: its schema from libtorch and its meaning from the table. Cheap to clone.
#[derive(Clone, Debug)]
pub(crate) struct Op(Arc<Definition>);

#[derive(Debug)]
struct Definition {
    full_name: String,
    kind: Kind,
    schema: Option<Operator>,
}

impl Op {
    /// Looks up `aten::relu`, or with an overload, `aten::add.Tensor`.
    pub fn find(full_name: &str) -> Result<Self> {
        static KNOWN: LazyLock<Mutex<HashMap<String, Op>>> = LazyLock::new(Mutex::default);
        let mut known = KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(op) = known.get(full_name) {
            return Ok(op.clone());
        }
        let (name, overload) = full_name.split_once('.').unwrap_or((full_name, ""));
        let (kind, schema) = match table::without_schema(name) {
            Some(kind) => (kind, None),
            None => {
                let schema = Operator::find(name, overload)?;
                (table::kind_of(name, overload, &schema), Some(schema))
            }
        };
        let op = Self(Arc::new(Definition { full_name: full_name.to_owned(), kind, schema }));
        known.insert(full_name.to_owned(), op.clone());
        Ok(op)
    }

    /// Whether `name` is part of the language, such as `prim::If`, and so needs no schema.
    pub fn is_structural(name: &str) -> bool {
        table::without_schema(name).is_some()
    }

    pub fn full_name(&self) -> &str {
        &self.0.full_name
    }

    /// The name without its overload.
    pub fn name(&self) -> &str {
        self.full_name().split_once('.').map_or(self.full_name(), |(name, _)| name)
    }

    pub fn kind(&self) -> Kind {
        self.0.kind
    }

    pub fn schema(&self) -> Option<&Operator> {
        self.0.schema.as_ref()
    }

    /// Gives the first result. No argument may be left out.
    pub fn call(&self, arguments: Vec<Value>) -> Result<Value> {
        let results = self.schema().map(|schema| schema.call(arguments)).transpose()?;
        results
            .into_iter()
            .flatten()
            .next()
            .ok_or_else(|| Error::internal(format!("{} gives nothing", self.name())))
    }

    pub fn arguments(&self) -> &[Argument] {
        self.schema().map_or(&[], |schema| &schema.arguments)
    }

    pub fn position(&self, argument: &str) -> Option<usize> {
        self.arguments().iter().position(|candidate| candidate.name == argument)
    }

    pub fn require_position(&self, argument: &str) -> Result<usize> {
        self.position(argument)
            .ok_or_else(|| Error::internal(format!("{} has no `{argument}`", self.full_name())))
    }

    pub fn writes(&self) -> bool {
        self.arguments().iter().any(|argument| argument.written)
    }

    /// Whether all that it writes is which items a list or a dict has.
    pub fn rearranges(&self) -> bool {
        self.arguments()
            .first()
            .is_some_and(|first| first.written && table::rearranges(self.name(), &first.ty))
    }

    /// Dropout counts as random only in training, which its schema cannot say.
    pub fn is_random(&self) -> bool {
        self.kind() == Kind::Unknown && self.schema().is_some_and(|schema| schema.random)
    }

    /// Whether an output may share memory with the input at `port`.
    pub fn may_alias(&self, port: usize) -> bool {
        let Some(schema) = self.schema() else { return self.kind() != Kind::FakeQuantize };
        let declared = schema.arguments.get(port).is_some_and(|argument| argument.aliased);
        declared || table::aliases_undeclared(self.name(), self.kind(), schema)
    }

    /// Whether the size of the result can depend on the values of the inputs.
    pub fn may_select(&self) -> bool {
        table::may_select(self.name())
    }

    /// What it does with the channels of its first input.
    pub fn channel_flow(&self) -> ChannelFlow {
        channels::flow(self.name(), self.kind())
    }

    /// What it takes from a list, if that is all it does.
    pub fn list_access(&self) -> Option<ListAccess> {
        channels::list_access(self.name())
    }

    /// For a product of matrices, the position of the left one.
    pub fn left_matrix(&self) -> usize {
        table::left_matrix(self.name())
    }

    /// Whether the input at `port` must lie on the CPU, wherever the others are.
    pub fn takes_on_cpu(&self, port: usize) -> bool {
        let argument = self.arguments().get(port).filter(|argument| argument.ty == Type::Tensor);
        argument.is_some_and(|argument| table::takes_on_cpu(self.name(), &argument.name))
    }

    /// Whether the result at `port` lies on the CPU, wherever the inputs are.
    pub fn gives_on_cpu(&self, port: usize) -> bool {
        table::gives_on_cpu(self.name(), port)
    }

    pub fn is_logarithm(&self) -> bool {
        table::is_logarithm(self.name())
    }

    /// Whether it is one of the steps from a signal to its power, or puts a floor under that.
    pub fn gives_magnitude(&self) -> bool {
        table::gives_magnitude(self.name())
    }

    pub fn is_image_convolution(&self) -> bool {
        table::is_image_convolution(self.name())
    }

    /// Whether the result depends on how the input lies in memory.
    pub fn reads_strides(&self) -> bool {
        table::reads_strides(self.name())
    }

    /// For an in-place operator, the one that returns a new tensor instead.
    pub fn functional_twin(&self) -> Option<Self> {
        let name = self.name().strip_suffix('_').filter(|name| !name.ends_with('_'))?;
        let twin = Self::find(&self.full_name().replacen(self.name(), name, 1)).ok()?;
        let types = |op: &Self| op.arguments().iter().map(|a| a.ty.clone()).collect::<Vec<_>>();
        let writes_first_only = self.arguments().iter().skip(1).all(|argument| !argument.written);
        let is_fresh = !twin.may_alias(0) || twin.kind() == Kind::Dropout;
        (writes_first_only && is_fresh && types(self) == types(&twin)).then_some(twin)
    }
}

impl PartialEq for Op {
    fn eq(&self, other: &Self) -> bool {
        self.full_name() == other.full_name()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rstest::rstest;

    #[rstest]
    #[case("aten::conv2d", Kind::Convolution)]
    #[case("aten::add.Tensor", Kind::Add)]
    #[case("aten::add.int", Kind::Unknown)]
    #[case("aten::add.out", Kind::Unknown)]
    #[case("aten::view", Kind::Reshape)]
    #[case("aten::view.dtype", Kind::Unknown)]
    #[case("aten::fft_fft", Kind::Unknown)]
    fn kinds_depend_on_the_overload(#[case] name: &str, #[case] kind: Kind) {
        assert_eq!(Op::find(name).unwrap().kind(), kind);
    }

    #[rstest]
    #[case("aten::relu_", Some("aten::relu"))]
    #[case("aten::add_.Tensor", Some("aten::add.Tensor"))]
    #[case("aten::unsqueeze_", None)]
    #[case("aten::relu", None)]
    fn in_place_operators_have_twins(#[case] name: &str, #[case] twin: Option<&str>) {
        let found = Op::find(name).unwrap().functional_twin();
        assert_eq!(found.as_ref().map(Op::full_name), twin);
    }

    #[test]
    fn a_missing_operator_is_named() {
        assert!(Op::find("aten::nothing").unwrap_err().to_string().contains("aten::nothing"));
    }
}
