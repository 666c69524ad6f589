//! A file as text, however an editor saved it.

use crate::error::{Error, Result};
use std::io::Read;
use std::path::Path;

/// UTF-8, or UTF-16 with a byte order mark. Lines come back ending in `\n`.
pub(crate) fn read_text(path: &Path, most_bytes: u64) -> Result<String> {
    if path.is_dir() {
        return Err(Error::file(path, "it is a folder; name a file in it"));
    }
    let too_large = || Error::file(path, format!("it is past the limit of {most_bytes} bytes"));
    let file = std::fs::File::open(path).map_err(|error| Error::file(path, error))?;
    let mut bytes = Vec::new();
    if file.metadata().is_ok_and(|about| about.len() > most_bytes) {
        return Err(too_large());
    }
    if file
        .take(most_bytes + 1)
        .read_to_end(&mut bytes)
        .map_err(|error| Error::file(path, error))? as u64
        > most_bytes
    {
        return Err(too_large());
    }
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    match text.find(|c| c == '\0' || is_malformed && c == char::REPLACEMENT_CHARACTER) {
        Some(at) => Err(Error::file(
            path,
            format!(
                "line {} is not text in UTF-8; save the file as UTF-8",
                text[..at].matches('\n').count() + 1
            ),
        )),
        None => Ok(text),
    }
}
