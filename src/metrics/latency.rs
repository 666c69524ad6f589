//! Timing.

use crate::error::Result;
use std::time::{Duration, Instant};

/// TorchScript profiles and optimises a method during its first calls.
const WARM_UP_CALLS: usize = 3;
const MIN_ROUNDS: usize = 5;
const MAX_ROUNDS: usize = 200;

/// The median milliseconds of `call(i)` for each of `count` contenders. They take turns, so that a
/// change in the machine's load meets all alike.
pub(crate) fn interleaved_medians(
    count: usize,
    budget: Duration,
    mut call: impl FnMut(usize) -> Result<()>,
) -> Result<Vec<f64>> {
    (0..count * WARM_UP_CALLS).try_for_each(|turn| call(turn % count))?;
    let (mut times, start) = (vec![Vec::new(); count], Instant::now());
    for round in 0..MAX_ROUNDS {
        if round >= MIN_ROUNDS && start.elapsed() > budget {
            break;
        }
        for (contender, times) in times.iter_mut().enumerate() {
            let began = Instant::now();
            call(contender)?;
            times.push(began.elapsed());
        }
    }
    let median = |mut times: Vec<Duration>| {
        times.sort();
        times[times.len() / 2].as_secs_f64() * 1e3
    };
    Ok(times.into_iter().map(median).collect())
}
