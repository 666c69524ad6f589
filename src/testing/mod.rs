//! Helpers for unit tests.

mod net;
mod random;

pub(crate) use net::{Net, node, run, run_with};
pub(crate) use random::blueprints;

use proptest::test_runner::{Config, RngSeed};
use tch::Tensor;

pub(crate) fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// Roughly normal values. libtorch's own generator is shared between the tests' threads.
pub(crate) fn noise(shape: &[i64], seed: u64) -> Tensor {
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ 0x2545_f491_4f6c_dd1d;
    let mut uniform = || {
        state =
            state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 40) as f32 / (1 << 23) as f32 - 1.0
    };
    let values: Vec<f32> =
        (0..shape.iter().product()).map(|_: i64| uniform() + uniform() + uniform()).collect();
    Tensor::from_slice(&values).view(shape)
}

pub(crate) fn decibels(found: &Tensor, expected: &Tensor) -> f64 {
    assert_eq!(found.size(), expected.size());
    let mut noise = crate::metrics::Noise::default();
    noise.add(expected, found).unwrap();
    noise.decibels()
}
