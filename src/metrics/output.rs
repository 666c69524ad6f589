//! Which of a model's outputs is scored.

use crate::error::{Error, Result};
use crate::libtorch::Value;
use tch::Tensor;

/// Scores for at least this many classes at each position are taken to be over a vocabulary.
const MIN_VOCABULARY: i64 = 1000;

/// The tensor that is `wanted`, as `output.logits` or `logits`, or else the first; with its name.
pub(crate) fn choose_output(result: &Value, wanted: Option<&str>) -> Result<(String, Tensor)> {
    let mut all = result.tensors("output")?;
    let is_wanted = |name: &str| {
        wanted.is_none_or(|wanted| name == wanted || name.strip_prefix("output.") == Some(wanted))
    };
    match (all.iter().position(|(name, _)| is_wanted(name)), wanted) {
        (Some(at), _) => Ok(all.swap_remove(at)),
        (None, Some(wanted)) if !all.is_empty() => {
            let names: Vec<&str> = all.iter().map(|(name, _)| name.as_str()).collect();
            Err(Error::Config(format!(
                "the model has no output `{wanted}`; choose from: {}",
                names.join(", ")
            )))
        }
        _ => Err(Error::Model("the model returns no tensor".to_owned())),
    }
}

pub(crate) fn is_vocabulary(output: &Tensor) -> bool {
    matches!(output.size()[..], [_, _, (MIN_VOCABULARY..)])
}
