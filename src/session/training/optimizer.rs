//! SGD and Adam, as PyTorch defines them. tch's own keep their state out of reach of a checkpoint.

use crate::algorithms::training::{Learning, Variables};
use crate::config::{OptimizerMethod, OptimizerOptions, OptimizerParams};
use crate::error::Result;
use tch::Tensor;

pub(super) struct Optimizer {
    method: OptimizerMethod,
    params: OptimizerParams,
    weight_decay: f64,
    slots: Vec<Slot>,
}

struct Slot {
    name: String,
    variable: Tensor,
    learning: Learning,
    /// SGD's momentum, or Adam's mean and mean square.
    moments: Vec<Tensor>,
}

impl Optimizer {
    pub fn new(options: &OptimizerOptions, variables: &Variables) -> Result<Self> {
        let count = if options.method == OptimizerMethod::Adam { 2 } else { 1 };
        let mut slots = Vec::new();
        for (name, variable, learning) in
            variables.iter().filter(|(.., learning)| *learning != Learning::None)
        {
            let moments = (0..count).map(|_| variable.f_zeros_like()).collect::<Result<_, _>>()?;
            slots.push(Slot {
                name: name.to_owned(),
                variable: variable.shallow_clone(),
                learning,
                moments,
            });
        }
        Ok(Self {
            method: options.method,
            params: options.optimizer_params,
            weight_decay: options.weight_decay.unwrap_or(0.0),
            slots,
        })
    }

    pub fn state(&self) -> impl Iterator<Item = (String, &Tensor)> {
        self.slots.iter().flat_map(|slot| {
            (1..)
                .zip(&slot.moments)
                .map(|(order, moment)| (format!("moment{order}/{}", slot.name), moment))
        })
    }

    /// One for each variable that learns. A resumed run has none where one left alone has zeros.
    pub fn gradients(&self) -> Result<Vec<Tensor>> {
        let gradient = |slot: &Slot| {
            Ok(match slot.variable.f_grad()? {
                stored if stored.defined() => stored,
                _ => slot.variable.f_zeros_like()?,
            })
        };
        self.slots.iter().map(gradient).collect()
    }

    /// Uses up the `gradients`. `count` is the number of this step, from 1.
    pub fn step(&mut self, gradients: Vec<Tensor>, rate: f64, count: u64) -> Result<()> {
        let _guard = tch::no_grad_guard();
        for (Slot { variable, learning, moments, .. }, mut gradient) in
            self.slots.iter_mut().zip(gradients)
        {
            let rate = match *learning {
                Learning::Compression(factor) => rate * factor,
                _ if self.weight_decay == 0.0 => rate,
                _ => gradient.f_add_(&variable.f_mul_scalar(self.weight_decay)?).map(|_| rate)?,
            };
            let change = match self.method {
                OptimizerMethod::Sgd => sgd(self.params, &gradient, moments)?.f_mul_scalar(rate)?,
                OptimizerMethod::Adam => adam(self.params, &gradient, moments, rate, count)?,
            };
            drop(variable.f_sub_(&change)?);
            drop(gradient.f_zero_()?);
        }
        Ok(())
    }
}

fn sgd(params: OptimizerParams, gradient: &Tensor, moments: &mut [Tensor]) -> Result<Tensor> {
    let momentum = params.momentum.unwrap_or(0.9);
    let velocity = moments[0].f_mul_scalar_(momentum)?.f_add_(gradient)?;
    Ok(if params.nesterov == Some(true) {
        velocity.f_mul_scalar(momentum)?.f_add_(gradient)?
    } else {
        velocity
    })
}

fn adam(
    params: OptimizerParams,
    gradient: &Tensor,
    moments: &mut [Tensor],
    rate: f64,
    count: u64,
) -> Result<Tensor> {
    let betas = params.betas.unwrap_or([0.9, 0.999]);
    let [mean_share, square_share] = betas.map(|beta| 1.0 - beta.powf(count as f64));
    let mean = moments[0].f_lerp_(gradient, 1.0 - betas[0])?;
    let mut scratch = gradient.f_square()?;
    let square = moments[1].f_lerp_(&scratch, 1.0 - betas[1])?;
    let mut size = square.f_sqrt_out(&scratch)?;
    drop(size.f_add_scalar_(params.eps.unwrap_or(1e-8) * square_share.sqrt())?);
    drop(mean.f_div_out(&scratch, &size)?);
    Ok(scratch.f_mul_scalar_(rate * square_share.sqrt() / mean_share)?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{decibels, noise};
    use rstest::rstest;
    use tch::nn::{self, OptimizerConfig};

    #[rstest]
    #[case(r#"{"type": "Adam", "weight_decay": 0.1}"#, |store: &nn::VarStore| nn::adam(0.9, 0.999, 0.1).build(store, 0.05))]
    #[case(r#"{"type": "SGD"}"#, |store: &nn::VarStore| nn::sgd(0.9, 0.0, 0.0, false).build(store, 0.05))]
    #[case(
        r#"{"type": "sgd", "weight_decay": 0.1, "optimizer_params": {"momentum": 0.5, "nesterov": true}}"#,
        |store: &nn::VarStore| nn::sgd(0.5, 0.0, 0.1, true).build(store, 0.05)
    )]
    fn steps_equal_libtorch(
        #[case] keys: &str,
        #[case] build: fn(&nn::VarStore) -> Result<nn::Optimizer, tch::TchError>,
    ) {
        let mut stores = [(); 2].map(|()| Variables::new(tch::Device::Cpu));
        let [own, theirs] = stores
            .each_mut()
            .map(|store| store.add("w", &noise(&[20], 0), Learning::Weight).unwrap());
        let mut optimizer =
            Optimizer::new(&serde_json::from_str(keys).unwrap(), &stores[0]).unwrap();
        let mut reference = build(stores[1].store()).unwrap();
        for count in 1..10 {
            let loss = |weight: &Tensor| (weight - noise(&[20], count)).square().sum(None);
            loss(&own).backward();
            optimizer.step(optimizer.gradients().unwrap(), 0.05, count).unwrap();
            reference.backward_step(&loss(&theirs));
        }
        assert!(decibels(&own, &theirs) > 100.0);
    }

    #[test]
    fn ranges_do_not_decay() {
        let mut variables = Variables::new(tch::Device::Cpu);
        let both = [Learning::Weight, Learning::Compression(1.0)]
            .map(|learning| variables.add("v", &Tensor::from(1f32), learning).unwrap());
        let options = serde_json::from_str(r#"{"type": "SGD", "weight_decay": 0.5}"#).unwrap();
        let mut optimizer = Optimizer::new(&options, &variables).unwrap();
        optimizer.step(optimizer.gradients().unwrap(), 1.0, 1).unwrap();
        assert_eq!(both.map(|variable| variable.double_value(&[])), [0.5, 1.0]);
    }
}
