//! Which columns of a dataset make which arguments of a method.

use super::column::{Column, LABELS};
use super::example::positional_name;
use crate::error::Result;
use crate::libtorch::{Argument, Literal, Signature, Type, Value};
use tch::Tensor;

pub(super) enum Binding {
    Column(usize),
    /// A list with each of the column's rows, as detectors take their images.
    Rows(usize),
    /// A number from a column that is a scalar.
    Number(usize, Type),
    Literal(Literal),
    Container(Type, Vec<Binding>),
}

impl Binding {
    /// One binding per argument, or what is missing.
    pub fn all(signature: &Signature, columns: &[Column]) -> Result<Vec<Self>, String> {
        let required: Vec<&Argument> = signature
            .arguments
            .iter()
            .filter(|a| a.default.is_none() && a.ty.holds_tensors())
            .collect();
        let mut inputs: Vec<usize> =
            (0..columns.len()).filter(|at| columns[*at].name != LABELS).collect();
        if inputs.len() > 1 {
            inputs.retain(|at| columns[*at].is_input());
        }
        let bind = |(position, argument): (usize, &Argument)| {
            let is_only = required == [argument] && inputs.len() == 1;
            let lone = is_only.then(|| Self::whole(inputs[0], &argument.ty, columns)).flatten();
            Self::find(&argument.name, &argument.ty, columns)
                .or_else(|| Self::find(&positional_name(position), &argument.ty, columns))
                .or(lone)
                .or_else(|| argument.default.clone().map(Self::Literal))
                .or_else(|| {
                    matches!(argument.ty, Type::Optional(_)).then_some(Self::Literal(Literal::None))
                })
                .ok_or_else(|| {
                    let names: Vec<&str> =
                        columns.iter().map(|column| column.name.as_str()).collect();
                    let Argument { name, ty, .. } = argument;
                    if !ty.holds_tensors() {
                        return format!(
                            "the model needs `{name}` ({ty}); give it with --arg {name}=VALUE"
                        );
                    }
                    format!(
                        "the model needs `{name}` ({ty}), but the tensors are: {}",
                        names.join(", ")
                    )
                })
        };
        signature.arguments.iter().enumerate().map(bind).collect()
    }

    fn whole(at: usize, ty: &Type, columns: &[Column]) -> Option<Self> {
        match ty {
            Type::Tensor => Some(Self::Column(at)),
            Type::List(item) if **item == Type::Tensor => Some(Self::Rows(at)),
            Type::Int | Type::Float | Type::Bool if columns[at].shape.is_empty() => {
                Some(Self::Number(at, ty.clone()))
            }
            Type::Optional(inner) => Self::whole(at, inner, columns),
            _ => None,
        }
    }

    /// Whether the columns have the argument at this `position`, by its name or its number.
    pub fn is_given(argument: &Argument, position: usize, columns: &[Column]) -> bool {
        let names = [argument.name.clone(), positional_name(position)];
        names.iter().any(|name| Self::find(name, &argument.ty, columns).is_some())
    }

    pub fn find(name: &str, ty: &Type, columns: &[Column]) -> Option<Self> {
        if let Some(at) = columns.iter().position(|column| column.name == name) {
            return Self::whole(at, ty, columns);
        }
        let child =
            |key: &dyn std::fmt::Display, ty| Self::find(&format!("{name}.{key}"), ty, columns);
        let items: Vec<Self> = match ty {
            Type::Optional(inner) => return Self::find(name, inner, columns),
            Type::List(item) => (0..).map_while(|index| child(&index, item)).collect(),
            Type::Tuple { items, fields, .. } => {
                let item = |(index, ty): (usize, _)| {
                    child(&index, ty).or_else(|| child(&fields.get(index)?, ty))
                };
                items.iter().enumerate().map(item).collect::<Option<_>>()?
            }
            Type::Dict(key, value) if **key == Type::Str => {
                let rests =
                    columns.iter().filter_map(|c| c.name.strip_prefix(name)?.strip_prefix('.'));
                let nested = **value != Type::Tensor;
                let mut keys: Vec<&str> = rests
                    .map(|rest| rest.split('.').next().filter(|_| nested).unwrap_or(rest))
                    .collect();
                keys.dedup();
                let entry = |key: &str| {
                    Some([Self::Literal(Literal::Str(key.to_owned())), child(&key, value)?])
                };
                keys.into_iter().filter_map(entry).flatten().collect()
            }
            _ => return None,
        };
        (!items.is_empty()).then(|| Self::Container(ty.clone(), items))
    }

    pub fn uses(&self, column: usize) -> bool {
        match self {
            Self::Column(at) | Self::Rows(at) | Self::Number(at, _) => *at == column,
            Self::Literal(_) => false,
            Self::Container(_, items) => items.iter().any(|item| item.uses(column)),
        }
    }

    /// The columns that reach the model as they are, by their dotted names under `name`.
    pub fn tensors(&self, name: &str) -> Vec<(String, usize)> {
        match self {
            Self::Column(at) => vec![(name.to_owned(), *at)],
            Self::Container(Type::Dict(..), entries) => (entries.chunks(2))
                .flat_map(|entry| match entry {
                    [Self::Literal(Literal::Str(key)), item] => {
                        item.tensors(&format!("{name}.{key}"))
                    }
                    _ => Vec::new(),
                })
                .collect(),
            Self::Container(_, items) => (items.iter().enumerate())
                .flat_map(|(index, item)| item.tensors(&format!("{name}.{index}")))
                .collect(),
            Self::Rows(_) | Self::Number(..) | Self::Literal(_) => Vec::new(),
        }
    }

    pub fn value(&self, read: &dyn Fn(usize) -> Result<Tensor>) -> Result<Value> {
        match self {
            Self::Column(column) => Ok(Value::from(&read(*column)?)),
            Self::Rows(column) => Value::container(
                &Type::list(Type::Tensor),
                read(*column)?.f_unbind_copy(0)?.iter().map(Value::from).collect(),
            ),
            Self::Number(column, ty) => Value::from_tensor_as(&read(*column)?, ty),
            Self::Literal(literal) => literal.to_value(),
            Self::Container(ty, items) => Value::container(
                ty,
                items.iter().map(|item| item.value(read)).collect::<Result<_>>()?,
            ),
        }
    }
}
