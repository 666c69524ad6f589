//! Checks an archive, loaded afresh, against the simulation. `docs/exports.md` derives the floors.

use crate::data::{Batch, Feed};
use crate::error::{Error, Result};
use crate::graph::{Graph, Method};
use crate::libtorch::{Module, Value};
use crate::metrics::Noise;
use crate::ops::Kind;
use crate::rewrite::{DropActivationQuantizers, rewrite};
use crate::runtime::{Executor, Hooks};
use crate::summary::Verification;
use indexmap::IndexMap;
use tch::{Device, Tensor};

const BATCH_SIZES: [usize; 2] = [1, 7];
const MAX_QUANTIZED_FLOOR_DB: f64 = 40.0;
/// How far the difference from the simulation may exceed the activations' own rounding noise.
const QUANTIZED_MARGIN_DB: f64 = 12.0;

/// The differences between two computations, output by output, summed over calls.
#[derive(Default)]
pub(crate) struct Comparison(IndexMap<String, (Noise, tch::Kind)>);

impl Comparison {
    pub fn add(&mut self, expected: &Value, found: &Value) -> Result<()> {
        let (expected, found) = (expected.tensors("output")?, found.tensors("output")?);
        let outline = |tensors: &[(String, Tensor)]| -> Vec<String> {
            let describe = |(name, t): &(String, Tensor)| {
                format!("{name} {:?} {:?}", t.size(), t.f_kind().ok())
            };
            tensors.iter().map(describe).collect()
        };
        if outline(&expected) != outline(&found) {
            let (expected, found) = (outline(&expected).join(", "), outline(&found).join(", "));
            return Err(Error::Verification(format!("it returns {found} instead of {expected}")));
        }
        for ((name, expected), (_, found)) in expected.into_iter().zip(found) {
            let (noise, _) = self.0.entry(name).or_insert((Noise::default(), expected.f_kind()?));
            noise.add(&expected, &found)?;
        }
        Ok(())
    }

    /// The ratio and the floor of the output that is nearest its floor, or an error if one is
    /// below. `rounding` holds the noise of the activation quantizers, if there are any.
    pub fn judge(&self, rounding: Option<&Self>) -> Result<(f64, f64)> {
        let mut worst = (Noise::default().decibels(), 0.0);
        for (name, (noise, kind)) in &self.0 {
            let own_noise = rounding.and_then(|rounding| rounding.0.get(name));
            let floor = match (own_noise, exact_floor(*kind)) {
                // One tipped rounding can change a class or an index by any amount.
                (Some(_), None) => continue,
                (Some((own, _)), Some(exact)) => {
                    (own.decibels() - QUANTIZED_MARGIN_DB).min(MAX_QUANTIZED_FLOOR_DB).min(exact)
                }
                (None, exact) => exact.unwrap_or(80.0),
            };
            let ratio = noise.decibels();
            if ratio < floor {
                return Err(Error::Verification(format!(
                    "`{name}` has {ratio:.1} dB of signal to noise, and needs {floor:.1}"
                )));
            }
            if ratio - floor <= worst.0 - worst.1 {
                worst = (ratio, floor);
            }
        }
        Ok(worst)
    }
}

/// What reordering arithmetic of this type leaves; nothing for a type that is not rounded.
fn exact_floor(kind: tch::Kind) -> Option<f64> {
    use tch::Kind::*;
    match kind {
        Float | Double | ComplexFloat | ComplexDouble => Some(80.0),
        Half | ComplexHalf => Some(40.0),
        BFloat16 => Some(22.0),
        _ => None,
    }
}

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
        let (mut export, mut rounding) = (Comparison::default(), Comparison::default());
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
                let ratios = export.0.values().map(|(noise, _)| noise.decibels());
                Ok(Verification {
                    batch_sizes,
                    snr_db: ratios.fold(f64::MAX, f64::min),
                    floor_db: None,
                })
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
