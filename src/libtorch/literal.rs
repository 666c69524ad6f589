//! Constants that hold no tensor.

use super::{Tag, Type, Value};
use crate::error::Result;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Literal {
    None,
    Bool(bool),
    Int(i64),
    Float(#[serde(with = "float_text")] f64),
    Str(String),
    Device(String),
    Ints(Vec<i64>),
    /// Any other list, tuple or dict, with items as [`Value::items`] gives them.
    Container(Type, Vec<Literal>),
}

impl Literal {
    /// As TorchScript passes that memory format.
    pub const CHANNELS_LAST: Self = Self::Int(2);

    /// Nothing if `value` holds a tensor or an object.
    pub fn from_value(value: &Value) -> Result<Option<Self>> {
        Ok(Some(match value.tag() {
            Tag::None => Self::None,
            Tag::Bool => Self::Bool(value.bool()?),
            Tag::Int => Self::Int(value.int()?),
            Tag::Float => Self::Float(value.float()?),
            Tag::Str => Self::Str(value.string()?),
            Tag::Device => Self::Device(value.device_name()?),
            Tag::List if value.ty()? == Type::list(Type::Int) => Self::Ints(value.map(Value::int)?),
            Tag::List | Tag::Tuple | Tag::Dict => {
                let items: Option<Vec<Self>> = value.map(Self::from_value)?.into_iter().collect();
                let Some(items) = items else { return Ok(None) };
                Self::Container(value.ty()?, items)
            }
            Tag::Tensor | Tag::Other => return Ok(None),
        }))
    }

    /// TorchScript passes a tensor's type as a number. tch lists them in that order, but for a gap
    /// before the 8-bit floats.
    pub fn of_kind(kind: tch::Kind) -> Self {
        Self::Int(kind as i64 + if kind as i64 > tch::Kind::BFloat16 as i64 { 7 } else { 0 })
    }

    pub fn to_value(&self) -> Result<Value> {
        Ok(match self {
            Self::None => Value::none(),
            Self::Bool(value) => (*value).into(),
            Self::Int(value) => (*value).into(),
            Self::Float(value) => (*value).into(),
            Self::Str(value) => value.as_str().into(),
            Self::Device(name) => Value::named_device(name)?,
            Self::Ints(items) => {
                Value::container(&Type::list(Type::Int), items.iter().map(|&i| i.into()).collect())?
            }
            Self::Container(ty, items) => {
                Value::container(ty, items.iter().map(Self::to_value).collect::<Result<_>>()?)?
            }
        })
    }

    pub fn as_bool(&self) -> Option<bool> {
        if let Self::Bool(value) = self { Some(*value) } else { None }
    }

    pub fn as_int(&self) -> Option<i64> {
        if let Self::Int(value) = self { Some(*value) } else { None }
    }

    pub fn as_number(&self) -> Option<f64> {
        if let Self::Float(value) = self { Some(*value) } else { Some(self.as_int()? as f64) }
    }

    pub fn as_str(&self) -> Option<&str> {
        if let Self::Str(value) = self { Some(value) } else { None }
    }

    pub fn as_ints(&self) -> Option<&[i64]> {
        if let Self::Ints(items) = self { Some(items) } else { None }
    }
}

impl std::fmt::Display for Literal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::None => f.write_str("None"),
            Self::Bool(value) => f.write_str(if *value { "True" } else { "False" }),
            Self::Int(value) => write!(f, "{value}"),
            Self::Float(value) => write!(f, "{value:?}"),
            Self::Str(text) | Self::Device(text) => write!(f, "{text:?}"),
            Self::Ints(items) => write!(f, "{items:?}"),
            Self::Container(_, items) => {
                write!(f, "[{}]", items.iter().map(Self::to_string).collect::<Vec<_>>().join(", "))
            }
        }
    }
}

/// JSON numbers cannot be infinite, and attention masks are.
mod float_text {
    use serde::{Deserialize, Deserializer, Serializer, de::Error};

    pub fn serialize<S: Serializer>(value: &f64, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&format!("{value:?}"))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<f64, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(D::Error::custom)
    }
}
