//! HAWQ and AutoQ: the widths that change the output least for a given cost.

use super::format::Format;
use super::layers::operator_of;
use super::observer::Observer;
use super::options::{Options, Role};
use super::placement::input_names;
use super::precision::{PrecisionOptions, WidthMethod};
use super::weights::WeightQuantizer;
use crate::algorithms::{TargetDevice, input_scaling};
use crate::calibration::{Context, sensitivity};
use crate::error::{Error, Result};
use crate::graph::{Graph, Layer};
use crate::runtime::InsertionPoint;
use crate::search::{self, CostLimit, Variant};
use crate::weights::{Encoding, Grid};
use indexmap::IndexMap;
use petgraph::unionfind::UnionFind;
use std::collections::hash_map::{Entry, HashMap};
use tch::Tensor;

/// Layers that share an input or a weight, whose quantizers therefore share a width.
struct Group {
    members: Vec<usize>,
    /// The widths that all of them may take, widest first.
    widths: Vec<u32>,
}

pub(super) struct Hawq<'a> {
    pub graph: &'a Graph,
    pub context: &'a Context<'a>,
    pub options: &'a Options,
    pub precision: &'a PrecisionOptions,
    pub device: Option<TargetDevice>,
    /// Those with integer kernels.
    pub layers: &'a [Layer],
}

impl Hawq<'_> {
    /// The width of each quantizer, by its name.
    pub fn choose(&self) -> Result<HashMap<String, u32>> {
        let groups = self.groups();
        let wanted = self.precision.compression_ratio.unwrap_or(1.0);
        let is_by_size = self.precision.method == WidthMethod::Autoq;
        let cost = |group: &Group, bits: u32| -> f64 {
            let of_layer = |layer: &Layer| match is_by_size {
                true => layer.shape.iter().product::<i64>() as f64 * f64::from(bits),
                false => self.context.target.cost(self.graph, layer, bits),
            };
            group.members.iter().map(|at| of_layer(&self.layers[*at])).sum()
        };
        let at_bits = |bits| groups.iter().map(|group| cost(group, bits)).sum::<f64>();
        let least: f64 =
            groups.iter().map(|group| cost(group, group.widths[group.widths.len() - 1])).sum();
        let (limit, reach) = match is_by_size {
            true => (
                wanted * at_bits(32),
                format!("at least {:.3}", (1e3 * least / at_bits(32)).ceil() / 1e3),
            ),
            false => (at_bits(8) / wanted, format!("at most {:.2}", at_bits(8) / least)),
        };
        if least > limit * (1.0 + 1e-9) {
            return Err(Error::Config(format!(
                "initializer.precision: `compression_ratio` {wanted} is out of reach; these widths give {reach}"
            )));
        }
        let variants = |(group, errors): (&Group, Vec<f64>)| {
            group
                .widths
                .iter()
                .zip(errors)
                .map(|(bits, error)| Variant { error, cost: cost(group, *bits) })
                .collect()
        };
        let variants: Vec<Vec<Variant>> =
            groups.iter().zip(self.errors(&groups)?).map(variants).collect();
        let taken = search::choose(&variants, CostLimit::ReduceTo(limit)).chosen;
        let mut chosen = HashMap::new();
        for (group, taken) in groups.iter().zip(taken) {
            let names = group.members.iter().flat_map(|at| self.names(&self.layers[*at])).flatten();
            chosen.extend(names.map(|name| (name, group.widths[taken])));
        }
        Ok(chosen)
    }

    /// Of the weight's quantizer, and of the input's.
    fn names(&self, layer: &Layer) -> [Vec<String>; 2] {
        [
            vec![format!("{}|WEIGHT", self.graph.node(layer.node).name)],
            input_names(self.graph, layer.input()),
        ]
    }

    fn formats(&self, layer: &Layer, bits: u32) -> [(Role, Format); 2] {
        let [weight, input] = self.names(layer);
        [(Role::Weights, weight), (Role::Activations, input)]
            .map(|(role, names)| (role, Format { bits, ..self.options.format(role, &names) }))
    }

    fn groups(&self) -> Vec<Group> {
        let mut sets = UnionFind::new(self.layers.len());
        let mut first_with = HashMap::new();
        for (at, layer) in self.layers.iter().enumerate() {
            let source = input_scaling::sources(self.graph, layer.input())
                .last()
                .map(InsertionPoint::Output);
            for shared in source.into_iter().chain([InsertionPoint::Weight(layer.weight)]) {
                sets.union(*first_with.entry(shared).or_insert(at), at);
            }
        }
        let mut by_set: IndexMap<usize, Vec<usize>> = IndexMap::new();
        (0..self.layers.len()).for_each(|at| by_set.entry(sets.find(at)).or_default().push(at));
        by_set.into_values().map(|members| self.group(members)).collect()
    }

    fn group(&self, members: Vec<usize>) -> Group {
        let layers = || members.iter().map(|at| &self.layers[*at]);
        let is_allowed = |bits: &u32| {
            layers().all(|layer| {
                self.formats(layer, *bits).into_iter().all(|(role, format)| {
                    TargetDevice::check(self.device, operator_of(layer), role, format).is_ok()
                })
            })
        };
        let given = layers()
            .flat_map(|layer| self.names(layer))
            .find_map(|names| self.precision.given_width(&names));
        let mut widths: Vec<u32> =
            self.precision.bits.iter().flatten().copied().filter(is_allowed).collect();
        if given.is_some() || widths.is_empty() {
            widths = vec![given.unwrap_or(8)];
        }

        Group { members, widths }
    }

    /// For each group, the error at each of its widths.
    fn errors(&self, groups: &[Group]) -> Result<Vec<Vec<f64>>> {
        let feed = self
            .context
            .require_calibration("choosing widths", "set widths in `bitwidth_per_scope`")?;
        let widths: HashMap<usize, &[u32]> = groups
            .iter()
            .flat_map(|group| group.members.iter().map(|at| (*at, &group.widths[..])))
            .collect();
        let mut rounded: HashMap<(usize, u32), (Encoding, Grid)> = HashMap::new();
        let mut variants = |at: usize, input: &Tensor| {
            let layer = &self.layers[at];
            let variant = |bits: &u32| {
                let (weight, grid) = match rounded.entry((at, *bits)) {
                    Entry::Occupied(known) => known.into_mut(),
                    Entry::Vacant(place) => place.insert(self.round(layer, *bits, input)?),
                };
                let input = grid.round(&input.f_reshape([1, -1])?)?.f_reshape(input.size())?;
                sensitivity::call_with(self.graph, layer.node, (0, &input), Some(weight))
            };
            widths[&at].iter().map(variant).collect()
        };
        let samples = self.precision.num_data_points.unwrap_or(1);
        let trials = self.layers.iter().enumerate().map(|(at, layer)| {
            (
                layer.node,
                widths[&at].iter().map(|bits| self.formats(layer, *bits)).collect::<Vec<_>>(),
            )
        });
        let each = self.context.measured_on(self.graph)?.get_or_measure(
            &(trials.collect::<Vec<_>>(), samples),
            || {
                sensitivity::measure(
                    self.graph,
                    self.context,
                    feed,
                    samples,
                    self.layers,
                    &mut variants,
                )
            },
        )?;
        let total = |group: &Group, width: usize| {
            group.members.iter().filter_map(|at| each[*at].get(width)).sum()
        };
        Ok(groups
            .iter()
            .map(|group| (0..group.widths.len()).map(|width| total(group, width)).collect())
            .collect())
    }

    /// The rounded weight, and levels for inputs like `input`.
    fn round(&self, layer: &Layer, bits: u32, input: &Tensor) -> Result<(Encoding, Grid)> {
        let [(_, format), (_, input_format)] = self.formats(layer, bits);
        let quantizer = WeightQuantizer {
            layer: layer.clone(),
            format,
            range: Default::default(),
            reason: String::new(),
            grid: None,
        };
        let (weight, _) = quantizer.round(self.graph.weight(layer.weight), None)?;
        let mut observer =
            Observer::new(Format { per_channel: false, ..input_format }, Default::default(), 0);
        observer.observe(input)?;
        Ok((Encoding::Quantized(weight), observer.grid()?))
    }
}
