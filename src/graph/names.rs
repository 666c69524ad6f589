//! A shorter spelling of nodes' names, for the terminal.

use regex::{Captures, Regex};
use std::sync::LazyLock;

/// The model's class and the modules that a node lies in.
static MODULES: LazyLock<Option<Regex>> =
    LazyLock::new(|| Regex::new(r"\w+((?:/\w+\[[^\[\]]+\])+)/").ok());

/// Spells each node in `text` by its module's path in PyTorch, so that
/// `Net/Sequential[body]/Conv2d[0]/conv2d_0` becomes `body.0/conv2d_0`.
pub(crate) fn with_short_names(text: &str) -> String {
    let path = |found: &Captures| {
        let attributes: Vec<&str> = found[1].split(['[', ']']).skip(1).step_by(2).collect();
        attributes.join(".") + "/"
    };
    MODULES.as_ref().map_or(text.to_owned(), |modules| modules.replace_all(text, path).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;
    use rstest::rstest;

    #[rstest]
    #[case("Net/Sequential[body]/Conv2d[0]/conv2d_0|WEIGHT", "body.0/conv2d_0|WEIGHT")]
    #[case("at Net/Linear[a]/linear_0, Net/Linear[b]/linear_0", "at a/linear_0, b/linear_0")]
    #[case("Net/relu_0", "Net/relu_0")]
    #[case("/nncf_model_input_0", "/nncf_model_input_0")]
    fn classes_are_left_out(#[case] text: &str, #[case] expected: &str) {
        assert_eq!(with_short_names(text), expected);
    }
}
