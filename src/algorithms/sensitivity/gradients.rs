//! Gradients of a random signed sum of the outputs. Squared and averaged, they measure how much
//! all of the outputs depend on a tensor, for one backward pass.

use crate::algorithms::Context;
use crate::error::{Error, Result};
use crate::graph::Graph;
use crate::libtorch::Value;
use crate::metrics::{choose_output, is_vocabulary};
use crate::runtime::{Executor, Hooks, InsertionPoint};
use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use tch::{Kind, Tensor};

pub(crate) struct Prober<'a> {
    graph: &'a Graph,
    context: &'a Context<'a>,
    /// How many random signs have been used.
    drawn: i64,
}

pub(crate) struct Probed {
    pub value: Tensor,
    pub gradient: Tensor,
}

impl<'a> Prober<'a> {
    pub fn new(graph: &'a Graph, context: &'a Context<'a>) -> Self {
        Self { graph, context, drawn: (context.seed % 1000) as i64 }
    }

    /// `watched` points give only their values, with an undefined gradient.
    pub fn run(
        &mut self,
        points: &BTreeSet<InsertionPoint>,
        watched: &[InsertionPoint],
        arguments: Vec<Value>,
    ) -> Result<HashMap<InsertionPoint, Probed>> {
        let (seen, values, mut hooks) =
            (RefCell::new(Vec::new()), RefCell::new(Vec::new()), Hooks::default());
        for point in watched {
            hooks.watch(*point, |tensor| {
                values
                    .borrow_mut()
                    .push((*point, Probed { value: tensor.f_detach()?, gradient: Tensor::new() }));
                Ok(())
            });
        }
        for point in points {
            // Adding a zero gives this point a gradient of its own, whoever else reads the value.
            hooks.add(*point, |tensor| {
                let zero = Tensor::f_zeros([1], (Kind::Float, tensor.device()))?
                    .f_set_requires_grad(true)?;
                let probe = zero.f_expand_as(tensor)?;
                let probed = tensor.f_add(&probe)?;
                seen.borrow_mut().push((*point, probed.f_detach()?, probe));
                Ok(probed)
            });
        }
        let gradients = tch::with_grad(|| -> Result<Vec<Tensor>> {
            let result = Executor::new(self.graph, self.context.body, self.context.device, &hooks)
                .run(arguments)?;
            let (mut total, seen) = (self.signed_sum(&result)?, seen.borrow());
            let probes: Vec<&Tensor> = seen.iter().map(|(.., probe)| probe).collect();
            // libtorch refuses a gradient for a probe that the sum does not reach.
            for probe in &probes {
                total = total.f_add(&probe.f_narrow(0, 0, 0)?.f_sum(Kind::Float)?)?;
            }
            Ok(Tensor::f_run_backward(&[total], &probes, false, false)?)
        })?;
        let pair = |((point, value, _), gradient): (_, Tensor)| {
            Ok((point, Probed { value, gradient: gradient.f_nan_to_num(0.0, 0.0, 0.0)? }))
        };
        seen.take()
            .into_iter()
            .zip(gradients)
            .map(pair)
            .chain(values.take().into_iter().map(Ok))
            .collect()
    }

    fn signed_sum(&mut self, result: &Value) -> Result<Tensor> {
        let mut terms = Vec::new();
        let outputs = match self.context.output {
            Some(name) => vec![choose_output(result, Some(name))?],
            None => result.tensors("output")?,
        };
        for (_, output) in outputs.into_iter().filter(|(_, output)| output.requires_grad()) {
            if is_vocabulary(&output) {
                terms.push(self.likely_tokens(&output)?);
                continue;
            }
            // Each output counts alike, whatever its unit.
            let finite = output.f_nan_to_num(0.0, 0.0, 0.0)?;
            let size = finite.f_detach()?.f_square()?.f_mean(None)?.f_sqrt()?.f_clamp_min(1e-20)?;
            terms.push(finite.f_mul(&self.signs(&output)?)?.f_sum(Kind::Float)?.f_div(&size)?);
        }
        if terms.is_empty() {
            return Err(Error::Model("no output is a smooth function of the layers".to_owned()));
        }
        Ok(Tensor::f_stack(&terms, 0)?.f_sum(Kind::Float)?)
    }

    /// Weighs each token by its probability, which measures the KL divergence instead.
    fn likely_tokens(&mut self, scores: &Tensor) -> Result<Tensor> {
        let logs = scores.f_log_softmax(-1, Kind::Float)?.f_clamp_min(-80)?;
        let weights = logs.f_detach()?.f_mul_scalar(0.5)?.f_exp_()?.f_mul_(&self.signs(scores)?)?;
        Ok(logs.f_mul(&weights)?.f_sum(Kind::Float)?)
    }

    /// A chirp's signs look random, and leave the caller's random state alone.
    fn signs(&mut self, like: &Tensor) -> Result<Tensor> {
        let start = self.drawn % (1 << 24);
        self.drawn = start + like.numel() as i64;
        let steps = Tensor::f_arange_start(start, self.drawn, (Kind::Double, like.device()))?;
        Ok(steps.f_square()?.f_sin()?.f_sign()?.f_to_kind(like.f_kind()?)?.f_view_as(like)?)
    }
}
