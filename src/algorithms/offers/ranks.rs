//! The ranks that a layer could be split at. The energy in its output's weak directions gives the shape
//! of the error, and one real trial gives its size.

use super::{ROUND_CHANNELS, Reduction};
use crate::algorithms::low_rank::leading_directions;
use crate::calibration::Context;
use crate::calibration::sensitivity::Change;
use crate::error::Result;
use crate::graph::{Graph, Layer};
use crate::libtorch::to_f64s;
use crate::runtime::InsertionPoint;
use tch::{Kind, Tensor};

/// The shares of a layer's weights that its two factors may have, and the one that is tried.
const SHARES: [f64; 6] = [0.75, 0.625, 0.5, 0.375, 0.25, 0.125];
const TRIED_SHARE: f64 = 0.5;

pub(super) struct Spectrum {
    layer: Layer,
    /// For each rank, the energy that it loses over that which the tried one does.
    losses: Vec<(i64, f64)>,
    /// The directions that the tried rank keeps, and the output's mean.
    basis: Tensor,
    mean: Tensor,
}

impl Spectrum {
    /// `root` is the Cholesky factor of the inputs' covariance. Nothing if the layer is too small.
    pub fn new(layer: &Layer, rows: &Tensor, root: &Tensor, mean: Tensor) -> Result<Option<Self>> {
        let (filters, inputs) = rows.size2()?;
        let rank = |share: f64| {
            let exact = share * (filters * inputs) as f64 / (filters + inputs) as f64;
            (exact as usize / ROUND_CHANNELS * ROUND_CHANNELS) as i64
        };
        let tried = rank(TRIED_SHARE);
        if tried == 0 {
            return Ok(None);
        }
        let [energies, basis] =
            leading_directions(&rows.f_mm(root)?.f_to_kind(Kind::Double)?, tried)?;
        let energies = to_f64s(&energies.f_clamp_min(1e-30)?)?;
        let lost = |rank: i64| energies[rank as usize..].iter().sum::<f64>();
        let mut ranks: Vec<i64> = SHARES.into_iter().map(rank).filter(|rank| *rank > 0).collect();
        ranks.dedup();
        let losses = ranks.into_iter().map(|rank| (rank, lost(rank) / lost(tried))).collect();
        Ok(Some(Self { layer: layer.clone(), losses, basis: basis.f_to_kind(Kind::Float)?, mean }))
    }

    pub fn trial(&self, graph: &Graph, context: &Context) -> Change<'_> {
        let mut change = Change::new(graph, context, self.layer.node);
        change.hooks.add(InsertionPoint::Output(self.layer.output()), |output| {
            let axis = self.layer.channel_axis(output.dim()) as i64;
            let kept = output.f_movedim(axis, -1)?.f_sub(&self.mean)?.f_matmul(&self.basis)?;
            Ok(kept.f_matmul(&self.basis.f_tr()?)?.f_add_(&self.mean)?.f_movedim(-1, axis)?)
        });
        change
    }

    /// Given the `error` of its trial.
    pub fn reductions(&self, error: f64) -> impl Iterator<Item = (Reduction, f64)> {
        self.losses.iter().map(move |(rank, loss)| (Reduction::Rank(*rank), error * loss))
    }
}
