//! Sorts a folder's files by what they hold.

use crate::error::{Error, Result};
use std::path::{Path, PathBuf};
use walkdir::WalkDir;

const TENSORS: [&str; 3] = ["safetensors", "npz", "npy"];
const IMAGES: [&str; 6] = ["jpg", "jpeg", "jpe", "jfif", "png", "webp"];
const SOUND: [&str; 4] = ["wav", "wave", "flac", "mp3"];
const TEXT: [&str; 6] = ["txt", "text", "csv", "tsv", "jsonl", "ndjson"];

/// Each list is in the order of the names.
pub(super) enum FolderListing {
    Tensors(Vec<PathBuf>),
    Images(Vec<PathBuf>),
    Sound(Vec<PathBuf>),
    Text(Vec<PathBuf>),
}

pub(super) fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

pub(super) fn holds_tensors(path: &Path) -> bool {
    TENSORS.contains(&extension(path).as_str())
}

pub(super) fn holds_sound(path: &Path) -> bool {
    SOUND.contains(&extension(path).as_str())
}

/// What systems leave in folders unasked.
fn is_litter(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    name.starts_with('.') || ["__macosx", "thumbs.db", "desktop.ini"].contains(&name.as_str())
}

/// All that lies under a folder, in the order of the names.
#[derive(Default)]
pub(super) struct Contents {
    pub files: Vec<PathBuf>,
    dangling_links: Vec<PathBuf>,
}

/// A file's contents are that file.
pub(super) fn contents(folder: &Path) -> Result<Contents> {
    let mut contents = Contents::default();
    let entries = WalkDir::new(folder).follow_links(true).sort_by_file_name().into_iter();
    for entry in entries.filter_entry(|entry| entry.depth() == 0 || !is_litter(entry.path())) {
        match entry {
            Ok(entry) if entry.file_type().is_file() => contents.files.push(entry.into_path()),
            Ok(_) => {}
            Err(error) => {
                let path = error.path().unwrap_or(folder);
                match error.io_error() {
                    _ if error.depth() > 0 && is_litter(path) => {}
                    Some(_) if error.depth() > 0 && path.is_symlink() && !path.exists() => {
                        contents.dangling_links.push(path.to_owned());
                    }
                    Some(cause) => return Err(Error::file(path, cause)),
                    None => return Err(Error::file(path, "it links to a folder that holds it")),
                }
            }
        }
    }
    Ok(contents)
}

fn with_extension(paths: &[PathBuf], known: &[&str]) -> Vec<PathBuf> {
    paths.iter().filter(|path| known.contains(&extension(path).as_str())).cloned().collect()
}

/// A dangling link is an error if its name says that it would be read.
fn refuse_missing(dangling_links: &[PathBuf], extensions: &[&str]) -> Result<()> {
    with_extension(dangling_links, extensions).first().map_or(Ok(()), |link| {
        let target = link.read_link().unwrap_or_default();
        Err(Error::file(link, format!("it links to {}, which is missing", target.display())))
    })
}

pub(super) fn list(folder: &Path, has_tokenizer: bool) -> Result<FolderListing> {
    let Contents { files, dangling_links } = contents(folder)?;
    let of = |known: &[&str]| with_extension(&files, known);
    let sound = of(&SOUND);
    let (listing, extensions) = match (of(&TENSORS), of(&IMAGES), of(&TEXT)) {
        (.., text) if has_tokenizer && !text.is_empty() => (FolderListing::Text(text), &TEXT[..]),
        // Tensors beside sound are likely made from it, and a few images its covers.
        (tensors, images, _) if tensors.is_empty() && sound.len() > images.len() => {
            (FolderListing::Sound(sound), &SOUND[..])
        }
        (tensors, images, _) if tensors.len() > images.len() => {
            (FolderListing::Tensors(tensors), &TENSORS[..])
        }
        (_, images, _) if !images.is_empty() => (FolderListing::Images(images), &IMAGES[..]),
        (.., text) => {
            refuse_missing(&dangling_links, &[&TENSORS[..], &IMAGES, &SOUND, &TEXT].concat())?;
            let reason = if text.is_empty() {
                "it holds no JPEG, PNG, WebP, WAV, FLAC, MP3, safetensors, .npz or .npy files"
            } else {
                "it holds text, which needs --tokenizer"
            };
            return Err(Error::file(folder, reason));
        }
    };
    refuse_missing(&dangling_links, extensions)?;
    if let Some(link) = dangling_links.first() {
        tracing::info!(
            "{}: links to nothing are left out, {} in all, such as {}",
            folder.display(),
            dangling_links.len(),
            link.display()
        );
    }
    let (FolderListing::Tensors(taken)
    | FolderListing::Images(taken)
    | FolderListing::Sound(taken)
    | FolderListing::Text(taken)) = &listing;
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
