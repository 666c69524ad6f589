//! Values to and from the forms that the rest of the world uses.

use super::{Argument, Signature, Tag, Type, Value};
use crate::error::{Error, Result};
use tch::{Device, IValue, Kind, Tensor};

/// A call's arguments as a user gave them.
#[derive(Debug)]
pub(crate) struct GivenCall(pub Vec<IValue>);

// SAFETY: `IValue` lacks `Send` only for its pointer to an object, which is owned like a `Value`.
unsafe impl Send for GivenCall {}

/// All elements in order, from any device and of any real type.
pub(crate) fn to_f64s(tensor: &Tensor) -> Result<Vec<f64>> {
    Ok(Vec::try_from(tensor.f_to_device(Device::Cpu)?.f_to_kind(Kind::Double)?.f_flatten(0, -1)?)?)
}

impl Value {
    /// Converts `value` to `ty`, passing each tensor through `on_tensor`.
    pub fn from_ivalue(
        value: &IValue,
        ty: &Type,
        on_tensor: &dyn Fn(&Tensor) -> Result<Tensor>,
    ) -> Result<Self> {
        let convert = |value, ty| Self::from_ivalue(value, ty, on_tensor);
        let tensor = |tensor| Ok(Self::from(&on_tensor(tensor)?));
        let items: Result<Vec<Self>> = match (value, ty) {
            (IValue::None, Type::None | Type::Optional(_)) => return Ok(Self::none()),
            (_, Type::Optional(inner)) => return convert(value, inner),
            (IValue::Tensor(value), Type::Tensor) => return tensor(value),
            (IValue::Bool(value), Type::Bool) => return Ok((*value).into()),
            (IValue::Int(value), Type::Int | Type::Number) => return Ok((*value).into()),
            (IValue::Int(value), Type::Float) => return Ok((*value as f64).into()),
            (IValue::Double(value), Type::Float | Type::Number) => return Ok((*value).into()),
            (IValue::String(value), Type::Str) => return Ok(value.as_str().into()),
            (IValue::Device(value), Type::Device) => return Self::device(*value),
            (IValue::TensorList(items), Type::List(item)) if **item == Type::Tensor => {
                items.iter().map(tensor).collect()
            }
            (IValue::IntList(items), Type::List(item)) if **item == Type::Int => {
                Ok(items.iter().map(|&item| item.into()).collect())
            }
            (IValue::DoubleList(items), Type::List(item)) if **item == Type::Float => {
                Ok(items.iter().map(|&item| item.into()).collect())
            }
            (IValue::BoolList(items), Type::List(item)) if **item == Type::Bool => {
                Ok(items.iter().map(|&item| item.into()).collect())
            }
            (IValue::StringList(items), Type::List(item)) if **item == Type::Str => {
                Ok(items.iter().map(|item| item.as_str().into()).collect())
            }
            (IValue::GenericList(items), Type::List(ty)) => {
                items.iter().map(|item| convert(item, ty)).collect()
            }
            (
                IValue::Tuple(items) | IValue::GenericList(items),
                Type::Tuple { items: types, .. },
            ) if items.len() == types.len() => {
                items.iter().zip(types).map(|(item, ty)| convert(item, ty)).collect()
            }
            (IValue::GenericDict(entries), Type::Dict(key_type, value_type)) => entries
                .iter()
                .flat_map(|(key, value)| [convert(key, key_type), convert(value, value_type)])
                .collect(),
            _ => return Err(Error::Data(format!("an argument is not of the model's type {ty}"))),
        };
        Self::container(ty, items?)
    }

    /// The tensor's values as a number, or as nested lists of numbers.
    pub fn from_tensor_as(tensor: &Tensor, ty: &Type) -> Result<Self> {
        Ok(match ty {
            Type::List(item) => {
                let rows =
                    tensor.f_unbind(0)?.into_iter().map(|row| Self::from_tensor_as(&row, item));
                Self::container(ty, rows.collect::<Result<_>>()?)?
            }
            Type::Float => tensor.f_double_value(&[])?.into(),
            Type::Bool => (tensor.f_int64_value(&[])? != 0).into(),
            _ => tensor.f_int64_value(&[])?.into(),
        })
    }

    pub fn to_ivalue(&self) -> Result<IValue> {
        Ok(match self.tag() {
            Tag::None => IValue::None,
            Tag::Bool => IValue::Bool(self.bool()?),
            Tag::Int => IValue::Int(self.int()?),
            Tag::Float => IValue::Double(self.float()?),
            Tag::Str => IValue::String(self.string()?),
            Tag::Tensor => IValue::Tensor(self.tensor()?),
            Tag::Tuple => IValue::Tuple(self.map(Self::to_ivalue)?),
            Tag::List => match self.ty()? {
                ty if ty == Type::list(Type::Tensor) => IValue::TensorList(self.map(Self::tensor)?),
                ty if ty == Type::list(Type::Int) => IValue::IntList(self.map(Self::int)?),
                ty if ty == Type::list(Type::Float) => IValue::DoubleList(self.map(Self::float)?),
                ty if ty == Type::list(Type::Bool) => IValue::BoolList(self.map(Self::bool)?),
                _ => IValue::GenericList(self.map(Self::to_ivalue)?),
            },
            Tag::Dict => IValue::GenericDict(
                self.items()?
                    .chunks_exact(2)
                    .map(|entry| Ok((entry[0].to_ivalue()?, entry[1].to_ivalue()?)))
                    .collect::<Result<_>>()?,
            ),
            Tag::Device if self.device_name()? == "cpu" => IValue::Device(Device::Cpu),
            Tag::Device | Tag::Other => {
                return Err(Error::Model(format!("a {} cannot be returned", self.ty()?)));
            }
        })
    }

    /// Every tensor inside, in order, each under its dotted key below `name`.
    pub fn tensors(&self, name: &str) -> Result<Vec<(String, Tensor)>> {
        let children: Vec<(String, Self)> = match self.tag() {
            Tag::List | Tag::Tuple => {
                self.items()?.into_iter().enumerate().map(|(i, v)| (i.to_string(), v)).collect()
            }
            Tag::Dict => self
                .items()?
                .chunks_exact(2)
                .map(|entry| {
                    let key = entry[0].string().or_else(|_| entry[0].int().map(|i| i.to_string()));
                    (key.unwrap_or_default(), entry[1].clone())
                })
                .collect(),
            _ => return Ok(self.as_tensor().map(|t| (name.to_owned(), t)).into_iter().collect()),
        };
        let mut tensors = Vec::new();
        for (key, child) in children {
            tensors.extend(child.tensors(&format!("{name}.{key}"))?);
        }
        Ok(tensors)
    }
}

impl Signature {
    /// Those among a call's `values`, by their dotted names.
    pub fn tensors(&self, values: &[Value]) -> Result<Vec<(String, Tensor)>> {
        let mut tensors = Vec::new();
        for (argument, value) in self.arguments.iter().zip(values) {
            tensors.extend(value.tensors(&argument.name)?);
        }
        Ok(tensors)
    }

    /// The method's arguments from the leading ones that are given; the rest take their defaults.
    pub fn bind(
        &self,
        given: &[IValue],
        on_tensor: &dyn Fn(&Tensor) -> Result<Tensor>,
    ) -> Result<Vec<Value>> {
        let method = &self.name;
        let count = self.arguments.len();
        if given.len() > count {
            return Err(Error::Data(format!(
                "`{method}` takes {count} arguments, not {}",
                given.len()
            )));
        }
        let bind = |(position, argument): (usize, &Argument)| match (
            given.get(position),
            &argument.default,
        ) {
            (Some(value), _) => Value::from_ivalue(value, &argument.ty, on_tensor),
            (None, Some(default)) => default.to_value(),
            (None, None) => {
                Err(Error::Data(format!("`{method}` needs its argument `{}`", argument.name)))
            }
        };
        self.arguments.iter().enumerate().map(bind).collect()
    }
}
