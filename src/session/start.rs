//! The phases from preparing to training.

use super::{Session, SessionBuilder};
use crate::auto;
use crate::candidate::{Candidate, Settings};
use crate::error::{Error, Result};
use crate::prepared::{Needs, Prepared};
use crate::report;
use crate::summary::Inspection;
use crate::training::{Run, Trainee};

impl SessionBuilder<'_> {
    /// Imports the model, places the algorithms, fits them, and trains on any training data.
    pub fn build(self) -> Result<Session> {
        let _guard = tch::no_grad_guard();
        let mut builder = self;
        let prepared = builder.prepare()?;
        builder.build_on(prepared)
    }

    /// Describes the model and what the config would do to it, without fitting anything.
    pub fn inspect(self) -> Result<Inspection> {
        let _guard = tch::no_grad_guard();
        let mut builder = self;
        let setup = std::mem::take(&mut builder.setup);
        let prepared = Prepared::for_inspection(builder.model, setup, builder.needs()?)?;
        let (mut candidate, _) = builder.candidate(prepared)?;
        if let Err(error) = candidate.prepared.feeds.example() {
            tracing::warn!("{error}");
        }
        candidate.place()?;
        report::inspection(&candidate)
    }

    /// Like [`Self::build`], for one of several configs on the same model, data and options. It
    /// takes over the `last` one's preparation if it can, and calls `add_data` only if not.
    pub(crate) fn build_next(
        mut self,
        last: &mut Option<Prepared>,
        add_data: impl FnOnce(Self) -> Result<Self>,
    ) -> Result<Session> {
        let _guard = tch::no_grad_guard();
        let needs = self.needs()?;
        let prepared = match last.take().filter(|prepared| prepared.needs == needs) {
            Some(prepared) => prepared,
            None => {
                self = add_data(self)?;
                let mut prepared = self.prepare()?;
                prepared.keep_measurements();
                prepared
            }
        };
        self.build_on(last.insert(prepared).share()?)
    }

    fn needs(&self) -> Result<Needs> {
        Ok(Needs {
            widens: !self.config.algorithms().is_empty()
                || self.export.target().is_for_gpu()
                || self.goal.needs_search(&self.config),
            training_batch_size: self.config.training().batch_size,
            input_specs: self.config.input_specs(),
            holds_back: self.training.checkpoint_holds_back()?,
            has_callers_loop: self.training.steps_per_epoch.is_some(),
        })
    }

    fn prepare(&mut self) -> Result<Prepared> {
        let mut prepared =
            Prepared::for_export(self.model, std::mem::take(&mut self.setup), self.needs()?)?;
        if self.training.ranks.is_first() {
            prepared.check_calibration_data()?;
        }
        Ok(prepared)
    }

    fn build_on(mut self, prepared: Prepared) -> Result<Session> {
        let searches = self.goal.needs_search(&self.config);
        if searches
            && (prepared.feeds.training.is_some() || self.training.steps_per_epoch.is_some())
        {
            return Err(Error::Config(
                "a search does not train: search first, and then train with the config that it writes".to_owned(),
            ));
        }
        let (candidate, run) = self.candidate(prepared)?;
        let transforms: Vec<&str> =
            self.transforms.iter().map(|transform| transform.name()).collect();
        if searches {
            let (chosen, report) = auto::search(candidate, &self.goal)?;
            let trainee = Trainee::new(chosen, &transforms)?;
            return Ok(Session { trainee, metadata: self.metadata, search: Some(report) });
        }
        let mut trainee = Trainee::new(candidate, &transforms)?;
        trainee.candidate.fit()?;
        if trainee.candidate.settings.training.is_some() {
            trainee.start()?;
        }
        if let Some(run) = run {
            run.train(&mut trainee)?;
        }
        Ok(Session { trainee, metadata: self.metadata, search: None })
    }

    /// Also returns the built-in training loop, if that is to run.
    fn candidate(&mut self, prepared: Prepared) -> Result<(Candidate, Option<Run>)> {
        self.goal.check(&self.config)?;
        if self.goal.max_drop.is_some() && prepared.feeds.validation.is_none() {
            return Err(Error::Config(
                "an accuracy budget needs validation data: give --val".to_owned(),
            ));
        }
        let (training, run) = self.training.plan(&self.config, &prepared.feeds)?;
        let graph = Candidate::transformed_graph(&prepared, &self.transforms, &mut self.metadata)?;
        let settings = Settings {
            config: self.config.clone(),
            target: self.export.target(),
            training,
            max_drop: self.goal.max_drop,
        };
        Ok((Candidate::new(prepared, graph, settings)?, run))
    }
}
