//! From scores to masks: which weights stay.

use super::options::{KeptOfRun, Params, Reach, WeightImportance};
use crate::error::Result;
use crate::graph::Layer;
use crate::ops::Kind as OpKind;
use tch::{Kind, Tensor};

/// No layer keeps less than this share of what the level leaves on average.
const LEAST_SHARE_OF_DENSITY: f64 = 0.1;

pub(super) fn magnitudes(weight: &Tensor, importance: WeightImportance) -> Result<Tensor> {
    let sizes = weight.f_detach()?.f_abs()?;
    Ok(match importance {
        WeightImportance::Abs => sizes,
        WeightImportance::NormedAbs => sizes.f_div(&sizes.f_norm()?.f_clamp_min(1e-30)?)?,
    })
}

/// The length of the axis that N:M runs lie along.
pub(super) fn run_axis_length(layer: &Layer) -> i64 {
    if layer.kind == OpKind::TransposedConvolution {
        layer.shape[0] / layer.groups()
    } else {
        layer.shape[1]
    }
}

/// Ones and zeros in each weight's shape, with the lowest `level` of the scores zero.
pub(super) fn choose(
    scored: &[(&Layer, Tensor)],
    level: f64,
    params: &Params,
) -> Result<Vec<Tensor>> {
    let grids: Vec<UnitScores> = scored
        .iter()
        .map(|(layer, scores)| UnitScores::new(layer, scores, params))
        .collect::<Result<_>>()?;
    let pool =
        if params.sparsity_level_setting_mode == Reach::Global { grids.len().max(1) } else { 1 };
    let mut masks = Vec::new();
    for rivals in grids.chunks(pool) {
        let scores = rivals
            .iter()
            .map(|grid| with_floor(&grid.scores.f_flatten(0, -1)?, level))
            .collect::<Result<Vec<_>>>()?;
        let all = Tensor::f_cat(&scores, 0)?;
        let lengths = scores.iter().map(|of_layer| of_layer.size()[0]).collect::<Vec<_>>();
        let lowest =
            all.f_topk((level * all.numel() as f64 - 1e-6).ceil() as i64, 0, false, false)?.1;
        let kept = all
            .f_ones_like()?
            .f_index_fill_(0, &lowest, 0)?
            .f_masked_fill_(&all.f_isposinf()?, 1)?;
        for (grid, of_layer) in rivals.iter().zip(kept.f_split_with_sizes(lengths, 0)?) {
            masks.push(grid.spread(&of_layer)?);
        }
    }
    Ok(masks)
}

/// A layer's scores, with its best made infinite. A layer whose weights are all small would otherwise
/// lose every one to a global level, and cut the model in two.
fn with_floor(scores: &Tensor, level: f64) -> Result<Tensor> {
    let count = (LEAST_SHARE_OF_DENSITY * (1.0 - level) * scores.numel() as f64).max(1.0) as i64;
    Ok(scores.f_index_fill(0, &scores.f_topk(count, 0, true, false)?.1, f64::INFINITY)?)
}

/// One score for each unit that is kept or dropped whole, in a matrix with a row for each filter
/// and the input channels running fastest. Units that must stay have an infinite score.
struct UnitScores<'a> {
    layer: &'a Layer,
    /// Of the weight with its input channels last.
    shape: Vec<i64>,
    block: [i64; 2],
    scores: Tensor,
}

impl<'a> UnitScores<'a> {
    fn new(layer: &'a Layer, scores: &Tensor, params: &Params) -> Result<Self> {
        let arranged = layer.filters_first(scores)?.f_movedim(1, -1)?;
        let mut scores = arranged.f_flatten(1, -1)?;
        let block = params.block_size.unwrap_or([1, 1]);
        if let Some(KeptOfRun { kept, run }) = params.pattern {
            let runs = scores.f_reshape([-1, run])?;
            scores = runs
                .f_scatter_value(1, &runs.f_topk(kept, 1, true, false)?.1, f64::INFINITY)?
                .f_reshape(scores.size())?;
        } else if block != [1, 1] {
            let window = [block[0].min(scores.size()[0]), block[1].min(scores.size()[1])];
            scores = scores
                .f_unsqueeze(0)?
                .f_avg_pool2d(window, window, [0, 0], true, false, None)?
                .f_squeeze_dim(0)?;
        }
        Ok(Self { layer, shape: arranged.size(), block, scores })
    }

    fn spread(&self, kept: &Tensor) -> Result<Tensor> {
        let mut matrix = kept.f_reshape(self.scores.size())?;
        for (axis, length) in [self.shape[0], self.shape[1..].iter().product()]
            .into_iter()
            .enumerate()
            .filter(|(axis, _)| self.block[*axis] > 1)
        {
            let units = Tensor::f_arange(length, (Kind::Int64, matrix.device()))?
                .f_floor_divide_scalar(self.block[axis])?;
            matrix = matrix.f_index_select(axis as i64, &units)?;
        }
        self.layer.weight_from_filters(
            &matrix.f_reshape(&self.shape)?.f_movedim(-1, 1)?,
            self.layer.groups(),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{Net, node, noise, seeded};
    use proptest::prelude::*;

    fn masks(keys: &str, level: f64, scores: &[Tensor]) -> Vec<Tensor> {
        let layer = |scores: &Tensor| {
            let (mut net, x) = Net::new(&[1, scores.size()[1], 4], 0);
            let output = net.conv(&x, scores.size()[0], scores.size()[2], 1);
            net.finish(output.clone()).layer(node(&output)).unwrap()
        };
        let layers: Vec<Layer> = scores.iter().map(layer).collect();
        let scored: Vec<_> = layers.iter().zip(scores.iter().map(Tensor::shallow_clone)).collect();
        choose(&scored, level, &serde_json::from_str(keys).unwrap()).unwrap()
    }

    fn flat(tensors: &[Tensor]) -> Vec<f32> {
        tensors
            .iter()
            .flat_map(|tensor| Vec::<f32>::try_from(tensor.flatten(0, -1)).unwrap())
            .collect()
    }

    fn naive(scores: &[f32], level: f64) -> Vec<f32> {
        naive_over(&[scores.to_vec()], level)
    }

    /// Each layer's best are safe, and the lowest of the rest go.
    fn naive_over(layers: &[Vec<f32>], level: f64) -> Vec<f32> {
        let protect = |scores: &Vec<f32>| -> Vec<f32> {
            let safe = ((1.0 - level) * scores.len() as f64 / 10.0).max(1.0) as usize;
            let is_safe = |score: &f32| scores.iter().filter(|other| *other > score).count() < safe;
            scores.iter().map(|score| if is_safe(score) { f32::INFINITY } else { *score }).collect()
        };
        let scores: Vec<f32> = layers.iter().flat_map(protect).collect();
        let is_kept = |score: &f32| {
            let lower = scores.iter().filter(|other| *other < score).count();
            score.is_infinite() || lower as f64 >= level * scores.len() as f64
        };
        scores.iter().map(|score| f32::from(is_kept(score))).collect()
    }

    #[test]
    fn a_global_level_empties_no_layer() {
        let scores = [noise(&[20, 20, 1], 0).abs() + 1.0, noise(&[10, 10, 1], 1).abs() * 1e-3];
        let kept =
            masks("{}", 0.5, &scores).into_iter().map(|mask| mask.sum(None).int64_value(&[]));
        assert_eq!(kept.collect::<Vec<_>>(), [245, 5]);
    }

    proptest! {
        #![proptest_config(seeded(32))]
        #[test]
        fn the_lowest_scores_go(seed in 0u64..1000, level in 0.0..1.0) {
            let scores = [noise(&[5, 4, 3], seed), noise(&[3, 6, 1], seed + 1) * 0.1];
            prop_assert_eq!(flat(&masks("{}", level, &scores)), naive_over(&scores.chunks(1).map(flat).collect::<Vec<_>>(), level));
            let each: Vec<f32> = scores.chunks(1).flat_map(|of_layer| naive(&flat(of_layer), level)).collect();
            prop_assert_eq!(flat(&masks(r#"{"sparsity_level_setting_mode": "local"}"#, level, &scores)), each);
        }

        #[test]
        fn a_pattern_keeps_the_best_of_each_run_of_channels(seed in 0u64..1000) {
            let scores = [noise(&[5, 8, 3], seed)];
            let runs = |tensor: &Tensor| flat(&[tensor.transpose(1, 2).contiguous()]);
            let expected: Vec<f32> = runs(&scores[0]).chunks(4).flat_map(|run| naive(run, 0.5)).collect();
            prop_assert_eq!(runs(&masks(r#"{"pattern": "2:4"}"#, 0.5, &scores)[0]), expected);
        }

        #[test]
        fn blocks_go_whole(seed in 0u64..1000, level in 0.0..1.0) {
            let scores = [noise(&[6, 8, 1], seed)];
            let blocks = |tensor: &Tensor| flat(&[tensor.view([3, 2, 2, 4]).mean_dim([1, 3].as_slice(), false, None)]);
            prop_assert_eq!(blocks(&masks(r#"{"block_size": [2, 4]}"#, level, &scores)[0]), naive(&blocks(&scores[0]), level));
        }
    }
}
