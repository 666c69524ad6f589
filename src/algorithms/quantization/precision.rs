//! `initializer.precision`: a width for each quantizer.

use crate::algorithms::scopes::nncf_spelling;
use crate::error::{Error, Result, first_fault, suggestion};
use crate::graph::Graph;
use crate::runtime::InsertionPoint;
use serde::{Deserialize, Serialize};
use std::collections::HashMap;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct PrecisionOptions {
    #[serde(rename = "type")]
    pub method: WidthMethod,
    pub bitwidth_per_scope: Vec<(u32, String)>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bits: Option<Vec<u32>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compression_ratio: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub num_data_points: Option<usize>,
    /// What HAWQ has chosen, by the names of quantizers.
    #[serde(skip)]
    pub chosen: HashMap<String, u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum WidthMethod {
    #[default]
    Manual,
    /// Its `compression_ratio` is that of 8 bits' operations to the result's.
    Hawq,
    /// Its `compression_ratio` is that of the result's weights to those of `float32`.
    Autoq,
}

impl PrecisionOptions {
    pub fn complete(&mut self) -> Result<(), String> {
        let has_hawq_keys = self.bits.is_some()
            || self.compression_ratio.is_some()
            || self.num_data_points.is_some();
        let is_autoq = self.method == WidthMethod::Autoq;
        if self.method != WidthMethod::Manual {
            self.bits.get_or_insert(vec![2, 4, 8]).sort_unstable_by(|a, b| b.cmp(a));
            self.bits.iter_mut().for_each(Vec::dedup);
            self.compression_ratio.get_or_insert(if is_autoq { 0.15 } else { 1.5 });
            self.num_data_points.get_or_insert(100);
        }
        let mut widths =
            self.bits.iter().flatten().chain(self.bitwidth_per_scope.iter().map(|(bits, _)| bits));
        first_fault([
            (
                self.method == WidthMethod::Manual && has_hawq_keys,
                "`bits`, `compression_ratio` and `num_data_points` are for the type `hawq` or `autoq`",
            ),
            (widths.any(|bits| !(2..=8).contains(bits)), "a width must be from 2 to 8"),
            (
                self.bits.as_ref().is_some_and(Vec::is_empty) || self.num_data_points == Some(0),
                "`bits` and `num_data_points` cannot be empty",
            ),
            (
                is_autoq && self.compression_ratio.is_some_and(|ratio| ratio <= 0.0 || ratio > 1.0),
                "for `autoq`, `compression_ratio` is the share of the float weights' size, above 0 and at most 1",
            ),
            (
                !is_autoq && self.compression_ratio.is_some_and(|ratio| ratio < 1.0),
                "`compression_ratio` must be at least 1",
            ),
        ])
        .map_err(|fault| format!("initializer.precision: {fault}"))
    }

    /// The width of the quantizer that has these `names`.
    pub fn width(&self, names: &[String]) -> Option<u32> {
        self.given_width(names)
            .or_else(|| names.iter().find_map(|name| self.chosen.get(name).copied()))
    }

    pub fn given_width(&self, names: &[String]) -> Option<u32> {
        let hit = self
            .bitwidth_per_scope
            .iter()
            .find(|(_, part)| names.iter().any(|name| is_part(part, name)));
        hit.map(|(bits, _)| *bits)
    }

    pub fn require_matches(&self, graph: &Graph) -> Result<()> {
        let names: Vec<String> =
            InsertionPoint::all(graph).into_iter().map(|point| point.name(graph)).collect();
        let stray = self
            .bitwidth_per_scope
            .iter()
            .find(|(_, part)| !names.iter().any(|name| is_part(part, name)));
        stray.map_or(Ok(()), |(_, part)| {
            let hint = suggestion(part, names.iter().map(String::as_str));
            Err(Error::Config(format!(
                "bitwidth_per_scope: `{part}` is in no quantizer's name{hint}"
            )))
        })
    }
}

/// As in NNCF, an activation goes by the node that gives it, unless `part` names an input.
fn is_part(part: &str, name: &str) -> bool {
    let has = |name: &str| name.contains(part);
    name.contains("|INPUT") == part.contains("|INPUT")
        && (has(name) || part.contains("NNCF") && has(&nncf_spelling(name)))
}
