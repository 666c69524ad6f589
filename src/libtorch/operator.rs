//! Operators in libtorch's registry, called by schema.

use super::{Literal, Type, Value, ffi};
use crate::error::Result;
use serde::{Deserialize, Serialize};
use tch::Tensor;

/// An argument or a result of an operator or a method.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Argument {
    pub name: String,
    #[serde(rename = "type")]
    pub ty: Type,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub default: Option<Literal>,
    pub keyword_only: bool,
    /// The schema says that it may share memory with another argument or result.
    #[serde(skip)]
    pub aliased: bool,
    #[serde(skip)]
    pub written: bool,
}

impl Argument {
    pub fn required(name: &str, ty: Type) -> Self {
        let name = name.to_owned();
        Self { name, ty, default: None, keyword_only: false, aliased: false, written: false }
    }

    pub(super) fn from_value(record: &Value) -> Result<Self> {
        let [name, ty, has_default, default, keyword_only, aliased, written] = record.fields()?;
        Ok(Self {
            name: name.string()?,
            ty: Type::from_value(&ty)?,
            default: if has_default.bool()? { Literal::from_value(&default)? } else { None },
            keyword_only: keyword_only.bool()?,
            aliased: aliased.bool()?,
            written: written.bool()?,
        })
    }
}

#[derive(Debug)]
pub(crate) struct Operator {
    address: i64,
    pub arguments: Vec<Argument>,
    pub results: Vec<Argument>,
    pub variadic: bool,
    pub random: bool,
}

impl Operator {
    pub fn find(name: &str, overload: &str) -> Result<Self> {
        tchpress_kernels::register();
        let found = Value::tuple([name.into(), overload.into()]).send(ffi::tp_find_operator)?;
        let [address, arguments, results, variadic, random] = found.fields()?;
        Ok(Self {
            address: address.int()?,
            arguments: arguments.map(Argument::from_value)?,
            results: results.map(Argument::from_value)?,
            variadic: variadic.bool()?,
            random: random.bool()?,
        })
    }

    /// Calls it through the dispatcher, so autograd sees the call.
    pub fn call(&self, arguments: Vec<Value>) -> Result<Vec<Value>> {
        // libtorch trusts the stack to be deep enough.
        if arguments.len() < self.arguments.len() {
            return Err(crate::error::Error::internal("an operator got too few arguments"));
        }
        let request = Value::tuple([self.address.into(), Value::tuple(arguments)]);
        request.send(ffi::tp_call_operator)?.items()
    }
}

/// A linear layer with the weight `values * scale`, which autograd does not keep in `float32`.
pub(crate) fn expanding_linear(
    input: &Tensor,
    values: &Tensor,
    scale: Option<&Tensor>,
) -> Result<Tensor> {
    let weight = Value::tuple([values.into(), scale.map_or_else(Value::none, Value::from)]);
    Value::tuple([input.into(), weight]).send(ffi::tp_expanding_linear)?.tensor()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_operator_that_needs_its_node_is_refused() {
        let error = Operator::find("prim::ChunkSizes", "").unwrap_err().to_string();
        assert!(error.contains("cannot be called on its own"), "{error}");
    }
}
