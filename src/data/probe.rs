//! Finds how a dataset fits a model, by trying: what a file holds, which types, and which batch size.

use super::binding::LABELS;
use super::column::{Column, Storage, is_float};
use super::dataset::{Dataset, Source};
use super::feed::{Batch, Feed};
use super::images::ImageNeeds;
use super::packing::Packing;
use super::part::Part;
use super::samples::{Conversion, Layout, Samples};
use super::tokens::Field;
use crate::error::{Error, Result};
use crate::libtorch::{Module, Signature, Value};
use tch::{Device, Kind};

/// Tried in turn on a model whose batch size was baked in by tracing.
const FIXED_BATCH_SIZES: [usize; 10] = [1, 2, 3, 4, 5, 6, 8, 16, 32, 64];
/// A file with more rows than this is never tried as one call.
const MAX_ROWS_IN_A_CALL: usize = 256;

type SideFor<'a> = &'a dyn Fn(ImageNeeds) -> u32;

/// The method that data goes to.
pub(crate) struct Callee<'a> {
    pub module: &'a Module,
    pub signature: &'a Signature,
    /// Where the feed is to put its calls, once the module has been tried on them.
    pub device: Device,
    /// The type of the model's weights.
    pub floats: Kind,
    /// The batch size that it was exported with.
    pub example_batch_size: Option<usize>,
    /// The largest batch to try on a model that does not take every size.
    pub most_samples: usize,
    /// What it wants of images, given a side to try it on for what is known so far.
    pub images: &'a dyn Fn(SideFor) -> ImageNeeds,
}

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
        let (parts, calls) = match source {
            Source::Parts(parts) => (join_arrays(&origin, parts, target.signature)?, Vec::new()),
            Source::Text(text) => {
                (vec![text.into_part(origin.clone(), target.signature)?], Vec::new())
            }
            Source::Images(images) => {
                let needs = (target.images)(&|needs| images.geometry(needs).crop);
                (vec![images.into_part(origin.clone(), needs)?], Vec::new())
            }
            Source::Calls(calls) => (Vec::new(), calls),
        };
        let mut feed = Self::of_one_sample_at_a_time(
            origin,
            Samples::new(parts, calls, target.signature)?,
            target.module.device,
        );
        feed.fit(target, batch_size)?;
        feed.refuse_harmful_nan(|call| {
            tch::no_grad(|| target.module.call(&target.signature.name, call))
        })?;
        feed.label_next_tokens(target)?;
        let samples = feed.samples();
        samples.unused_columns().for_each(|column| {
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

/// The likeliest first: NumPy's float64 and int32 are rarely what a model takes.
fn conversions(samples: &Samples, floats: Kind) -> Vec<Conversion> {
    let inputs = || samples.columns().filter(|column| column.name != LABELS);
    let has = |accepts: &dyn Fn(Kind) -> bool| inputs().any(|column| accepts(column.kind));
    let float_kinds = match inputs().map(|column| column.kind).find(|kind| is_float(*kind)) {
        None => vec![None],
        Some(Kind::Double) => vec![Some(floats), Some(Kind::Float), None],
        Some(stored) => [None]
            .into_iter()
            .chain([floats, Kind::Float].into_iter().filter(|kind| *kind != stored).map(Some))
            .collect(),
    };
    let integer_kinds = if has(&|kind| matches!(kind, Kind::Int8 | Kind::Int16 | Kind::Int)) {
        vec![Some(Kind::Int64), None]
    } else {
        vec![None]
    };
    let is_narrow = |axis: i64| {
        inputs().any(|column| {
            matches!(column.shape.len(), 3 | 4)
                && is_float(column.kind)
                && column.shape[axis as usize + column.shape.len() - 4] <= 4
        })
    };
    let moves = [None]
        .into_iter()
        .chain([[3, 1], [1, 3]].into_iter().filter(|[from, _]| is_narrow(*from)).map(Some));
    let paddings = if inputs().any(|column| matches!(column.storage, Storage::Tokens(..))) {
        &[false, true][..]
    } else {
        &[false]
    };
    let mut all = Vec::new();
    for (channels, floats) in
        moves.flat_map(|channels| float_kinds.iter().map(move |floats| (channels, *floats)))
    {
        for integers in &integer_kinds {
            all.extend(paddings.iter().map(|pads_fully| Conversion {
                floats,
                integers: *integers,
                channels,
                pads_fully: *pads_fully,
            }));
        }
    }
    all.dedup();
    all
}

/// What to say after the model has failed on the data.
fn advice(samples: &Samples, packing: Option<&Packing>) -> String {
    let remedy = samples.columns().find_map(|column| match (&column.storage, column.kind) {
        (Storage::Pictures(_), _) => Some("; --crop sets the size of the images"),
        (Storage::Tokens(..), _) => {
            Some("; check that the tokenizer is the model's own, and --max-length")
        }
        (_, Kind::Uint8) if column.shape.len() > 2 => Some(
            "; pixels in uint8 are not normalised here, so convert them or give a folder of images",
        ),
        _ => None,
    });
    let uneven = samples.parts.first().and_then(Part::unevenness).filter(|_| packing.is_none());
    uneven.map_or(remedy.unwrap_or_default().to_owned(), |uneven| format!("; {uneven}"))
}

/// In a folder, `.npy` files are the arguments and the labels if they have those names, and else samples.
fn join_arrays(origin: &str, mut parts: Vec<Part>, signature: &Signature) -> Result<Vec<Part>> {
    let mut arrays: Vec<&mut Part> =
        parts.iter_mut().filter(|part| part.origin.to_lowercase().ends_with(".npy")).collect();
    let is_known = |name: &str| {
        name == LABELS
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
