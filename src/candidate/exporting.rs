//! The steps from a candidate's stripped graph to a file.

use super::{Candidate, Settings};
use crate::algorithms::halve_weights;
use crate::error::Result;
use crate::export::{self, Artifact};
use crate::graph::Graph;
use crate::import::narrow_weights;
use crate::optimize::optimize;
use crate::plan::Optimization;
use crate::prepared::Prepared;
use crate::summary::Evaluation;
use crate::targets::lowering::LoweringOptions;
use tch::Device;

/// A simplified graph, on the device that its file runs on.
pub(crate) struct Exportable {
    /// What the file embeds.
    pub stripped: Graph,
    /// What the file computes.
    pub optimized: Graph,
    pub optimizations: Vec<Optimization>,
}

impl Candidate {
    /// Simplifies a stripped graph, writes it, and scores the file.
    pub(super) fn export_and_score(&self, graph: &mut Graph) -> Result<Evaluation> {
        self.prepared.score(&self.write(graph)?.file.load(self.export_device())?)
    }

    /// Simplifies a stripped graph and writes it, without verifying the file.
    pub fn write(&self, graph: &mut Graph) -> Result<Artifact> {
        self.simplify(graph)?;
        self.halve_weights(graph)?;
        self.export(&self.exportable(graph)?)
    }

    /// Removes from a stripped graph what only training needs.
    pub fn simplify(&self, graph: &mut Graph) -> Result<()> {
        export::simplify(graph)?;
        self.prepared.narrow_kind.map_or(Ok(()), |kind| narrow_weights(graph, kind))
    }

    pub fn halves_weights(&self) -> bool {
        let Settings { config, target, .. } = &self.settings;
        target.is_for_gpu() || config.sections().iter().any(|section| section.halves_weights)
    }

    /// If the export is to. No simulation includes this.
    pub fn halve_weights(&self, graph: &mut Graph) -> Result<()> {
        if self.halves_weights() { halve_weights(graph) } else { Ok(()) }
    }

    /// Where the file is verified, scored and timed.
    pub fn export_device(&self) -> Device {
        if self.settings.target.follows_device() { self.prepared.device } else { Device::Cpu }
    }

    pub fn exportable(&self, simplified: &Graph) -> Result<Exportable> {
        let device = self.export_device();
        let mut stripped = simplified.clone();
        stripped.move_to(device)?;
        let mut optimized = stripped.clone();
        let feed = self.prepared.feeds.example()?.clone().on(device);
        let mut optimizations =
            optimize(&mut optimized, self.prepared.method.body, &feed, self.settings.target)?;
        optimizations.extend(self.prepared.zeroes_padding.then_some(Optimization::ZeroedPadding));
        Ok(Exportable { stripped, optimized, optimizations })
    }

    pub fn export(&self, Exportable { stripped, optimized, .. }: &Exportable) -> Result<Artifact> {
        let Prepared { method, feeds, scratch, .. } = &self.prepared;
        let feed = feeds.example()?.clone().on(self.export_device());
        let options = LoweringOptions { calibration: Some((method.body, &feed)) };
        export::build(stripped, optimized, self.settings.target, &options, scratch)
    }
}
