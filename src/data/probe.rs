//! Finds how a dataset fits a model, by trying: what a file holds, which types, and which batch size.

use super::callee::Callee;
use super::column::{Column, GROUPS, LABELS, Storage};
use super::conversions::conversions;
use super::dataset::{Dataset, Source};
use super::feed::{Batch, Feed};
use super::media::Media;
use super::packing::Packing;
use super::part::Part;
use super::samples::{Layout, Samples};
use super::sequence::{Given, Wiring};
use super::text::Text;
use super::tokens::Field;
use crate::error::{Error, Result};
use crate::libtorch::{Signature, Value};
use tch::Kind;

/// Tried in turn on a model whose batch size was baked in by tracing.
const FIXED_BATCH_SIZES: [usize; 10] = [1, 2, 3, 4, 5, 6, 8, 16, 32, 64];
/// A file with more rows than this is never tried as one call.
const MAX_ROWS_IN_A_CALL: usize = 256;

impl Feed {
    /// Checks the data, and that the model runs on it.
    pub fn new(
        Dataset { origin, source }: Dataset,
        target: &Callee,
        batch_size: Option<usize>,
    ) -> Result<Self> {
        if batch_size == Some(0) {
            return Err(Error::Config("the batch size must be at least 1".to_owned()));
        }
        let feed = match source {
            Source::Parts(parts) => {
                let parts = join_arrays(&origin, parts, target.signature)?;
                Self::of_parts(origin, parts, target, batch_size)?
            }
            Source::Text(text) => Self::of_text(origin, text, target, batch_size)?,
            Source::Images(images) => {
                let media = images.into_media(&origin, target)?;
                Self::of_media(origin, media, target, batch_size)?
            }
            Source::Sound(sound) => {
                let media = sound.into_media(&origin, target)?;
                Self::of_media(origin, media, target, batch_size)?
            }
            Source::Calls(calls) => {
                let samples = Samples::new(Vec::new(), calls, target.signature)?;
                Self::of_calls(origin, samples, target, batch_size)?
            }
        };
        let samples = feed.samples();
        samples.unused_columns().filter(|_| feed.sequences.is_none()).for_each(|column| {
            tracing::warn!("{}: the model has no argument for `{}`", feed.origin(), column.name)
        });
        if let Some([from, _]) = samples.conversion.channels {
            let (had, gets) = if from == 1 { ("first", "last") } else { ("last (NHWC)", "first") };
            tracing::info!(
                "{}: it has channels {had}, and the model gets them {gets}",
                feed.origin()
            );
        }
        drop(samples);
        Ok(feed.on(target.device))
    }

    fn of_parts(
        origin: String,
        parts: Vec<Part>,
        target: &Callee,
        batch_size: Option<usize>,
    ) -> Result<Self> {
        let Some(wiring) = Wiring::find(target, Given::Columns(&parts[0].columns))? else {
            let samples = Samples::new(parts, Vec::new(), target.signature)?;
            return Self::of_calls(origin, samples, target, batch_size);
        };
        let samples = Samples::new(parts, Vec::new(), &wiring.data)?;
        Self::of_sequences(origin, samples, target, wiring, None)?.confirmed(target, batch_size)
    }

    fn of_media(
        origin: String,
        media: Media,
        target: &Callee,
        batch_size: Option<usize>,
    ) -> Result<Self> {
        if let Some((mask, _)) = &media.input.mask {
            tracing::info!(
                "{origin}: `{mask}` gets ones where a sample has no padding, and else zeros"
            );
        }
        let part = Part::new(origin.clone(), Column::of_media(media)?)?;
        Self::of_parts(origin, vec![part], target, batch_size)
    }

    fn of_text(
        origin: String,
        text: Text,
        target: &Callee,
        batch_size: Option<usize>,
    ) -> Result<Self> {
        if let Some(wiring) = Wiring::find(target, Given::Text)? {
            let is_optional = wiring.is_optional() && target.sequence.state.is_empty();
            let part = text.without_labels().into_part(origin.clone(), &wiring.data)?;
            let samples = Samples::new(vec![part], Vec::new(), &wiring.data)?;
            match Self::of_sequences(origin.clone(), samples, target, wiring, text.targets.clone())
            {
                // A classifier may take a state that nobody gives it, or a second text.
                Err(Error::Data(_)) if is_optional => {}
                Ok(feed) if is_optional && !feed.generates() => {}
                Ok(feed) if !feed.generates() && !feed.has_state() => tracing::warn!(
                    "{origin}: the model scores no next tokens, so each of its arguments for ids gets the same text"
                ),
                other => return other?.confirmed(target, batch_size),
            }
        }
        let part = text.into_part(origin.clone(), target.signature)?;
        let samples = Samples::new(vec![part], Vec::new(), target.signature)?;
        Self::of_calls(origin, samples, target, batch_size)
    }

    /// Each batch is one call.
    fn of_calls(
        origin: String,
        samples: Samples,
        target: &Callee,
        batch_size: Option<usize>,
    ) -> Result<Self> {
        if !target.sequence.start_tokens.is_empty() {
            tracing::warn!("--start-token has no effect, as no decoder lacks its tokens");
        }
        let mut feed = Self::of_one_sample_at_a_time(origin, samples, target.module.device);
        feed.fit(target, batch_size)?;
        feed.refuse_harmful_nan(target)?;
        feed.label_next_tokens(target)?;
        Ok(feed)
    }

    fn fit(&mut self, target: &Callee, wanted: Option<usize>) -> Result<()> {
        let samples = self.samples();
        let conversions = conversions(&samples, target.floats);
        let packing = samples.packing(target.module)?;
        let layouts = layouts(&samples, packing.as_ref(), target, wanted);
        let hint = advice(&samples, packing.as_ref());
        drop(samples);
        let mut failure = None;
        for ((layout, size), conversion) in layouts
            .into_iter()
            .flat_map(|layout| conversions.iter().map(move |conversion| (layout, *conversion)))
        {
            self.arrange(layout, conversion, size.unwrap_or(1), size.is_none());
            match [1, 2]
                .into_iter()
                .take(if size.is_none() { 2 } else { 1 })
                .try_for_each(|size| self.attempt(target, self.batch_of(0, size)).map(drop))
            {
                Ok(()) => {
                    if let Some(Packing { input, .. }) = packing.filter(|_| layout == Layout::Call)
                    {
                        tracing::info!(
                            "{}: each file is one call, as `{input}` holds positions within it",
                            self.origin()
                        );
                    }
                    if let Some(size) = size.filter(|size| {
                        layout == Layout::Rows && wanted.is_some_and(|wanted| wanted != *size)
                    }) {
                        tracing::warn!(
                            "the model does not take the batch size asked for, so {size} is used"
                        );
                    }
                    self.arrange(
                        layout,
                        conversion,
                        size.or(wanted).unwrap_or(Self::DEFAULT_BATCH_SIZE),
                        size.is_none(),
                    );
                    return Ok(());
                }
                Err(Error::Data(cause)) => drop(failure.get_or_insert(cause)),
                Err(other) => return Err(other),
            }
        }
        Err(Error::Data(format!("{}{hint}", failure.unwrap_or_default())))
    }

    fn attempt(&self, target: &Callee, batch: Batch) -> Result<Value> {
        let arguments = self.call(batch)?;
        tch::no_grad(|| target.module.call(&target.signature.name, arguments))
            .map_err(|cause| self.misfit(batch, &cause))
    }

    /// Text is its own label for a model that scores the next token: one whose first scores do not
    /// depend on what follows.
    fn label_next_tokens(&mut self, target: &Callee) -> Result<()> {
        let found = self.samples().columns().find_map(|column| match &column.storage {
            Storage::Tokens(tokens, Field::Ids) => Some((column.name.clone(), tokens.clone())),
            _ => None,
        });
        let Some((name, tokens)) = found.filter(|_| !self.has_labels()) else { return Ok(()) };
        let Some(start) =
            (0..self.sample_count()).find(|at| tokens.length(self.sample_at(*at)) > 1)
        else {
            return Ok(());
        };
        let mut firsts = Vec::new();
        for later in [0, 1] {
            let arguments = self.call(self.batch_of(start, 1))?;
            // The place of the sample's first token, which may come after padding.
            let mut first = 0;
            for (argument, value) in target.signature.arguments.iter().zip(&arguments) {
                for (_, ids) in
                    value.tensors(&argument.name)?.into_iter().filter(|(input, _)| *input == name)
                {
                    first = tokens.start(self.sample_at(start), ids.size()[1] as usize) as i64;
                    drop(ids.f_get(0)?.f_slice(0, first + 1, None, 1)?.f_fill_(later)?);
                }
            }
            let result = tch::no_grad(|| target.module.call(&target.signature.name, arguments));
            match result.and_then(|result| result.tensors("")).unwrap_or_default().first() {
                Some((_, scores)) if matches!(scores.size()[..], [_, length, classes] if length > first + 1 && classes >= tokens.vocabulary as i64) => {
                    firsts.push(scores.f_get(0)?.f_get(first)?)
                }
                _ => return Ok(()),
            }
        }
        if firsts[0].f_allclose(&firsts[1], 1e-3, 1e-4, false)? {
            let labels = Column::of_tokens(LABELS.to_owned(), &tokens, Field::NextIds);
            self.samples().parts[0].columns.push(labels);
        }
        Ok(())
    }
}

/// The layouts to try in turn, each with its batch size, or with `None` for batches of any size.
fn layouts(
    samples: &Samples,
    packing: Option<&Packing>,
    target: &Callee,
    wanted: Option<usize>,
) -> Vec<(Layout, Option<usize>)> {
    let are_tensors = samples
        .columns()
        .all(|column| matches!(column.storage, Storage::Memory(_) | Storage::File(_)));
    if let Some(packing) = packing.filter(|_| are_tensors) {
        let stacked = [(Layout::Sample, None), (Layout::Sample, Some(1))];
        let stacked = stacked.into_iter().filter(|_| packing.may_stack);
        return [(Layout::Call, Some(1))].into_iter().chain(stacked).collect();
    }
    let rows: Option<Vec<usize>> = samples.parts.iter().map(Part::rows).collect();
    let first_rows = rows.and_then(|rows| rows.first().copied());
    let is_folder = samples.parts.len() > 1;

    let mut layouts = Vec::new();
    layouts.extend(first_rows.map(|_| (Layout::Rows, None)));
    if are_tensors && (is_folder || first_rows.is_some_and(|rows| rows <= 4)) {
        layouts.push((Layout::Sample, None));
    }
    if let Some(rows) = first_rows {
        let sizes = wanted
            .into_iter()
            .chain(target.example_batch_size)
            .chain(FIXED_BATCH_SIZES.into_iter().filter(|size| *size <= target.most_samples))
            .chain((rows <= MAX_ROWS_IN_A_CALL).then_some(rows));
        layouts.extend(sizes.map(|size| (Layout::Rows, Some(size))));
    }
    if are_tensors && (is_folder || first_rows.is_none()) {
        layouts.extend([(Layout::Call, Some(1)), (Layout::Sample, Some(1))]);
    }
    layouts
}

/// What to say after the model has failed on the data.
fn advice(samples: &Samples, packing: Option<&Packing>) -> String {
    let remedy = samples.columns().find_map(|column| match (&column.storage, column.kind) {
        (Storage::Media(media), _) => Some(media.decoder.advice()),
        (Storage::Tokens(..), _) => {
            Some("check that the tokenizer is the model's own, and --max-length")
        }
        (_, Kind::Uint8) if column.shape.len() > 2 => Some(
            "pixels in uint8 are not normalised here, so convert them or give a folder of images",
        ),
        _ => None,
    });
    let uneven = samples.parts.first().and_then(Part::unevenness).filter(|_| packing.is_none());
    uneven.as_deref().or(remedy).map_or(String::new(), |advice| format!("; {advice}"))
}

/// In a folder, `.npy` files are the arguments and the labels if they have those names, and else samples.
fn join_arrays(origin: &str, mut parts: Vec<Part>, signature: &Signature) -> Result<Vec<Part>> {
    let mut arrays: Vec<&mut Part> =
        parts.iter_mut().filter(|part| part.origin.to_lowercase().ends_with(".npy")).collect();
    let is_known = |name: &str| {
        [LABELS, GROUPS].contains(&name)
            || signature.arguments.iter().any(|argument| {
                name.split('.').next() == Some(&argument.name)
                    && argument.ty != crate::libtorch::Type::Tensor
                    || name == argument.name
            })
    };
    let names: std::collections::HashSet<String> =
        arrays.iter().map(|part| part.columns[0].name.clone()).collect();
    let unknown = names.iter().filter(|name| !is_known(name)).count();
    if arrays.len() > 1
        && names.len() == arrays.len()
        && unknown <= usize::from(names.contains(LABELS))
    {
        return Ok(vec![Part::new(
            origin.to_owned(),
            parts.into_iter().flat_map(|part| part.columns).collect(),
        )?]);
    }
    if arrays.len() > 1 {
        arrays.iter_mut().for_each(|part| "array".clone_into(&mut part.columns[0].name));
    }
    Ok(parts)
}
