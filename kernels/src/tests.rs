//! Each kernel against plain loops.

use crate::activation::{Activation, Epilogue};
use crate::attention::{Attention, Heads, Sizes};
use crate::convolution::{Pointwise, Residual};
use crate::depthwise::{Depthwise, Geometry};
use crate::int8::Int8Linear;
use crate::integer_product::Filters;
use crate::token_steps::{rms_norm, rotate};
use crate::weight_only::{Groups, Int4Linear, Int8WeightLinear};
use fastrand::Rng;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

const PLAIN: Epilogue = Epilogue { activation: Activation::None, residual: None };

fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(0),
        failure_persistence: None,
        ..Default::default()
    }
}

fn many<T>(count: usize, make: impl FnMut() -> T) -> Vec<T> {
    std::iter::repeat_with(make).take(count).collect()
}

fn floats(random: &mut Rng, count: usize) -> Vec<f32> {
    many(count, || 4.0 * random.f32() - 1.0)
}

fn activations() -> impl Strategy<Value = Activation> {
    select(
        ["none", "relu", "gelu", "gelu_tanh", "silu"]
            .map(|name| Activation::named(name).unwrap())
            .to_vec(),
    )
}

fn activated(activation: Activation, x: f64) -> f64 {
    let density = |step: i32| (-(x * (f64::from(step) + 0.5) / 200.0).powi(2) / 2.0).exp();
    match activation {
        Activation::None => x,
        Activation::Relu => x.max(0.0),
        Activation::Gelu if x.abs() > 8.0 => x.max(0.0),
        Activation::Gelu => {
            x * (0.5
                + (0..200).map(density).sum::<f64>() * x / 200.0 / std::f64::consts::TAU.sqrt())
        }
        Activation::GeluTanh => {
            x / 2.0 * (1.0 + (0.797_884_560_8 * (x + 0.044715 * x.powi(3))).tanh())
        }
        Activation::Silu => x / (1.0 + (-x).exp()),
    }
}

fn linear(tokens: &[f64], weight: &[f64], bias: &[f32], epilogue: Epilogue) -> Vec<f64> {
    let inputs = weight.len() / bias.len();
    let mut outputs = Vec::new();
    for token in tokens.chunks(inputs) {
        for (filter, bias) in weight.chunks(inputs).zip(bias) {
            let sum: f64 = token.iter().zip(filter).map(|(x, w)| x * w).sum();
            let residual = epilogue.residual.map_or(0.0, |all| all[outputs.len()]);
            outputs
                .push(activated(epilogue.activation, sum + f64::from(*bias)) + f64::from(residual));
        }
    }
    outputs
}

fn assert_near(found: &[f32], expected: &[f64]) {
    assert_eq!(found.len(), expected.len());
    let tolerance = 2e-5 * expected.iter().fold(1.0, |most, value| value.abs().max(most));
    for (found, expected) in found.iter().zip(expected) {
        assert!((f64::from(*found) - expected).abs() < tolerance, "{found} for {expected}");
    }
}

fn assert_nearest_codes(found: &[u8], expected: &[f64]) {
    for (found, expected) in found.iter().zip(expected) {
        assert!(
            (f64::from(*found) - expected.clamp(0.0, 255.0)).abs() < 0.501,
            "{found} for {expected}"
        );
    }
}

fn rounded(token: &[f32], max_code: f32) -> Vec<f64> {
    let least = token.iter().copied().fold(0.0, f32::min);
    let inverse = (token.iter().copied().fold(0.0, f32::max) - least).recip() * max_code;
    let zero = (-least * inverse).round_ties_even();
    let code = |value: &f32| ((value * inverse).round_ties_even() + zero).clamp(0.0, max_code);
    token.iter().map(|value| f64::from(code(value) - zero) / f64::from(inverse)).collect()
}

proptest! {
    #![proptest_config(seeded(48))]

    #[test]
    fn integer_products_on_each_kernel(
        rows in 1usize..130,
        inputs in select(vec![1, 4, 7, 64, 1030]),
        filters in select(vec![1, 33, 64, 130]),
        seed: u64,
    ) {
        let mut random = Rng::with_seed(seed);
        let weights = many(filters * inputs, || random.i8(..));
        let codes = many(rows * inputs, || random.u8(..));
        let sum = |row: &[u8], filter: &[i8]| row.iter().zip(filter).map(|(x, w)| i32::from(*x) * i32::from(*w)).sum();
        let expected: Vec<i32> = codes.chunks(inputs).flat_map(|row| weights.chunks(inputs).map(|filter| sum(row, filter))).collect();
        for packed in [Filters::pack(&weights, inputs).unwrap(), Filters::pack_for_any_cpu(&weights, inputs)] {
            let mut found = vec![0; expected.len()];
            packed.multiply(&mut found, |rows| (codes[rows.start * inputs..rows.end * inputs].into(), ()), |sums, (), tile| {
                for (row, sums) in tile.rows.clone().zip(sums.chunks(tile.columns.len())) {
                    tile.row(row).copy_from_slice(sums);
                }
            });
            prop_assert_eq!(&found, &expected);
        }
    }

    #[test]
    fn int8_layers(
        rows in select(vec![0, 1, 2, 9, 64, 65, 530]),
        inputs in select(vec![1, 3, 16, 47, 130, 1030]),
        filters in select(vec![1, 7, 32, 64, 70]),
        max_code in select(vec![15u8, 255]),
        activation in activations(),
        adds: bool,
        seed: u64,
    ) {
        let mut random = Rng::with_seed(seed);
        let codes = many(filters * inputs, || random.i8(..));
        let scales = many(filters, || random.f32() / 500.0);
        let factors = many(inputs, || random.f32() + 0.5);
        let [input, bias, residual] = [rows * inputs, filters, rows * filters].map(|count| floats(&mut random, count));
        let epilogue = Epilogue { activation, residual: adds.then_some(&residual) };
        let mut found = vec![f32::NAN; rows * filters];
        Int8Linear::pack(&codes, &scales, &bias, adds.then_some(&factors)).unwrap().run(&input, max_code, epilogue, &mut found).unwrap();

        let input: Vec<f32> = input.iter().zip(factors.iter().cycle()).map(|(x, factor)| if adds { x * factor } else { *x }).collect();
        let tokens: Vec<f64> = input.chunks(inputs).flat_map(|token| rounded(token, max_code.into())).collect();
        let weight: Vec<f64> = (0..codes.len()).map(|at| f64::from(codes[at]) * f64::from(scales[at / inputs])).collect();
        assert_near(&found, &linear(&tokens, &weight, &bias, epilogue));
    }

    #[test]
    fn int4_layers(
        rows in select(vec![0, 1, 2, 3, 12, 13, 70]),
        inputs in select(vec![2usize, 32, 70, 300]),
        group_size in select(vec![2, 32, 64]),
        filters in select(vec![1, 17, 32, 70]),
        activation in activations(),
        adds: bool,
        seed: u64,
    ) {
        let mut random = Rng::with_seed(seed);
        let groups = inputs.div_ceil(group_size);
        let codes = many(filters * groups * group_size, || random.u8(..16));
        let zero_points = many(filters * groups, || random.u8(..16));
        let scales = many(filters * groups, || (random.f32() - 0.3) / 30.0);
        let [input, bias, residual] = [rows * inputs, filters, rows * filters].map(|count| floats(&mut random, count));
        let epilogue = Epilogue { activation, residual: adds.then_some(&residual) };
        let stored = Groups { codes: &codes, scales: &scales, zero_points: &zero_points, inputs };
        let mut found = vec![f32::NAN; rows * filters];
        Int4Linear::pack(&stored, &bias).unwrap().run(&input, epilogue, &mut found).unwrap();

        let value = |at: usize| (f64::from(codes[at]) - f64::from(zero_points[at / group_size])) * f64::from(scales[at / group_size]);
        let weight: Vec<f64> = (0..codes.len()).filter(|at| at % (groups * group_size) < inputs).map(value).collect();
        let tokens: Vec<f64> = input.iter().map(|value| f64::from(*value)).collect();
        assert_near(&found, &linear(&tokens, &weight, &bias, epilogue));
    }

    #[test]
    fn layers_with_8_bit_weights_alone(
        rows in select(vec![0, 1, 3, 4, 19]),
        inputs in select(vec![1usize, 70]),
        filters in select(vec![1, 32, 70]),
        seed: u64,
    ) {
        let mut random = Rng::with_seed(seed);
        let codes = many(filters * inputs, || random.i8(..));
        let scales = many(filters, || random.f32() / 300.0);
        let [input, bias] = [rows * inputs, filters].map(|count| floats(&mut random, count));
        let mut found = vec![f32::NAN; rows * filters];
        Int8WeightLinear::pack(&codes, &scales, &bias).unwrap().run(&input, PLAIN, &mut found).unwrap();

        let weight: Vec<f64> = (0..codes.len()).map(|at| f64::from(codes[at]) * f64::from(scales[at / inputs])).collect();
        let tokens: Vec<f64> = input.iter().map(|value| f64::from(*value)).collect();
        assert_near(&found, &linear(&tokens, &weight, &bias, PLAIN));
    }

    #[test]
    fn rms_norms(rows in 0usize..40, width in select(vec![1, 16, 70]), seed: u64) {
        let mut random = Rng::with_seed(seed);
        let [input, gain] = [rows * width, width].map(|count| floats(&mut random, count));
        let mut found = vec![f32::NAN; input.len()];
        rms_norm(&input, &gain, 0.01, &mut found).unwrap();

        let value = |at: usize| {
            let squares: f64 = input[at / width * width..][..width].iter().map(|x| f64::from(x * x)).sum();
            f64::from(input[at] * gain[at % width]) / (squares / width as f64 + 0.01).sqrt()
        };
        assert_near(&found, &(0..input.len()).map(value).collect::<Vec<_>>());
    }

    #[test]
    fn rotations(samples in 1usize..3, heads in 1usize..4, tokens in 1usize..9, half in select(vec![1, 20]), seed: u64) {
        let mut random = Rng::with_seed(seed);
        let width = 2 * half;
        let [input, cosines, sines] = [samples * heads, 1, 1].map(|copies| floats(&mut random, copies * tokens * width));
        let whole = Heads { values: &input, strides: [heads * tokens * width, tokens * width, width] };
        let table = |values| Heads { values, strides: [0, 0, width] };
        let mut found = vec![f32::NAN; input.len()];
        rotate([whole, table(&cosines), table(&sines)], [heads, tokens, width], &mut found).unwrap();

        let value = |at: usize| {
            let other = input[at / width * width + (at + half) % width];
            f64::from(input[at] * cosines[at % cosines.len()] + other * sines[at % sines.len()])
        };
        assert_near(&found, &(0..input.len()).map(value).collect::<Vec<_>>());
    }

    #[test]
    fn attention(
        samples in 1usize..3,
        heads in 1usize..4,
        shares_one_head: bool,
        queries in select(vec![1, 6, 13]),
        keys in select(vec![1, 16, 37]),
        width in select(vec![16, 48]),
        masked in select(vec![None, Some(0.3), Some(0.95)]),
        seed: u64,
    ) {
        let mut random = Rng::with_seed(seed);
        let [q, k, v] = [queries, keys, keys].map(|rows| floats(&mut random, samples * rows * heads * width));
        let added = many(samples * queries * keys, || if masked > Some(random.f32()) { f32::NEG_INFINITY } else { random.f32() });
        let by_token = |values, rows| Heads { values, strides: [rows * heads * width, width, heads * width] };
        let mask = masked.map(|_| Heads { values: &added, strides: [queries * keys, 0, keys] });
        let sharing = if shares_one_head { heads } else { 1 };
        let sizes = Sizes { heads, queries, keys, width, sharing };
        let mut found = vec![f32::NAN; q.len()];
        Attention { queries: by_token(&q, queries), keys: by_token(&k, keys), values: by_token(&v, keys), mask, sizes, scale: 0.2 }
            .run(&mut found)
            .unwrap();

        let mut expected = Vec::new();
        for (at, query) in q.chunks(width).enumerate() {
            let start = |key: usize| ((at / heads / queries * keys + key) * heads + at % heads / sharing) * width;
            let weight = |key: usize| {
                let score: f32 = query.iter().zip(&k[start(key)..]).map(|(q, k)| q * k).sum();
                f64::from(0.2 * score + masked.map_or(0.0, |_| added[at / heads * keys + key])).exp()
            };
            let total = (0..keys).map(weight).sum::<f64>().max(f64::MIN_POSITIVE);
            let mixed = |channel| (0..keys).map(|key| weight(key) * f64::from(v[start(key) + channel])).sum::<f64>();
            expected.extend((0..width).map(|channel| mixed(channel) / total));
        }
        assert_near(&found, &expected);
    }

    #[test]
    fn pointwise_convolutions(
        pixels in select(vec![0, 1, 49, 200, 8200]),
        inputs in select(vec![1, 6, 40]),
        filters in select(vec![1, 24, 70]),
        adds: bool,
        seed: u64,
    ) {
        let mut random = Rng::with_seed(seed);
        let codes = many(filters * inputs, || random.i8(..));
        let scales = many(filters, || random.f32() / 300.0);
        let bias = many(filters, || 128.0 * random.f32());
        let [input, added] = [inputs, filters].map(|width| many(pixels * width, || random.u8(..)));
        let residual = adds.then_some(Residual { codes: &added, scale: 0.25 });
        let layer = Pointwise::pack(&codes, &scales, &bias).unwrap();
        let mut as_floats = vec![f32::NAN; pixels * filters];
        let mut as_codes = vec![0u8; pixels * filters];
        layer.run(&input, residual, &mut as_floats).and(layer.run(&input, residual, &mut as_codes)).unwrap();

        let weight: Vec<f64> = (0..codes.len()).map(|at| f64::from(codes[at]) * f64::from(scales[at / inputs])).collect();
        let tokens: Vec<f64> = input.iter().map(|code| f64::from(*code)).collect();
        let added: Vec<f32> = added.iter().map(|code| f32::from(*code) / 4.0).collect();
        let expected = linear(&tokens, &weight, &bias, Epilogue { residual: adds.then_some(&added), ..PLAIN });
        assert_near(&as_floats, &expected);
        assert_nearest_codes(&as_codes, &expected);
    }

    #[test]
    fn depthwise_convolutions(
        images in 0usize..3,
        channels in select(vec![16, 48]),
        input in [5usize..12, 5usize..12],
        size in [1usize..6, 1usize..6],
        stride in [1usize..4, 1usize..4],
        padding in [0usize..4, 0usize..4],
        seed: u64,
    ) {
        let mut random = Rng::with_seed(seed);
        let codes = many(channels * size[0] * size[1], || random.i8(..));
        let scales = many(channels, || random.f32() / 300.0);
        let bias = many(channels, || 128.0 * random.f32());
        let pixels = many(images * input[0] * input[1] * channels, || random.u8(..));
        let [height, width] = [0, 1].map(|axis| (input[axis] + 2 * padding[axis] - size[axis]) / stride[axis] + 1);
        let output = |at: usize| {
            let channel = at % channels;
            let position = [at / channels / width % height, at / channels % width];
            let product = |tap: usize| {
                let offset = [tap / size[1], tap % size[1]];
                let [y, x] = [0, 1].map(|axis| (position[axis] * stride[axis] + offset[axis]).wrapping_sub(padding[axis]));
                (y < input[0] && x < input[1]).then(|| {
                    let pixel = (at / channels / width / height * input[0] + y) * input[1] + x;
                    f64::from(pixels[pixel * channels + channel]) * f64::from(codes[channel * size[0] * size[1] + tap])
                })
            };
            (0..size[0] * size[1]).filter_map(product).sum::<f64>() * f64::from(scales[channel]) + f64::from(bias[channel])
        };
        let expected: Vec<f64> = (0..images * height * width * channels).map(output).collect();

        let layer = Depthwise::pack(&codes, size, &scales, &bias).unwrap();
        let geometry = Geometry { input, stride, padding };
        let mut as_floats = vec![f32::NAN; expected.len()];
        let mut as_codes = vec![0u8; expected.len()];
        layer.run(&pixels, geometry, &mut as_floats).and(layer.run(&pixels, geometry, &mut as_codes)).unwrap();
        assert_near(&as_floats, &expected);
        assert_nearest_codes(&as_codes, &expected);
    }
}

#[test]
fn the_largest_sums_are_exact() {
    let inputs = 1 << 16;
    let codes = [vec![i8::MIN; inputs], vec![i8::MAX; inputs]].concat();
    let layer = Pointwise::pack(&codes, &[1.0; 2], &[0.0; 2]).unwrap();
    let mut found = [0f32; 2];
    layer.run(&vec![u8::MAX; inputs], None, &mut found).unwrap();
    assert_eq!(found, [-128.0, 127.0].map(|code| code * 255.0 * inputs as f32));
    assert!(Pointwise::pack(&vec![0; inputs + 1], &[1.0], &[0.0]).is_err());
}

#[test]
fn a_token_that_is_not_finite_spoils_only_itself() {
    let layer = Int8Linear::pack(&[1, 2], &[1.0], &[0.5], None).unwrap();
    let mut found = [0.0; 4];
    let tokens = [f32::NAN, 1.0, 0.0, 0.0, 1.0, f32::NEG_INFINITY, 0.0, 255.0];
    layer
        .run(&tokens, 255, Epilogue { activation: Activation::Relu, residual: None }, &mut found)
        .unwrap();
    assert!(found[0].is_nan() && found[2].is_nan());
    assert_near(&[found[1], found[3]], &[0.5, 510.5]);
}
