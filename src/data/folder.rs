//! Sorts a folder's files by what they hold.

use crate::error::{Error, Result};
use std::path::{Path, PathBuf};
use walkdir::{DirEntry, WalkDir};

const TENSORS: [&str; 3] = ["safetensors", "npz", "npy"];
const IMAGES: [&str; 6] = ["jpg", "jpeg", "jpe", "jfif", "png", "webp"];
const TEXT: [&str; 6] = ["txt", "text", "csv", "tsv", "jsonl", "ndjson"];

/// Each list is in the order of the names.
pub(super) enum Listing {
    Tensors(Vec<PathBuf>),
    Images(Vec<PathBuf>),
    Text(Vec<PathBuf>),
}

pub(super) fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

pub(super) fn holds_tensors(path: &Path) -> bool {
    TENSORS.contains(&extension(path).as_str())
}

/// What systems leave in folders unasked.
fn is_litter(entry: &DirEntry) -> bool {
    let name = entry.file_name().to_string_lossy().to_lowercase();
    entry.depth() > 0
        && (name.starts_with('.')
            || ["__macosx", "thumbs.db", "desktop.ini"].contains(&name.as_str()))
}

pub(super) fn files(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in WalkDir::new(folder)
        .follow_links(true)
        .sort_by_file_name()
        .into_iter()
        .filter_entry(|entry| !is_litter(entry))
    {
        let entry = entry.map_err(|error| Error::file(folder, error))?;
        files.extend(entry.file_type().is_file().then(|| entry.into_path()));
    }
    Ok(files)
}

pub(super) fn list(folder: &Path, has_tokenizer: bool) -> Result<Listing> {
    let files = files(folder)?;
    let of = |known: &[&str]| -> Vec<PathBuf> {
        files.iter().filter(|path| known.contains(&extension(path).as_str())).cloned().collect()
    };
    let listing = match (of(&TENSORS), of(&IMAGES), of(&TEXT)) {
        (.., text) if has_tokenizer && !text.is_empty() => Listing::Text(text),
        (tensors, images, _) if tensors.len() > images.len() => Listing::Tensors(tensors),
        (_, images, _) if !images.is_empty() => Listing::Images(images),
        (.., text) if !text.is_empty() => {
            return Err(Error::file(folder, "it holds text, which needs --tokenizer"));
        }
        _ => {
            return Err(Error::file(
                folder,
                "it holds no JPEG, PNG, WebP, safetensors, .npz or .npy files",
            ));
        }
    };
    let (Listing::Tensors(taken) | Listing::Images(taken) | Listing::Text(taken)) = &listing;
    let first_other = files.iter().enumerate().find(|(at, path)| taken.get(*at) != Some(path));
    if let Some((_, path)) = first_other {
        tracing::info!(
            "{}: files of other kinds are left out, {} in all, such as {}",
            folder.display(),
            files.len() - taken.len(),
            path.display()
        );
    }
    Ok(listing)
}
