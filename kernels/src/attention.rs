//! Scaled dot-product attention for short sequences and single queries, on which libtorch's own spends most of its time
//! setting up small matrix products.

use crate::threads::Tile;
use crate::{Result, ensure};
use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, Simd, SimdOp, SimdUnaryOp};
use rten_vecmath::Exp;

/// A head's width is a multiple of this.
const LANES: usize = 16;
/// The queries that are computed together.
const ROWS: usize = 6;
/// One multiply-add here takes about as long as this many of 8 bits.
const COST: usize = 16;

const LEAST_EXPONENT: f32 = -60.0;

/// A `[samples, heads, rows, columns]` tensor whose columns lie side by side.
#[derive(Clone, Copy)]
pub struct Heads<'a> {
    pub values: &'a [f32],
    pub strides: [usize; 3],
}

impl<'a> Heads<'a> {
    #[inline(always)]
    pub fn row(self, [sample, head]: [usize; 2], row: usize, length: usize) -> &'a [f32] {
        &self.values[sample * self.strides[0] + head * self.strides[1] + row * self.strides[2]..]
            [..length]
    }
}

pub struct Attention<'a> {
    pub queries: Heads<'a>,
    pub keys: Heads<'a>,
    pub values: Heads<'a>,
    /// Added to the scores. A query whose scores are all minus infinity gives zeros.
    pub mask: Option<Heads<'a>>,
    pub sizes: Sizes,
    pub scale: f32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Sizes {
    pub heads: usize,
    pub queries: usize,
    pub keys: usize,
    /// Of one head.
    pub width: usize,
    /// This many heads in a row read the same head of the keys and values.
    pub sharing: usize,
}

impl Attention<'_> {
    /// `output` is `[samples, queries, heads, width]`.
    pub fn run(&self, output: &mut [f32]) -> Result<()> {
        let Sizes { heads, queries, keys, width, sharing } = self.sizes;
        let fits = width.is_multiple_of(LANES) && heads * queries * width * sharing > 0;
        ensure(fits, "a head's width must be a multiple of 16")?;
        let work = output.len() * keys * 2 * COST;
        Tile::whole(output, heads * width).share_out([queries, width], work, |tile| {
            let head = [tile.rows.start / queries, tile.columns.start / width];
            Attend { attention: self, head, output: tile }.dispatch();
        });
        Ok(())
    }

    /// The keys up to the last that some query attends to, which leaves out padding on the right.
    #[inline(always)]
    fn keys_in_use(&self, head: [usize; 2]) -> usize {
        let Some(mask) = self.mask else { return self.sizes.keys };
        (0..self.sizes.queries).fold(0, |used, query| {
            let rest = &mask.row(head, query, self.sizes.keys)[used..];
            match is_all_masked(rest) {
                true => used,
                false => {
                    used + rest
                        .iter()
                        .rposition(|added| *added != f32::NEG_INFINITY)
                        .map_or(0, |at| at + 1)
                }
            }
        })
    }
}

/// It does not stop early, so that it compiles to vector instructions.
#[inline(always)]
fn is_all_masked(scores: &[f32]) -> bool {
    scores.iter().fold(true, |all, score| all & (*score == f32::NEG_INFINITY))
}

/// Some `rows` times a matrix of one vector's width.
#[inline(always)]
fn multiply<I: Isa>(isa: I, [a, b, c, d, e, f]: [&[f32]; ROWS], matrix: &[f32]) -> [I::F32; ROWS] {
    let ops = isa.f32();
    let mut sums = [ops.zero(); ROWS];
    // Zipping leaves no bounds to check.
    let columns = a.iter().zip(b).zip(c).zip(d).zip(e).zip(f);
    for ((((((a, b), c), d), e), f), vector) in columns.zip(matrix.chunks_exact(ops.len())) {
        let vector = ops.load(vector);
        for (sum, factor) in sums.iter_mut().zip([*a, *b, *c, *d, *e, *f]) {
            *sum = ops.mul_add(vector, ops.splat(factor), *sum);
        }
    }
    sums
}

/// Turns `scores` into weights, and returns what those must be multiplied by to sum to 1.
#[inline(always)]
fn exponentiate<I: Isa>(isa: I, scores: &mut [f32]) -> f32 {
    let ops = isa.f32();
    let mut largest = ops.splat(f32::MIN);
    for vector in scores.chunks_exact(ops.len()) {
        largest = ops.max(largest, ops.load(vector));
    }
    let larger = |a: f32, b: &f32| if a > *b { a } else { *b };
    let largest = ops.splat(largest.to_array().as_ref().iter().fold(f32::MIN, larger));
    let mut total = ops.zero();
    for vector in scores.chunks_exact_mut(ops.len()) {
        // Far below the largest, a weight would be a subnormal number, which is slow to compute.
        let distance = ops.sub(ops.load(vector), largest);
        let is_lost = ops.lt(distance, ops.splat(LEAST_EXPONENT));
        let power = Exp::apply(isa, ops.select(ops.zero(), distance, is_lost));
        let weights = ops.select(ops.zero(), power, is_lost);
        total = ops.add(total, weights);
        ops.store(weights, vector);
    }
    let total = ops.sum(total);
    if total == 0.0 { 0.0 } else { total.recip() }
}

/// One head of one sample.
struct Attend<'a, 'b> {
    attention: &'a Attention<'a>,
    head: [usize; 2],
    output: Tile<'b, f32>,
}

impl SimdOp for Attend<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let Self { attention, head, mut output } = self;
        let Sizes { queries, width, sharing, .. } = attention.sizes;
        let shared = [head[0], head[1] / sharing];
        if queries == 1 {
            return attend_once(isa, attention, [head, shared], output.row(output.rows.start));
        }
        let ops = isa.f32();
        let lanes = ops.len();
        let count = attention.keys_in_use(head).max(1);
        let padded = count.next_multiple_of(lanes);
        // Both are cut into matrices of one vector's width: the keys by keys, the values by channels.
        let mut room = vec![0.0; padded * (2 * width + ROWS)];
        let (keys, room) = room.split_at_mut(padded * width);
        let (values, scores) = room.split_at_mut(padded * width);
        for at in 0..count {
            let matrix = &mut keys[at / lanes * lanes * width..];
            for (vector, channel) in
                matrix.chunks_exact_mut(lanes).zip(attention.keys.row(shared, at, width))
            {
                vector[at % lanes] = *channel;
            }
            for (part, vector) in
                attention.values.row(shared, at, width).chunks_exact(lanes).enumerate()
            {
                ops.store(ops.load(vector), &mut values[(part * count + at) * lanes..]);
            }
        }
        for start in (0..queries).step_by(ROWS) {
            let rows = ROWS.min(queries - start);
            let mut block: [&[f32]; ROWS] = Default::default();
            for (row, own) in block.iter_mut().enumerate() {
                // A last block that falls short repeats its last query.
                *own = attention.queries.row(head, start + row.min(rows - 1), width);
            }
            for (part, keys) in keys.chunks_exact(width * lanes).enumerate() {
                for (row, products) in multiply(isa, block, keys).into_iter().enumerate() {
                    let scaled = ops.mul(products, ops.splat(attention.scale));
                    ops.store(scaled, &mut scores[row * padded + part * lanes..]);
                }
            }
            let mut shares = [0.0; ROWS];
            for (row, scores) in scores.chunks_exact_mut(padded).enumerate().take(rows) {
                let mask = attention.mask.map(|mask| mask.row(head, start + row, count));
                add_mask(isa, scores, mask, count);
                shares[row] = exponentiate(isa, scores);
            }
            let mut weights: [&[f32]; ROWS] = Default::default();
            weights.iter_mut().zip(scores.chunks_exact(padded)).for_each(|(own, row)| *own = row);
            for (part, values) in values.chunks_exact(count * lanes).take(width / lanes).enumerate()
            {
                for (row, mixed) in
                    multiply(isa, weights, values).into_iter().enumerate().take(rows)
                {
                    let at = output.rows.start + start + row;
                    ops.store(
                        ops.mul(mixed, ops.splat(shares[row])),
                        &mut output.row(at)[part * lanes..],
                    );
                }
            }
        }
    }
}

/// For the one query of a step of decoding, which reads the cache where it lies.
#[inline(always)]
fn attend_once<I: Isa>(
    isa: I,
    attention: &Attention,
    [head, shared]: [[usize; 2]; 2],
    output: &mut [f32],
) {
    let Sizes { keys: count, width, .. } = attention.sizes;
    let ops = isa.f32();
    let lanes = ops.len();
    let query = attention.queries.row(head, 0, width);
    let mut scores = vec![0.0; count.next_multiple_of(lanes)];
    for (at, score) in scores.iter_mut().enumerate().take(count) {
        let key = attention.keys.row(shared, at, width);
        let mut sum = ops.zero();
        for (query, key) in query.chunks_exact(lanes).zip(key.chunks_exact(lanes)) {
            sum = ops.mul_add(ops.load(query), ops.load(key), sum);
        }
        *score = ops.sum(sum) * attention.scale;
    }
    add_mask(isa, &mut scores, attention.mask.map(|mask| mask.row(head, 0, count)), count);
    let share = exponentiate(isa, &mut scores);
    output.fill(0.0);
    for (at, weight) in scores.iter().enumerate().take(count) {
        let weight = ops.splat(weight * share);
        let value = attention.values.row(shared, at, width);
        for (total, value) in output.chunks_exact_mut(lanes).zip(value.chunks_exact(lanes)) {
            ops.store(ops.mul_add(ops.load(value), weight, ops.load(total)), total);
        }
    }
}

/// Past `count`, the scores become minus infinity.
#[inline(always)]
fn add_mask<I: Isa>(isa: I, scores: &mut [f32], mask: Option<&[f32]>, count: usize) {
    let ops = isa.f32();
    for (part, vector) in scores.chunks_exact_mut(ops.len()).enumerate() {
        let start = part * ops.len();
        let added = match mask {
            Some(mask) => ops.load_pad(&mask[start..]).0,
            None => ops.zero(),
        };
        let is_key = ops.first_n_mask((count - start).min(ops.len()));
        let sum = ops.add(ops.load(vector), added);
        ops.store(ops.select(sum, ops.splat(f32::NEG_INFINITY), is_key), vector);
    }
}
