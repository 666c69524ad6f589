//! A session's data, and which of it serves for what.

use super::SessionBuilder;
use crate::data::{Dataset, Feed};
use crate::error::{Error, Result};

pub(super) struct Feeds {
    pub calibration: Option<Feed>,
    validation: Option<Feed>,
    /// Made-up inputs, or why there are none.
    made_up: Result<Feed, String>,
}

impl Feeds {
    pub fn take_from(builder: &mut SessionBuilder) -> Result<Self> {
        let (model, batch_size) = (builder.model, builder.batch_size);
        let feed =
            |data: Option<Dataset>| data.map(|data| model.feed(data, batch_size)).transpose();
        let (calibration, validation) =
            (feed(builder.calibration.take())?, feed(builder.validation.take())?);
        let specs = builder.config.input_specs();
        let made_up = match feed(builder.example.take())? {
            Some(example) => {
                if calibration.is_some() {
                    tracing::warn!(
                        "the example input has no effect, as the calibration data shows the shapes"
                    );
                }
                Ok(example)
            }
            None if calibration.is_some() || validation.is_some() => Err(String::new()),
            None if !specs.is_empty() => Ok(model.feed(Dataset::from_specs(&specs)?, batch_size)?),
            None => model.guess_feed().map_err(|error| error.to_string()),
        };
        Ok(Self { calibration, validation, made_up })
    }

    /// The inputs that shapes are recorded on, and that the export is verified and timed on.
    pub fn example(&self) -> Result<&Feed> {
        match (&self.calibration, &self.made_up, &self.validation) {
            (Some(feed), ..) | (_, Ok(feed), _) | (.., Some(feed)) => Ok(feed),
            (_, Err(cause), _) => Err(Error::Data(cause.clone())),
        }
    }

    /// The best data to score on, and what it is.
    pub fn evaluation(&self) -> Result<(&Feed, &'static str)> {
        Ok(match (&self.validation, &self.calibration) {
            (Some(feed), _) => (feed, "validation"),
            (_, Some(feed)) => (feed, "calibration"),
            _ => (self.example()?, "example"),
        })
    }
}
