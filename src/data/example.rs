//! Inputs given by their shape alone.

use super::column::Column;
use crate::error::{Error, Result};
use std::fmt;
use std::str::FromStr;
use tch::{Device, Kind, Tensor};

const KINDS: [(&str, Kind); 10] = [
    ("f32", Kind::Float),
    ("f64", Kind::Double),
    ("f16", Kind::Half),
    ("bf16", Kind::BFloat16),
    ("i64", Kind::Int64),
    ("i32", Kind::Int),
    ("i16", Kind::Int16),
    ("i8", Kind::Int8),
    ("u8", Kind::Uint8),
    ("bool", Kind::Bool),
];
const MAX_ELEMENTS: i64 = 1 << 28;

/// Written `[NAME=]1x3x224x224[:f32]`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct InputSpec {
    pub name: Option<String>,
    pub shape: Vec<i64>,
    pub kind: Kind,
    /// The value of every element; otherwise noise for floats and 1 for integers.
    pub filler: Option<f64>,
}

/// The name of the column for the unnamed input at `position`.
pub(super) fn positional_name(position: usize) -> String {
    format!("#{position}")
}

impl InputSpec {
    pub fn new(name: Option<String>, shape: Vec<i64>, kind: Kind) -> Self {
        Self { name, shape, kind, filler: None }
    }

    pub(super) fn fill(&self, position: usize) -> Result<Column> {
        let grow = |count: i64, size: &i64| count.checked_mul(*size).filter(|_| *size > 0);
        let count = self.shape.iter().try_fold(1, grow).filter(|count| *count <= MAX_ELEMENTS);
        let count = count.ok_or_else(|| {
            Error::Data(format!("input {self} must have between 1 and {MAX_ELEMENTS} elements"))
        })?;

        let options = (Kind::Double, Device::Cpu);
        let values = match self.filler {
            // A chirp looks like noise, and leaves the caller's random state alone.
            None if super::column::is_float(self.kind) => {
                Tensor::f_arange(count, options)?.f_square()?.f_sin()?
            }
            filler => Tensor::f_full([count], filler.unwrap_or(1.0), options)?,
        };
        let name = self.name.clone().unwrap_or_else(|| positional_name(position));
        Column::in_memory(name, values.f_to_kind(self.kind)?.f_reshape(&self.shape)?)
    }
}

impl FromStr for InputSpec {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (name, rest) =
            text.split_once('=').map_or((None, text), |(n, r)| (Some(n.to_owned()), r));
        let (shape, kind) = rest.split_once(':').unwrap_or((rest, "f32"));
        let shape = shape.split('x').map(str::parse).collect::<Result<_, _>>().map_err(|_| {
            Error::Data(format!("`{text}` is not an input: write [NAME=]1x3x224x224[:f32]"))
        })?;
        let (_, kind) = KINDS.iter().find(|(known, _)| *known == kind).ok_or_else(|| {
            let known = KINDS.map(|(name, _)| name).join(", ");
            Error::Data(format!("`{kind}` is not a type: use one of {known}"))
        })?;
        Ok(Self::new(name, shape, *kind))
    }
}

impl fmt::Display for InputSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(name) = &self.name {
            write!(f, "{name}=")?;
        }
        let shape: Vec<String> = self.shape.iter().map(i64::to_string).collect();
        let kind = KINDS.iter().find(|(_, kind)| *kind == self.kind).map_or("?", |(name, _)| name);
        write!(f, "{}:{kind}", shape.join("x"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rstest::rstest;

    #[rstest]
    #[case("1x3x8x8", "1x3x8x8:f32")]
    #[case("ids=2x16:i64", "ids=2x16:i64")]
    #[case("x.image=4", "x.image=4:f32")]
    fn specs_are_read(#[case] text: &str, #[case] expected: &str) {
        assert_eq!(text.parse::<InputSpec>().unwrap().to_string(), expected);
    }

    #[rstest]
    #[case("1,3", "is not an input")]
    #[case("1x3:float", "is not a type")]
    #[case("0x3", "between 1 and")]
    #[case("99999999999x99999999999", "between 1 and")]
    fn bad_specs_are_explained(#[case] text: &str, #[case] cause: &str) {
        let error = text.parse::<InputSpec>().and_then(|spec| spec.fill(0)).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}
