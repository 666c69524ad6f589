//! What a user says of an argument that is state.

use super::example::InputSpec;
use crate::error::{Error, Result};
use std::str::FromStr;

/// Written `ARGUMENT[=OUTPUT][:1x3x0x64[:f32]]`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct StateSpec {
    /// An argument, or a part of one by its dotted name.
    pub argument: String,
    /// The dotted name of what feeds it, from `output` on.
    pub output: Option<String>,
    /// Of each of its tensors, at the first call for one sample.
    pub first: Option<InputSpec>,
}

impl StateSpec {
    /// What follows the argument in the dotted `name`, if that is the argument or a part of it.
    pub(super) fn rest_of<'a>(&self, name: &'a str) -> Option<&'a str> {
        name.strip_prefix(&self.argument).filter(|rest| rest.is_empty() || rest.starts_with('.'))
    }

    /// The name of the whole argument.
    pub fn root(&self) -> &str {
        self.argument.split('.').next().unwrap_or_default()
    }
}

impl FromStr for StateSpec {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        const MOST_ELEMENTS: i64 = 1 << 28;
        let fault = || {
            Error::Config(format!(
                "`{text}` does not describe a state: write ARGUMENT[=OUTPUT][:SHAPE], such as past=1:1x3x0x64"
            ))
        };
        let (names, shape) = text.split_once(':').map_or((text, None), |(a, b)| (a, Some(b)));
        let (argument, output) = names.split_once('=').map_or((names, None), |(a, b)| (a, Some(b)));
        let first = shape.map(InputSpec::from_str).transpose().map_err(|_| fault())?;
        let grow = |count: i64, size: &i64| count.checked_mul(*size.max(&1)).filter(|_| *size >= 0);
        let elements = first.iter().flat_map(|first| &first.shape).try_fold(1, grow);
        if argument.is_empty() || output == Some("") || elements.is_none_or(|n| n > MOST_ELEMENTS) {
            return Err(fault());
        }
        let in_full = |name: &str| match name == "output" || name.starts_with("output.") {
            true => name.to_owned(),
            false => format!("output.{name}"),
        };
        Ok(Self { argument: argument.to_owned(), output: output.map(in_full), first })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rstest::rstest;

    #[rstest]
    #[case("past", None, None)]
    #[case("past=1", Some("output.1"), None)]
    #[case("past:1x3x0x64", None, Some(vec![1, 3, 0, 64]))]
    #[case("past=output.cache:2x8:f16", Some("output.cache"), Some(vec![2, 8]))]
    fn its_parts_are_read(
        #[case] text: &str,
        #[case] output: Option<&str>,
        #[case] shape: Option<Vec<i64>>,
    ) {
        let spec: StateSpec = text.parse().unwrap();
        assert_eq!((spec.argument.as_str(), spec.output.as_deref()), ("past", output));
        assert_eq!(spec.first.map(|first| first.shape), shape);
    }

    #[rstest]
    fn a_bad_one_is_refused(
        #[values("", "=1", "past=", "past:3,4", "past:-1x4", "past:0x99999999x99999999")]
        text: &str,
    ) {
        let error = text.parse::<StateSpec>().unwrap_err().to_string();
        assert!(error.contains("ARGUMENT[=OUTPUT][:SHAPE]"), "{error}");
    }
}
