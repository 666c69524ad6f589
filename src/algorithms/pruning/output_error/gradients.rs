//! Gradients of a random signed sum of the outputs. Squared and averaged, they measure how much
//! all of the outputs depend on a tensor, for one backward pass.

use crate::algorithms::Context;
use crate::error::{Error, Result};
use crate::graph::Graph;
use crate::libtorch::Value;
use crate::runtime::{Executor, Hooks, InsertionPoint};
use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use tch::{Kind, Tensor};

pub(super) struct Prober<'a> {
    graph: &'a Graph,
    context: &'a Context<'a>,
    /// How many random signs have been used.
    drawn: i64,
}

pub(super) struct Probed {
    pub value: Tensor,
    pub gradient: Tensor,
}

impl<'a> Prober<'a> {
    pub fn new(graph: &'a Graph, context: &'a Context<'a>) -> Self {
        Self { graph, context, drawn: (context.seed % 1000) as i64 }
    }

    pub fn run(
        &mut self,
        points: &BTreeSet<InsertionPoint>,
        arguments: Vec<Value>,
    ) -> Result<HashMap<InsertionPoint, Probed>> {
        let (seen, mut hooks) = (RefCell::new(Vec::new()), Hooks::default());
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
        seen.take().into_iter().zip(gradients).map(pair).collect()
    }

    fn signed_sum(&mut self, result: &Value) -> Result<Tensor> {
        let mut terms = Vec::new();
        for (_, output) in
            result.tensors("output")?.into_iter().filter(|(_, output)| output.requires_grad())
        {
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

    /// A chirp's signs look random, and leave the caller's random state alone.
    fn signs(&mut self, like: &Tensor) -> Result<Tensor> {
        let start = self.drawn % (1 << 24);
        self.drawn = start + like.numel() as i64;
        let steps = Tensor::f_arange_start(start, self.drawn, (Kind::Double, like.device()))?;
        Ok(steps.f_square()?.f_sin()?.f_sign()?.f_to_kind(like.f_kind()?)?.f_view_as(like)?)
    }
}
