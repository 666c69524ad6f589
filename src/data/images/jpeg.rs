//! Notices a JPEG file that is cut short, which the decoder completes without a word.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

/// The byte before each marker.
const ESCAPE: u8 = 0xff;
const START_OF_IMAGE: u8 = 0xd8;
const END_OF_IMAGE: u8 = 0xd9;

/// Warns once for each file, though one folder may serve as several datasets.
pub(super) fn warn_if_cut_short(path: &Path) -> io::Result<()> {
    static NAMED: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
    if is_cut_short(BufReader::new(File::open(path)?))?
        && NAMED.lock().unwrap_or_else(PoisonError::into_inner).insert(path.canonicalize()?)
    {
        tracing::warn!(
            "{}: the JPEG file is cut short, so a part of its picture is made up",
            path.display()
        );
    }
    Ok(())
}

fn is_cut_short(mut file: impl BufRead) -> io::Result<bool> {
    if !file.fill_buf()?.starts_with(&[ESCAPE, START_OF_IMAGE]) {
        return Ok(false);
    }
    match skip_to_end_of_image(file) {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(true),
        outcome => outcome.map(|()| false),
    }
}

/// The file's last bytes do not tell: cameras append more, and a thumbnail has an end of its own.
fn skip_to_end_of_image(mut file: impl BufRead) -> io::Result<()> {
    loop {
        file.skip_until(ESCAPE)?;
        let mut marker = [ESCAPE];
        while marker == [ESCAPE] {
            file.read_exact(&mut marker)?;
        }
        match marker[0] {
            END_OF_IMAGE => return Ok(()),
            // An escaped byte of the picture, and the markers that begin no segment.
            0x00 | 0x01 | 0xd0..=START_OF_IMAGE => {}
            _ => {
                let mut length = [0; 2];
                file.read_exact(&mut length)?;
                let rest = u16::from_be_bytes(length).saturating_sub(2);
                io::copy(&mut file.by_ref().take(rest.into()), &mut io::sink())?;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_cut_is_noticed_and_a_trailer_is_none() {
        let picture = image::RgbImage::from_fn(24, 24, |x, y| [(x * y) as u8, 255, x as u8].into());
        let mut plain = io::Cursor::new(Vec::new());
        picture.write_to(&mut plain, image::ImageFormat::Jpeg).unwrap();
        let thumbnail = [ESCAPE, 0xe1, 0, 6, ESCAPE, START_OF_IMAGE, ESCAPE, END_OF_IMAGE];
        let whole = [&plain.get_ref()[..2], &thumbnail, &plain.get_ref()[2..]].concat();
        assert!((2..whole.len()).all(|length| is_cut_short(&whole[..length]).unwrap()));
        assert!(!is_cut_short(&whole[..]).unwrap());
        assert!(!is_cut_short(&[&whole[..], b"a video"].concat()[..]).unwrap());
    }
}
