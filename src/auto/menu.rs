//! All that a search may choose from, and what a choice is expected to cost.

use super::costs::LayerTime;
use crate::algorithms::offers::{Reduction, Rounding, RoundingOffer};
use crate::config::SearchMethod;

pub(super) struct Menu {
    pub layers: Vec<MenuLayer>,
    pub parts: Vec<Part>,
    /// For each layer, the parts that bear on it.
    parts_of_layers: Vec<Vec<usize>>,
}

/// A layer as the starting config leaves it.
pub(super) struct MenuLayer {
    pub name: String,
    pub filters: f64,
    /// To each filter.
    pub inputs: f64,
    /// Nothing for a layer whose weight an earlier one has counted.
    pub bytes: f64,
    pub time: LayerTime,
}

/// One decision.
pub(super) struct Part {
    /// For channels, the layers that write them.
    pub layers: Vec<usize>,
    pub options: Vec<Offer>,
}

pub(super) struct Offer {
    pub action: Action,
    /// What it adds to the squared error in the output.
    pub error: f64,
}

pub(super) enum Action {
    RemoveBlock,
    /// The share that goes, and for each layer, the shares of its inputs and of its filters.
    Narrow {
        level: f64,
        losses: Vec<(usize, [f64; 2])>,
    },
    Round(RoundingOffer),
    Reduce(Reduction),
}

/// For each part, the position of its option, if it takes one.
pub(super) type Choice = Vec<Option<usize>>;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Estimate {
    pub error: f64,
    pub bytes: f64,
    pub milliseconds: f64,
}

impl std::iter::Sum for Estimate {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |a, b| Self {
            error: a.error + b.error,
            bytes: a.bytes + b.bytes,
            milliseconds: a.milliseconds + b.milliseconds,
        })
    }
}

impl Action {
    pub fn method(&self) -> SearchMethod {
        match self {
            Self::RemoveBlock => SearchMethod::Blocks,
            Self::Narrow { .. } => SearchMethod::Channels,
            Self::Round(RoundingOffer { rounding: Rounding::Bits(_), .. }) => SearchMethod::Bits,
            Self::Round(_) => SearchMethod::Clusters,
            Self::Reduce(Reduction::Sparsity(_)) => SearchMethod::Sparsity,
            Self::Reduce(Reduction::Rank(_)) => SearchMethod::Rank,
        }
    }
}

impl Part {
    /// Also those that only lose inputs.
    pub fn affected_layers(&self) -> Vec<usize> {
        let mut layers = self.layers.clone();
        if let Some(Offer { action: Action::Narrow { losses, .. }, .. }) = self.options.first() {
            layers.extend(losses.iter().map(|(layer, _)| *layer));
        }
        layers.sort_unstable();
        layers.dedup();
        layers
    }
}

impl Menu {
    pub fn new(layers: Vec<MenuLayer>, mut parts: Vec<Part>) -> Self {
        parts.iter_mut().for_each(|part| part.options.retain(|option| option.error.is_finite()));
        parts.retain(|part| !part.options.is_empty());
        let mut parts_of_layers = vec![Vec::new(); layers.len()];
        for (at, part) in parts.iter().enumerate() {
            part.affected_layers().into_iter().for_each(|layer| parts_of_layers[layer].push(at));
        }
        Self { layers, parts, parts_of_layers }
    }

    pub fn parts_of(&self, layer: usize) -> &[usize] {
        &self.parts_of_layers[layer]
    }

    pub fn nothing(&self) -> Choice {
        vec![None; self.parts.len()]
    }

    /// Each part that takes an option, with that option.
    pub fn chosen<'a>(&'a self, choice: &'a Choice) -> impl Iterator<Item = (&'a Part, &'a Offer)> {
        let all = self.parts.iter().zip(choice);
        all.filter_map(|(part, option)| Some((part, &part.options[(*option)?])))
    }

    fn chosen_for<'a>(
        &'a self,
        layer: usize,
        choice: &'a Choice,
    ) -> impl Iterator<Item = (&'a Part, &'a Offer)> {
        let parts = self.parts_of_layers[layer].iter();
        parts.filter_map(|at| Some((&self.parts[*at], &self.parts[*at].options[choice[*at]?])))
    }

    pub fn is_removed(&self, layer: usize, choice: &Choice) -> bool {
        self.chosen_for(layer, choice)
            .any(|(_, option)| matches!(option.action, Action::RemoveBlock))
    }

    /// The layers of `part` that its `option` changes. A removed block takes its own along.
    pub fn treated_layers(&self, part: &Part, option: &Offer, choice: &Choice) -> Vec<usize> {
        let removes = matches!(option.action, Action::RemoveBlock);
        part.layers
            .iter()
            .copied()
            .filter(|layer| removes || !self.is_removed(*layer, choice))
            .collect()
    }

    pub fn estimate(&self, choice: &Choice) -> Estimate {
        (0..self.layers.len()).map(|layer| self.estimate_layer(layer, choice)).sum()
    }

    /// A part's error is spread over its own layers, so that it goes when a block takes those along.
    pub fn estimate_layer(&self, at: usize, choice: &Choice) -> Estimate {
        let layer = &self.layers[at];
        let all_weights = layer.filters * layer.inputs;
        let mut error = 0.0;
        let mut weight_error = 0.0;
        let [mut inputs, mut filters] = [layer.inputs, layer.filters];
        let mut bits = 8.0 * layer.bytes / all_weights;
        let mut bytes_per_filter = 0.0;
        let mut reduction = None;
        for (part, option) in self.chosen_for(at, choice) {
            let own_share = f64::from(part.layers.contains(&at)) / part.layers.len() as f64;
            match &option.action {
                Action::RemoveBlock => {
                    return Estimate { error: own_share * option.error, ..Estimate::default() };
                }
                Action::Narrow { losses, .. } => {
                    error += own_share * option.error;
                    for (_, [lost_inputs, lost_filters]) in
                        losses.iter().filter(|(other, _)| *other == at)
                    {
                        inputs -= lost_inputs * layer.inputs;
                        filters -= lost_filters * layer.filters;
                    }
                }
                Action::Round(offer) => {
                    weight_error += option.error;
                    bits = offer.bits_per_weight;
                    bytes_per_filter = offer.bytes_per_filter;
                }
                Action::Reduce(chosen) => {
                    weight_error += option.error;
                    reduction = Some(*chosen);
                }
            }
        }
        error += weight_error * inputs * filters / all_weights;
        let (weights, rows, kernels) = match reduction {
            Some(Reduction::Rank(rank)) => {
                (rank as f64 * (inputs + filters), filters + rank as f64, 2.0)
            }
            _ => (inputs * filters, filters, 1.0),
        };
        if let Some(Reduction::Sparsity(level)) = reduction {
            // The mask takes a bit for each weight.
            bits = bits.min(1.0 + (1.0 - level) * bits);
        }
        Estimate {
            error,
            bytes: weights * bits / 8.0 + rows * bytes_per_filter,
            milliseconds: layer.time.at(weights / all_weights, kernels),
        }
    }
}
