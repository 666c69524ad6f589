//! A method's body as the bridge reads and writes it: flat statements over numbered variables.

use super::{Type, Value};
use crate::error::Result;

pub(crate) struct Variable {
    pub id: i64,
    pub ty: Type,
}

#[derive(Default)]
pub(crate) struct ScriptBlock {
    pub parameters: Vec<Variable>,
    pub statements: Vec<Statement>,
    pub results: Vec<i64>,
}

pub(crate) struct Statement {
    /// Such as `aten::add` or `prim::If`.
    pub kind: String,
    /// Nothing for a statement that has no schema.
    pub overload: Option<String>,
    /// `/Class[attribute]` for each module around it.
    pub scope: String,
    pub inputs: Vec<i64>,
    pub outputs: Vec<Variable>,
    pub blocks: Vec<ScriptBlock>,
    /// The attribute that it gets or sets, or that its constant came from.
    pub attribute: String,
    /// The value of a `prim::Constant`.
    pub constant: Value,
    pub is_parameter: bool,
}

impl Variable {
    fn from_value(record: &Value) -> Result<Self> {
        let [id, ty] = record.fields()?;
        Ok(Self { id: id.int()?, ty: Type::from_value(&ty)? })
    }

    fn to_value(&self) -> Value {
        Value::tuple([self.id.into(), self.ty.to_value()])
    }
}

impl ScriptBlock {
    pub(super) fn from_value(record: &Value) -> Result<Self> {
        let [parameters, statements, results] = record.fields()?;
        Ok(Self {
            parameters: parameters.map(Variable::from_value)?,
            statements: statements.map(Statement::from_value)?,
            results: results.map(Value::int)?,
        })
    }

    pub(super) fn to_value(&self) -> Value {
        Value::tuple([
            Value::tuple(self.parameters.iter().map(Variable::to_value)),
            Value::tuple(self.statements.iter().map(Statement::to_value)),
            Value::tuple(self.results.iter().map(|&id| id.into())),
        ])
    }
}

impl Statement {
    pub fn new(kind: &str, inputs: Vec<i64>, outputs: Vec<Variable>) -> Self {
        Self {
            kind: kind.to_owned(),
            overload: None,
            scope: String::new(),
            inputs,
            outputs,
            blocks: Vec::new(),
            attribute: String::new(),
            constant: Value::none(),
            is_parameter: false,
        }
    }

    fn from_value(record: &Value) -> Result<Self> {
        let [kind, overload, scope, inputs, outputs, blocks, attribute, constant, is_parameter] =
            record.fields()?;
        Ok(Self {
            kind: kind.string()?,
            overload: overload.string().ok(),
            scope: scope.string()?,
            inputs: inputs.map(Value::int)?,
            outputs: outputs.map(Variable::from_value)?,
            blocks: blocks.map(ScriptBlock::from_value)?,
            attribute: attribute.string()?,
            constant,
            is_parameter: is_parameter.bool()?,
        })
    }

    fn to_value(&self) -> Value {
        Value::tuple([
            self.kind.as_str().into(),
            Value::none(),
            self.scope.as_str().into(),
            Value::tuple(self.inputs.iter().map(|&id| id.into())),
            Value::tuple(self.outputs.iter().map(Variable::to_value)),
            Value::tuple(self.blocks.iter().map(ScriptBlock::to_value)),
            self.attribute.as_str().into(),
            self.constant.clone(),
            self.is_parameter.into(),
        ])
    }
}
