//! Writing a file so that it appears whole or not at all.

use crate::error::{Error, Result};
use std::io::{self, Write};
use std::path::Path;

/// An existing file at `path` is replaced only once the new one has been written and read back.
pub(crate) fn write_atomically(path: &Path, bytes: &[u8]) -> Result<()> {
    write(path, bytes).map_err(|error| {
        // tempfile's own message names the temporary file, which means nothing to a user.
        let cause = error.to_string();
        let cause = cause.split(" at path ").next().unwrap_or_default();
        Error::file(path, format!("it cannot be written: {cause}"))
    })
}

/// How the name of the file that is being written starts.
pub(crate) fn temporary_prefix(path: &Path) -> String {
    let name: String =
        path.file_name().unwrap_or_default().to_string_lossy().chars().take(32).collect();
    format!(".{name}.partial-")
}

fn write(path: &Path, bytes: &[u8]) -> io::Result<()> {
    // Writing through a link keeps the link.
    let path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    let existing = path.metadata().ok();
    if existing.as_ref().is_some_and(|existing| !existing.is_file()) {
        return Err(io::Error::other("it exists and is not a plain file"));
    }
    let folder = path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
    // Created like any other file, where tempfile would make it private.
    let create = |path: &Path| std::fs::File::create_new(path);
    let mut file =
        tempfile::Builder::new().prefix(&temporary_prefix(&path)).make_in(folder, create)?;
    if let Some(existing) = existing {
        file.as_file().set_permissions(existing.permissions())?;
    }
    file.write_all(bytes)?;
    file.as_file().sync_all()?;
    if std::fs::read(file.path())? != bytes {
        return Err(io::Error::other("it reads back differently"));
    }
    file.persist(&path).map(drop).map_err(|error| error.error)
}
