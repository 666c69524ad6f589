//! The one error type.

use std::path::{Path, PathBuf};

/// The result of any fallible tchpress call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, in a line that names the file, node or key at fault.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file could not be read or written, or is not what it should be.
    #[error("{}: {reason}", path.display())]
    #[non_exhaustive]
    File {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
    },
    /// A file that is not a model which tchpress reads, with the way to make one.
    #[error("{}: {reason}:\n\n{python}", path.display())]
    #[non_exhaustive]
    ModelFormat {
        /// The file.
        path: PathBuf,
        /// What it is instead.
        reason: String,
        /// Lines of Python that write a usable file.
        python: String,
    },
    /// The config is invalid, or does not fit the model.
    #[error("{0}")]
    Config(String),
    /// The data is missing or invalid, or does not fit the model.
    #[error("{0}")]
    Data(String),
    /// The model uses something that tchpress cannot handle.
    #[error("{0}")]
    Model(String),
    /// libtorch refused an operation.
    #[error("{0}")]
    Torch(String),
    /// The exported model does not compute what was simulated.
    #[error("the exported model failed verification: {0}")]
    Verification(String),
    /// Training diverged, or did not reach the accuracy asked for.
    #[error("{0}")]
    Training(String),
    /// No compressed model is within the accuracy budget.
    #[error("the accuracy budget cannot be met: {0}")]
    Budget(String),
    /// No compressed model is as small or as fast as was asked.
    #[error("{0}")]
    Target(String),
    /// A fault in tchpress itself.
    #[error("internal error, please report it: {0}")]
    Internal(String),
}

impl Error {
    pub(crate) fn file(path: &Path, reason: impl ToString) -> Self {
        Self::File { path: path.to_owned(), reason: reason.to_string() }
    }

    pub(crate) fn internal(reason: impl Into<String>) -> Self {
        Self::Internal(reason.into())
    }

    /// Keeps the cause from a libtorch message and drops the traces around it.
    pub(crate) fn torch(message: &str) -> Self {
        let from_interpreter = message.lines().rev().find_map(|line| {
            let (class, cause) = line.split_once(": ")?;
            let is_exception = class.ends_with("Error") || class.ends_with("Exception");
            (is_exception && !class.contains(' ')).then_some(cause)
        });
        let first_line = || message.lines().find(|line| !line.trim().is_empty());
        let cause = from_interpreter.or_else(first_line).unwrap_or("libtorch failed");
        Self::Torch(cause.trim().to_owned())
    }

    /// Says where a libtorch failure happened.
    pub(crate) fn at(self, place: &str) -> Self {
        match self {
            Self::Torch(cause) => Self::Torch(format!("{place}: {cause}")),
            other => other,
        }
    }
}

impl From<tch::TchError> for Error {
    fn from(error: tch::TchError) -> Self {
        match error {
            tch::TchError::Torch(message) => Self::torch(&message),
            other => Self::torch(&other.to_string()),
        }
    }
}

/// The first of the faults that holds.
pub(crate) fn first_fault<'a>(
    faults: impl IntoIterator<Item = (bool, &'a str)>,
) -> Result<(), String> {
    faults.into_iter().find(|(holds, _)| *holds).map_or(Ok(()), |(_, fault)| Err(fault.to_owned()))
}

/// `; did you mean `x`?` if one of `known` is close to `word`, else nothing.
pub(crate) fn suggestion<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    known
        .into_iter()
        .map(|candidate| (strsim::normalized_damerau_levenshtein(word, candidate), candidate))
        .filter(|(likeness, _)| *likeness >= 0.5)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map_or_else(String::new, |(_, nearest)| format!("; did you mean `{nearest}`?"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use rstest::rstest;

    #[rstest]
    #[case("bad shape\nException raised from f at a.cpp:1\nframe #0: c10::Error::Error()")]
    #[case("The following operation failed.\nTraceback:\n  x = f(y)\nRuntimeError: bad shape\n")]
    #[case("\nbad shape")]
    fn libtorch_messages_become_one_line(#[case] message: &str) {
        assert_eq!(Error::torch(message).to_string(), "bad shape");
    }
}
