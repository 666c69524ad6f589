//! Runs any [`WeightCompression`] as an algorithm.

mod interface;
mod registration;
mod split;

pub use interface::{LayerInfo, WeightCompression};
pub(super) use registration::read;
pub(super) use split::refusal as why_unsplittable;

use super::Algorithm;
use super::selection::Selection;
use super::training::{Learning, Trainable, Variables};
use crate::calibration::{Context, LayerStatistics, Moments, Pass, correct_bias};
use crate::error::{Error, Result};
use crate::graph::{Graph, Layer};
use crate::plan::{Plan, Reason, Treatment};
use crate::runtime::{Hooks, InsertionPoint};
use crate::weights::{CustomForm, Encoding, Fragment, ScaledWeight, fresh_copy};
use registration::Configured;
use tch::{Device, Kind, Tensor};

struct Host {
    configured: Configured,
    selection: Option<Selection>,
    /// While they are being learned, the training tensors of each weight that is not split.
    tensors: Vec<(LayerInfo, Vec<Tensor>)>,
    /// What those weights are in the file, once training has ended.
    stored: Vec<Encoding>,
}

impl Host {
    fn new(configured: Configured) -> Self {
        Self { configured, selection: None, tensors: Vec::new(), stored: Vec::new() }
    }

    fn select(&self, graph: &Graph, context: &Context) -> Result<Selection> {
        let Configured { options, overrides, .. } = &self.configured;
        super::scopes::require_matches(graph, context, overrides.0.keys())?;
        let refusal = |layer: &Layer| {
            let method = self.configured.method_for(&graph.node(layer.node).name);
            let weight = graph.weight(layer.weight);
            if !weight.encoding.is_dense() || weight.zeros.holds() || weight.clusters.holds() {
                return Some(Reason::AlreadyCompressed);
            }
            let unsplittable = method.factorises().then(|| split::refusal(graph, layer)).flatten();
            unsplittable.or_else(|| method.refusal(&info(graph, layer)).map(Reason::Refused))
        };
        Selection::new(graph, context, [&options.ignored_scopes, &options.target_scopes], refusal)
    }

    fn replace(
        &mut self,
        graph: &mut Graph,
        layer: &Layer,
        statistics: Option<&LayerStatistics>,
        context: &Context,
    ) -> Result<()> {
        let weight = graph.weight(layer.weight).encoding.decode()?;
        let name = &graph.node(layer.node).name;
        let method = self.configured.method_for(name);
        let outcome = format!("`{}` goes by its weight alone", self.configured.algorithm);
        let covariance = statistics.map(|statistics| statistics.whole_covariance(name, &outcome));
        let covariance = covariance.transpose()?.flatten();
        let mut info = LayerInfo { covariance, ..info(graph, layer) };
        let tensors = method.training_tensors(&info, &fresh_copy(&weight, context.device)?)?;
        info.covariance = None;
        let lost = weight.f_sub(&self.project(&info, &tensors)?)?;
        correct_bias(graph, layer, statistics, &lost)?;
        if method.factorises() {
            let [left, right] = &tensors[..] else {
                return Err(self.fault(&info, "needs two training tensors to factorise"));
            };
            return split::split(graph, layer, left, right);
        }
        graph
            .set_encoding(layer.weight, self.store(&info, &tensors)?.to_device(context.device)?)?;
        self.tensors.extend(context.training.map(|_| (info, tensors)));
        Ok(())
    }

    fn project(&self, info: &LayerInfo, tensors: &[Tensor]) -> Result<Tensor> {
        let weight = self.configured.method_for(&info.name).project(info, tensors)?;
        self.require_weight(info, &weight, "project")?;
        Ok(weight.f_reshape(info.shape())?)
    }

    fn store(&self, info: &LayerInfo, tensors: &[Tensor]) -> Result<Encoding> {
        let algorithm = &self.configured.algorithm;
        let method = self.configured.method_for(&info.name);
        let copy =
            |tensor: &Tensor| Ok(Fragment::from(&fresh_copy(&tensor.f_detach()?, Device::Cpu)?));
        let stored: Vec<Fragment> =
            method.compress(info, tensors)?.iter().map(copy).collect::<Result<_>>()?;
        let fragment = method.decompress(info, &stored)?;
        self.require_weight(info, &fragment.to_tensor()?, "decompress")?;
        let fragment = fragment.call("aten::reshape", [info.shape().into()])?;
        let values = fragment
            .to_tensor()?
            .f_to_device(tensors.first().map_or(Device::Cpu, Tensor::device))?;
        Ok(Encoding::Scaled(ScaledWeight::new(
            values,
            Some(CustomForm { algorithm: algorithm.clone(), fragment }),
        )?))
    }

    fn require_weight(&self, info: &LayerInfo, weight: &Tensor, step: &str) -> Result<()> {
        let kind = weight.f_kind()?;
        let shape = weight.size();
        let wanted = info.shape();
        if kind == Kind::Float && weight.numel() as i64 == wanted.iter().product::<i64>() {
            return Ok(());
        }
        Err(self.fault(
            info,
            &format!("gives {kind:?} {shape:?} from `{step}`, but the weight is Float {wanted:?}"),
        ))
    }

    fn fault(&self, info: &LayerInfo, cause: &str) -> Error {
        Error::Config(format!("{}: `{}` {cause}", info.name, self.configured.algorithm))
    }
}

fn info(graph: &Graph, layer: &Layer) -> LayerInfo {
    LayerInfo { name: graph.node(layer.node).name.clone(), layer: layer.clone(), covariance: None }
}

impl Algorithm for Host {
    fn name(&self) -> &str {
        &self.configured.algorithm
    }

    fn restructure(&mut self, graph: &mut Graph, context: &Context) -> Result<()> {
        let selection = self.select(graph, context)?;
        selection.warn_if_empty(self.name());
        let moments = if self.configured.method.needs_inputs() {
            Moments::Covariances
        } else {
            Moments::Means
        };
        let pass = Pass {
            stage: "replacing weights",
            context,
            layers: &selection.layers,
            moments,
            samples: Pass::DEFAULT_SAMPLES,
        };

        pass.run_in_order(graph, &Hooks::default(), &mut |graph, at, statistics| {
            self.replace(graph, &selection.layers[at], statistics, context)
        })?;

        self.selection = Some(selection);
        Ok(())
    }

    /// Only an inspection comes here without a selection.
    fn place(&mut self, graph: &Graph, context: &Context) -> Result<()> {
        self.selection =
            Some(self.selection.take().map_or_else(|| self.select(graph, context), Ok)?);
        Ok(())
    }

    fn attach<'a>(&'a self, hooks: &mut Hooks<'a>) {
        for (at, (info, tensors)) in self.tensors.iter().enumerate() {
            // Storing may lose precision, which the export is then not blamed for.
            hooks.add(InsertionPoint::Weight(info.layer.weight), move |_| {
                self.stored.get(at).map_or_else(|| self.project(info, tensors), Encoding::decode)
            });
        }
    }

    fn strip(&self, graph: &mut Graph) -> Result<()> {
        let mut all = self.tensors.iter().zip(&self.stored);
        all.try_for_each(|((info, _), encoding)| {
            graph.set_encoding(info.layer.weight, encoding.clone())
        })
    }

    fn describe(&self, graph: &Graph, plan: &mut Plan) {
        let treatment = if self.configured.method.factorises() {
            Treatment::Factorised
        } else {
            Treatment::Custom
        };
        self.selection.iter().for_each(|selection| {
            selection.describe(
                graph,
                plan,
                self.name(),
                |_| treatment.clone(),
                Treatment::LeftAlone,
            )
        });
    }

    fn as_trainable(&self) -> Option<&dyn Trainable> {
        Some(self)
    }

    fn as_trainable_mut(&mut self) -> Option<&mut dyn Trainable> {
        Some(self)
    }
}

impl Trainable for Host {
    fn start_training(
        &mut self,
        graph: &Graph,
        _context: &Context,
        variables: &mut Variables,
    ) -> Result<()> {
        for (info, tensors) in &mut self.tensors {
            for (at, tensor) in tensors.iter_mut().enumerate() {
                let name = format!(
                    "{}/{}/{at}",
                    self.configured.algorithm,
                    graph.weight(info.layer.weight).name
                );
                let learning =
                    if tensor.f_is_floating_point()? { Learning::Weight } else { Learning::None };
                *tensor = variables.add(&name, tensor, learning)?;
            }
        }
        Ok(())
    }

    fn finish_training(&mut self) -> Result<()> {
        let stored = self.tensors.iter().map(|(info, tensors)| self.store(info, tensors));
        self.stored = stored.collect::<Result<_>>()?;
        Ok(())
    }
}
