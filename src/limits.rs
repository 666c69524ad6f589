//! The largest inputs that are read. Each is far above real use; `docs/data.md` lists them.

use std::ops::RangeInclusive;

pub(crate) const CONFIG_BYTES: u64 = 16 << 20;
pub(crate) const CONFIG_NESTING: usize = 64;
pub(crate) const SWEEP_POINTS: usize = 10_000;
pub(crate) const GRAPH_NODES: usize = 500_000;
/// In TorchScript, where constants and attributes count too.
pub(crate) const SCRIPT_STATEMENTS: usize = 10 * GRAPH_NODES;
/// Of branches, loops and calls within each other.
pub(crate) const GRAPH_NESTING: usize = 128;
/// For one file of code or JSON in a model's archive.
pub(crate) const GRAPH_TEXT_BYTES: u64 = 512 << 20;
/// An archive may expand to this many bytes, or to `ARCHIVE_RATIO` times its size.
pub(crate) const ARCHIVE_BYTES: u64 = 1 << 30;
pub(crate) const ARCHIVE_RATIO: u64 = 100;
pub(crate) const IMAGE_PIXELS: u64 = 250_000_000;
/// Of an image as a model gets it.
pub(crate) const IMAGE_SIDE: u32 = 8192;
/// In Hz, of a file and of what a model gets.
pub(crate) const SAMPLE_RATES: RangeInclusive<u32> = 1_000..=384_000;
/// Of a sound as a model gets it. A file may be longer.
pub(crate) const SOUND_SECONDS: RangeInclusive<f64> = 0.001..=600.0;
pub(crate) const MEL_BINS: u32 = 512;
/// The most windows of a spectrogram that one sample lies in.
pub(crate) const WINDOW_OVERLAPS: u32 = 16;
pub(crate) const TEXT_BYTES: u64 = 4 << 30;
/// In one list of a model's state.
pub(crate) const STATE_TENSORS: usize = 4096;
pub(crate) const TOKENS: usize = 1 << 20;

/// How deep the brackets of JSON go, outside its strings and comments.
pub(crate) fn json_nesting(text: &str) -> usize {
    let mut depth = 0usize;
    let mut deepest = 0;
    let mut rest = text.as_bytes();
    while let [first, tail @ ..] = rest {
        rest = match (first, tail) {
            (b'"' | b'\'', _) => {
                let mut is_escaped = false;
                let end = tail.iter().position(|byte| {
                    let was_escaped = std::mem::take(&mut is_escaped);
                    is_escaped = !was_escaped && *byte == b'\\';
                    !was_escaped && byte == first
                });
                end.map_or(&[], |end| &tail[end + 1..])
            }
            (b'/', [b'/', ..]) => {
                tail.iter().position(|byte| *byte == b'\n').map_or(&[], |end| &tail[end..])
            }
            (b'/', [b'*', inside @ ..]) => inside
                .windows(2)
                .position(|pair| pair == b"*/")
                .map_or(&[], |end| &inside[end + 2..]),
            _ => {
                depth = (depth + usize::from(b"[{".contains(first)))
                    .saturating_sub(b"]}".contains(first).into());
                deepest = deepest.max(depth);
                tail
            }
        };
    }
    deepest
}
