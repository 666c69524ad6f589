//! A model and its plan as text.

use super::layout::table;
use super::text::{bytes, count, printable, shape};
use crate::plan::{BlockReport, ClusterReport, LayerReport, QuantizerReport};
use crate::summary::Inspection;
use std::fmt;

impl fmt::Display for Inspection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "{}",
            printable(&format!("{}: {}.{}", self.model, self.class_name, self.signature))
        )?;
        let size = bytes(self.file_bytes);
        let parameters = count(self.counts.parameters);
        write!(
            f,
            "{size}, {} nodes, {parameters} parameters, {} filters",
            self.nodes, self.counts.filters
        )?;
        if let Some(flops) = self.counts.flops {
            write!(
                f,
                ", {} FLOPs a sample on {}",
                count(flops),
                printable(&self.example.join(", "))
            )?;
        }
        let header = ["layer", "weight", "output", "FLOPs", "stored as", "plan"];
        write!(f, "\n\n{}", table(&header, 1..4, self.plan.layers.iter().map(layer_row)))?;
        let clusters = self.plan.pruning_clusters.iter().enumerate().flat_map(cluster_rows);
        if !self.plan.pruning_clusters.is_empty() {
            let header = ["cluster", "channels", "kept", "layers", "blocked because"];
            write!(f, "\n\n{}", table(&header, 0..3, clusters))?;
        }
        if !self.plan.residual_blocks.is_empty() {
            let rows = self.plan.residual_blocks.iter().enumerate().map(block_row);
            write!(f, "\n\n{}", table(&["block", "layers", "sum", "plan"], 0..2, rows))?;
        }
        let quantizers = self.plan.quantizers.iter().map(quantizer_row);
        if quantizers.len() > 0 {
            write!(
                f,
                "\n\n{}",
                table(&["quantizer", "bits", "mode", "scales", "why"], 1..2, quantizers)
            )?;
        }
        Ok(())
    }
}

fn layer_row(layer: &LayerReport) -> Vec<String> {
    let decisions: Vec<String> =
        layer.decisions.iter().map(|d| format!("{}: {}", d.treatment, d.reason)).collect();
    vec![
        layer.name.clone(),
        layer.weight_shape.as_deref().map(shape).unwrap_or_default(),
        layer.output_shape.as_deref().map(shape).unwrap_or_default(),
        layer.flops.map(count).unwrap_or_default(),
        layer.stored_as.to_string(),
        decisions.join("; "),
    ]
}

fn block_row((index, block): (usize, &BlockReport)) -> Vec<String> {
    let plan =
        if block.is_removed == Some(true) { "removed" } else { "`compress` chooses, by the data" };
    vec![index.to_string(), block.layers.len().to_string(), block.sum.clone(), plan.to_owned()]
}

fn quantizer_row(quantizer: &QuantizerReport) -> Vec<String> {
    let QuantizerReport { name, bits, mode, per_channel, reason, .. } = quantizer;
    let scales = if *per_channel { "per channel" } else { "per tensor" };
    vec![name.clone(), bits.to_string(), (*mode).to_owned(), scales.to_owned(), reason.clone()]
}

/// One row for each layer.
fn cluster_rows((index, cluster): (usize, &ClusterReport)) -> Vec<Vec<String>> {
    let kept = cluster.kept.map_or("?".to_owned(), |kept| kept.to_string());
    let mut first = Some([
        index.to_string(),
        cluster.channels.to_string(),
        kept,
        cluster.reason.clone().unwrap_or_default(),
    ]);
    let row = |layer: &String| {
        let [index, channels, kept, reason] = first.take().unwrap_or_default();
        vec![index, channels, kept, layer.clone(), reason]
    };
    cluster.layers.iter().map(row).collect()
}
