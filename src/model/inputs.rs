//! What a model takes, and data that is fitted to that.

use super::Model;
use crate::data::{Callee, Dataset, Feed, InputSpec};
use crate::error::{Error, Result};
use crate::graph::{ExportedInput, Graph, Method};
use crate::import;
use crate::libtorch::Signature;
use tch::Kind;

/// Keeps wrong guesses at the input cheap. It is eight images of the usual size.
const GUESSED_ELEMENTS: i64 = 8 * 3 * 224 * 224;

#[derive(Clone, Copy, Default)]
pub(crate) struct FeedOptions<'a> {
    pub batch_size: Option<usize>,
    /// The largest batch to try on a model that does not take every size.
    pub most_samples: Option<usize>,
    /// The model whose answers a decoder gets, if that is another.
    pub original: Option<&'a Model>,
    pub will_train: bool,
}

impl Model {
    /// Empty unless the method came from a `.pt2`.
    fn exported_inputs(&self) -> &[ExportedInput] {
        let checks = self.graph.as_ref().ok().and_then(|graph| graph.size_checks.get(&self.method));
        checks.map_or(&[], |checks| &checks.inputs)
    }

    fn example_inputs(&self) -> Option<Vec<InputSpec>> {
        import::example_inputs(self.graph.as_ref().ok()?, &self.method)
    }

    /// `size`, or the most that the model takes if that is less.
    pub(crate) fn batch_size_within(&self, size: usize) -> usize {
        self.graph.as_ref().map_or(size, |graph| graph.batch_size_within(&self.method, size))
    }

    /// Says which shapes a result will be held to.
    pub(crate) fn tell_fixed_axes(&self) {
        let inputs = self.exported_inputs();
        if let Some(ExportedInput { name, axes, .. }) = inputs.first()
            && let Some(batch) = axes.first().filter(|axis| axis.is_fixed)
        {
            tracing::warn!(
                "the batch axis of `{name}` was exported as fixed at {}, so the result takes no other size; \
                export with `dynamic_shapes` and at least two samples",
                batch.example
            );
        }
        let fixed = inputs.iter().filter(|input| input.axes.iter().any(|axis| axis.is_fixed));
        let fixed: Vec<&ExportedInput> = fixed.collect();
        let alike = fixed.chunk_by(|a, b| a.pattern() == b.pattern());
        let shapes: Vec<String> = alike
            .flat_map(|inputs| match inputs {
                [first, _, .., last] => {
                    vec![format!("`{}` to `{}` as {}", first.name, last.name, first.pattern())]
                }
                few => few
                    .iter()
                    .map(|input| format!("`{}` as {}", input.name, input.pattern()))
                    .collect(),
            })
            .collect();
        if !shapes.is_empty() {
            tracing::info!(
                "some axes were exported as fixed, so the result takes only {}; --any-size lifts that",
                shapes.join(", ")
            );
        }
    }

    /// With the given arguments as its defaults.
    fn bound_signature(&self) -> Result<Signature> {
        let mut signature = self.signature()?.clone();
        for argument in &mut signature.arguments {
            argument.default =
                self.arguments.get(&argument.name).cloned().or(argument.default.take());
        }
        Ok(signature)
    }

    pub(crate) fn feed(&self, dataset: Dataset, batch_size: Option<usize>) -> Result<Feed> {
        self.feed_with(dataset, FeedOptions { batch_size, ..FeedOptions::default() })
    }

    pub(crate) fn feed_with(&self, dataset: Dataset, options: FeedOptions) -> Result<Feed> {
        let FeedOptions { batch_size, most_samples, original, will_train } = options;
        let signature = &self.bound_signature()?;
        let examples = self.example_inputs().unwrap_or_default();
        let example = examples.first().map_or(&[][..], |first| &first.shape);
        let floats = self.graph.as_ref().map_or(Kind::Float, Graph::float_kind);
        let example_batch_size = example
            .first()
            .and_then(|size| usize::try_from(*size).ok())
            .filter(|size| (1..=4096).contains(size));
        Feed::new(
            dataset,
            &Callee {
                module: &self.module,
                signature,
                graph: self.graph.as_ref().ok(),
                examples: &examples,
                sequence: &self.sequence,
                teacher: &original.unwrap_or(self).module,
                will_train,
                device: self.device,
                floats,
                example_batch_size,
                most_samples: most_samples.unwrap_or(usize::MAX),
                media_input: &|| self.media_input(signature),
                pixel_range: &|shape| self.pixel_range(signature, shape),
            },
            batch_size,
        )
        .map(|feed| {
            let size = self.batch_size_within(feed.batch_size());
            if size == feed.batch_size() {
                return feed;
            }
            if batch_size.is_some() {
                tracing::warn!(
                    "the model was exported for batches of at most {size}, so that is used"
                );
            }
            feed.in_batches_of(size)
        })
    }

    /// Made-up inputs of the first likely shape on which the model runs.
    pub(crate) fn guess_feed(&self) -> Result<Feed> {
        let mut graph = self.graph()?.clone();
        import::normalize(&mut graph, None, false)?;
        let method =
            Method { signature: self.bound_signature()?, body: graph.method(&self.method)?.body };
        for specs in self.example_inputs().into_iter().chain(import::likely_inputs(&graph, &method))
        {
            let elements: i64 = specs.iter().map(|spec| spec.shape.iter().product::<i64>()).sum();
            let most_samples = (GUESSED_ELEMENTS / elements.max(1)).max(2) as usize;
            let options =
                FeedOptions { most_samples: Some(most_samples), ..FeedOptions::default() };
            if let Ok(feed) =
                Dataset::from_specs(&specs).and_then(|example| self.feed_with(example, options))
            {
                let shapes: Vec<String> = specs.iter().map(ToString::to_string).collect();
                tracing::info!(
                    "no input was given, so {} is assumed; --input sets another",
                    shapes.join(", ")
                );
                return Ok(feed);
            }
        }
        Err(Error::Data(format!(
            "{}: the shapes of its inputs are unknown; give --data or --input",
            self.name
        )))
    }
}
