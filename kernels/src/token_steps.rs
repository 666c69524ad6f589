//! What a language model does to each token between its layers.

use crate::attention::Heads;
use crate::threads::Tile;
use crate::{Result, ensure, vectorized};

/// The rows that a thread takes at a time.
const ROWS: usize = 16;
/// A float takes about as long as this many 8-bit multiply-adds.
const COST: usize = 16;
const LANES: usize = 16;

/// Divides each row by its root mean square, and multiplies it by `gain`.
pub fn rms_norm(input: &[f32], gain: &[f32], epsilon: f32, output: &mut [f32]) -> Result<()> {
    let width = gain.len();
    let fits = width > 0 && input.len().is_multiple_of(width) && input.len() == output.len();
    ensure(fits, "the input does not fit the gain")?;
    Tile::whole(output, width).share_out([ROWS, width], input.len() * COST, |mut tile| {
        for row in tile.rows.clone() {
            normalise(&input[row * width..][..width], gain, epsilon, tile.row(row));
        }
    });
    Ok(())
}

vectorized! {
    fn normalise(row: &[f32], gain: &[f32], epsilon: f32, output: &mut [f32]) {
        let (vectors, rest) = row.as_chunks::<LANES>();
        let mut squares = [0.0; LANES];
        for vector in vectors {
            for (square, value) in squares.iter_mut().zip(vector) {
                *square += value * value;
            }
        }
        let total = squares.iter().sum::<f32>() + rest.iter().map(|value| value * value).sum::<f32>();
        let factor = (total / row.len() as f32 + epsilon).sqrt().recip();
        for ((element, value), gain) in output.iter_mut().zip(row).zip(gain) {
            *element = value * factor * gain;
        }
    }
}

/// `input * cosines + swapped * sines`, where `swapped` has the halves of each row exchanged. All have
/// the sizes `[samples, heads, tokens, width]`, and `output` is contiguous.
pub fn rotate(
    [input, cosines, sines]: [Heads; 3],
    [heads, tokens, width]: [usize; 3],
    output: &mut [f32],
) -> Result<()> {
    ensure(width.is_multiple_of(2) && heads * tokens * width > 0, "a head's width must be even")?;
    let work = output.len() * COST;
    Tile::whole(output, width).share_out([ROWS, width], work, |mut tile| {
        for row in tile.rows.clone() {
            let head = [row / tokens / heads, row / tokens % heads];
            let [input, cosines, sines] =
                [input, cosines, sines].map(|all| all.row(head, row % tokens, width));
            rotate_row(input, cosines, sines, tile.row(row));
        }
    });
    Ok(())
}

vectorized! {
    fn rotate_row(input: &[f32], cosines: &[f32], sines: &[f32], output: &mut [f32]) {
        let half = input.len() / 2;
        for (own, other) in [(0, half), (half, 0)] {
            let straight = input[own..].iter().zip(&cosines[own..]);
            let turned = input[other..].iter().zip(&sines[own..]);
            for ((element, (a, cosine)), (b, sine)) in output[own..own + half].iter_mut().zip(straight).zip(turned) {
                *element = a * cosine + b * sine;
            }
        }
    }
}
