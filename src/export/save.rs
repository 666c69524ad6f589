//! Writing a file so that it appears whole or not at all.

use crate::error::{Error, Result};
use crate::scratch::folder_of;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

const CHUNK_BYTES: u64 = 1 << 20;

/// Fills a buffer with what a file is to hold from an offset on.
type ReadAt<'a> = &'a dyn Fn(&mut [u8], u64) -> io::Result<()>;

/// An existing file at `path` is replaced only once the new one has been written and read back.
pub(crate) fn write_atomically(path: &Path, bytes: &[u8]) -> Result<()> {
    save(path, bytes.len() as u64, &|buffer, offset| (&bytes[offset as usize..]).read_exact(buffer))
}

/// The same for the first `size` bytes of another file.
pub(super) fn copy_atomically(path: &Path, source: &File, size: u64) -> Result<()> {
    save(path, size, &|buffer, offset| source.read_exact_at(buffer, offset))
}

fn save(path: &Path, size: u64, contents: ReadAt) -> Result<()> {
    write(path, size, contents).map_err(|error| {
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

fn each_chunk(
    size: u64,
    contents: ReadAt,
    mut visit: impl FnMut(&[u8], u64) -> io::Result<()>,
) -> io::Result<()> {
    let mut chunk = Vec::new();
    for offset in (0..size).step_by(CHUNK_BYTES as usize) {
        chunk.resize(CHUNK_BYTES.min(size - offset) as usize, 0);
        contents(&mut chunk, offset)?;
        visit(&chunk, offset)?;
    }
    Ok(())
}

fn write(path: &Path, size: u64, contents: ReadAt) -> io::Result<()> {
    // Writing through a link keeps the link.
    let path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    let existing = path.metadata().ok();
    if existing.as_ref().is_some_and(|existing| !existing.is_file()) {
        return Err(io::Error::other("it exists and is not a plain file"));
    }
    let folder = folder_of(&path);
    let fill = |file: &File| {
        existing.iter().try_for_each(|existing| file.set_permissions(existing.permissions()))?;
        each_chunk(size, contents, |chunk, offset| file.write_all_at(chunk, offset))?;
        file.sync_all()?;
        each_chunk(size, contents, |chunk, offset| {
            let mut read = vec![0; chunk.len()];
            file.read_exact_at(&mut read, offset)?;
            if read == chunk { Ok(()) } else { Err(io::Error::other("it reads back differently")) }
        })
    };
    let prefix = temporary_prefix(&path);
    let mut named = tempfile::Builder::new();
    named.prefix(&prefix);
    #[cfg(target_os = "linux")]
    if let Some(whole) = fill_before_naming(folder, &named, fill)? {
        return whole.persist(&path).map_err(|error| error.error);
    }
    // Created like any other file, where tempfile would make it private.
    let file = named.make_in(folder, |name| File::create_new(name))?;
    fill(file.as_file())?;
    file.persist(&path).map(drop).map_err(|error| error.error)
}

/// A file that has no name until it is whole leaves nothing behind, even on SIGKILL. Only Linux has
/// those, and not on every file system.
#[cfg(target_os = "linux")]
fn fill_before_naming(
    folder: &Path,
    named: &tempfile::Builder,
    fill: impl Fn(&File) -> io::Result<()>,
) -> io::Result<Option<tempfile::NamedTempFile<()>>> {
    use rustix::fs::{AtFlags, CWD, Mode, OFlags, linkat, open};
    use std::os::fd::AsRawFd;

    let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
    let Ok(file) = open(folder, flags, Mode::from(0o666)).map(File::from) else { return Ok(None) };
    fill(&file)?;
    let nameless = format!("/proc/self/fd/{}", file.as_raw_fd());
    let link = |name: &Path| Ok(linkat(CWD, &nameless, CWD, name, AtFlags::SYMLINK_FOLLOW)?);
    Ok(named.make_in(folder, link).ok())
}
