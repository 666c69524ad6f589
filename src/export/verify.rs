//! Checks an archive, loaded afresh, against the simulation.

use super::Comparison;
use crate::data::{Batch, Feed};
use crate::error::{Error, Result};
use crate::graph::{Graph, Method};
use crate::libtorch::{Module, Value};
use crate::ops::Kind;
use crate::rewrite::{DropActivationQuantizers, rewrite};
use crate::runtime::{Executor, Hooks};
use crate::summary::Verification;
use tch::Device;

const BATCH_SIZES: [usize; 2] = [1, 7];

pub(crate) struct Verifier<'a> {
    pub stripped: &'a Graph,
    pub method: &'a Method,
    pub feed: &'a Feed,
    pub device: Device,
    pub simulate: &'a dyn Fn(Vec<Value>) -> Result<Value>,
}

impl Verifier<'_> {
    pub fn verify(&self, archive: &[u8], has_integer_kernels: bool) -> Result<Verification> {
        let (graph, hooks) = (self.stripped, Hooks::default());
        let mut unrounded = graph.clone();
        let is_quantized = rewrite(&mut unrounded, &[&DropActivationQuantizers])? > 0;
        let unrounded = Executor::new(&unrounded, self.method.body, self.device, &hooks);
        let has_state = graph.has_state();
        let is_random = graph.is_random();
        let reseed = || is_random.then(|| tch::manual_seed(0));
        let failed = |error: Error| Error::Verification(error.to_string());
        let load = || Module::from_archive(archive, Device::Cpu).map_err(failed);

        let (mut module, batches) = (load()?, self.batches());
        let (mut export, mut rounding) = (Comparison::new(graph), Comparison::new(graph));
        for &batch in &batches {
            reseed();
            let simulated = (self.simulate)(self.feed.call(batch)?)?;
            if is_quantized {
                reseed();
                rounding.add(&unrounded.run(self.feed.call(batch)?)?, &simulated)?;
            }
            // TorchScript optimises a method after its first call.
            for _ in 0..2 {
                if has_state {
                    module = load()?;
                }
                reseed();
                let arguments = self.feed.call_on(batch, Device::Cpu)?;
                export.add(
                    &simulated,
                    &module.call(&self.method.signature.name, arguments).map_err(failed)?,
                )?;
            }
        }
        let batch_sizes = batches.iter().map(|batch| batch.size).collect();
        match export.judge(is_quantized.then_some(&rounding)) {
            Ok((snr_db, floor_db)) => {
                Ok(Verification { batch_sizes, snr_db, floor_db: Some(floor_db) })
            }
            Err(_) if has_integer_kernels && can_saturate(graph)? && !has_vnni() => {
                tracing::warn!(
                    "this CPU has no VNNI, so the 8-bit weights that `overflow_fix` allows overflow \
                     here: the file is right only on CPUs with VNNI, and could not be verified"
                );

                Ok(Verification { batch_sizes, snr_db: export.least_decibels(), floor_db: None })
            }
            Err(error) => Err(error),
        }
    }

    fn batches(&self) -> Vec<Batch> {
        let sizes = if self.feed.is_dynamic() { &BATCH_SIZES[..] } else { &BATCH_SIZES[..1] };
        sizes.iter().enumerate().map(|(start, size)| self.feed.batch_of(start, *size)).collect()
    }
}

/// Whether some layer with a quantized input has codes too large for 16-bit sums of two products.
fn can_saturate(graph: &Graph) -> Result<bool> {
    for layer in graph.nodes().into_iter().filter_map(|id| graph.layer(id)) {
        let source = graph.operand(layer.input()).value().map(|port| graph.kind(port.node));
        let is_exposed =
            !layer.is_depthwise() && layer.kernel_family().is_some() && source != Some(Kind::Input);
        if let Some(weight) =
            graph.weight(layer.weight).encoding.as_integer().filter(|_| is_exposed)
            && weight.codes.f_abs()?.f_max()?.f_int64_value(&[])? > 64
        {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Asks the kernels themselves, since oneDNN can be held to an older instruction set.
fn has_vnni() -> bool {
    super::lower::sums_are_exact().unwrap_or(true)
}
