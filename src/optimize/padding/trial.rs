//! Tries whether a method's outputs depend on what some regions give at padded positions.

use super::mask::{Kept, Mask};
use crate::data::Feed;
use crate::error::Result;
use crate::export::Comparison;
use crate::graph::{BlockId, Graph};
use crate::libtorch::Value;
use crate::optimize::tokens::{Need, Region};
use crate::runtime::{Executor, Hooks, InsertionPoint};
use std::cell::RefCell;
use tch::Tensor;

/// Whether the token at a position is real, in a sample of a length. Each has some of both.
const PATTERNS: [fn(i64, i64) -> bool; 4] = [
    |at, length| at < (length + 2) / 3,
    |at, length| at >= length / 2,
    |at, length| at % 3 == 1 && at + 1 < length || length == 2 && at == 1,
    |at, _| at % 4 == 0 || at % 7 == 3,
];

pub(super) struct Trial<'a> {
    pub graph: &'a Graph,
    pub body: BlockId,
    pub feed: &'a Feed,
    pub mask: Mask,
    pub regions: &'a [Region],
}

impl Trial<'_> {
    /// Nothing if the outputs depend on padding even with both ends kept.
    pub fn fewest_kept(&self) -> Result<Option<Kept>> {
        if self.regions.is_empty() {
            return Ok(None);
        }
        // A model may refuse a mask that it was not made for.
        let Ok(expected) = self.run(None) else { return Ok(None) };
        let is_enough = |kept: &Kept| {
            let mut comparison = Comparison::of_equal_sizes(self.graph);
            let compared = self.run(Some(*kept)).and_then(|found| {
                expected
                    .iter()
                    .zip(&found)
                    .try_for_each(|(expected, found)| comparison.add(expected, found))
            });
            compared.is_ok() && comparison.is_exact()
        };
        let both = Kept { first: true, last: true };
        if !is_enough(&both) {
            return Ok(None);
        }
        let fewer = [(false, false), (true, false), (false, true)]
            .map(|(first, last)| Kept { first, last });
        Ok(fewer.into_iter().find(is_enough).or(Some(both)))
    }

    /// The results under all patterns. With `kept`, the regions give nonsense at all other padding.
    fn run(&self, kept: Option<Kept>) -> Result<Vec<Value>> {
        let batch = self.feed.batch_of(0, PATTERNS.len());
        let call = |first_pattern: usize| {
            let real = RefCell::new(Tensor::new());
            let mut hooks = Hooks::default();
            hooks.add(InsertionPoint::Output(self.mask.value), |given| {
                let pattern = pattern(given, first_pattern)?;
                let mask = if self.mask.marks_padding {
                    pattern.f_logical_not()?
                } else {
                    pattern.shallow_clone()
                };
                *real.borrow_mut() = pattern;
                Ok(mask.f_to_kind(given.f_kind()?)?)
            });
            let exits = self.regions.iter().flat_map(|region| region.exits(self.graph));
            for (exit, kept) in exits
                .filter(|exit| Need::of(self.graph, *exit) == Need::Values)
                .zip(kept.iter().cycle())
            {
                hooks.add(InsertionPoint::Input(exit), |rows| {
                    let nonsense = rows.f_roll([1], [2])?.f_mul_scalar(-3)?.f_add_scalar(1)?;
                    Ok(rows.f_where_self(&kept.of(&real.borrow())?.f_unsqueeze(2)?, &nonsense)?)
                });
            }
            Executor::new(self.graph, self.body, self.feed.device(), &hooks)
                .run(self.feed.call(batch)?)
        };
        (0..PATTERNS.len()).step_by(batch.size).map(call).collect()
    }
}

/// True at the real tokens, in the shape of `mask`. Its samples take the patterns in turn.
fn pattern(mask: &Tensor, first: usize) -> Result<Tensor> {
    let (samples, length) = mask.size2()?;
    let row = |sample: usize| {
        (0..length).map(move |at| PATTERNS[(first + sample) % PATTERNS.len()](at, length))
    };
    let flags: Vec<bool> = (0..samples as usize).flat_map(row).collect();
    Ok(Tensor::f_from_slice(&flags)?.f_view([samples, length])?.f_to_device(mask.device())?)
}
