//! Text files as columns of tokens.

mod records;
mod table;

use super::binding::LABELS;
use super::column::{Column, Storage};
use super::part::Part;
use super::{DataOptions, Fault, folder, read_text};
use crate::error::{Error, Result};
use crate::libtorch::{Signature, Type};
use crate::limits;
use records::Record;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use tch::{Kind, Tensor};
use tokenizers::{EncodeInput, Tokenizer, TruncationParams};

const DEFAULT_MAX_LENGTH: usize = 512;
const ENCODED_AT_ONCE: usize = 1024;
/// PyTorch's label for a position that is not scored.
pub(crate) const IGNORED_LABEL: i64 = -100;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Field {
    Ids,
    Mask,
    Types,
    Positions,
    NextIds,
}

#[derive(Debug)]
pub(super) struct Tokens {
    /// The id of each token, and which text of a pair it is from.
    samples: Vec<Vec<[u32; 2]>>,
    padding: u32,
    pub max_length: usize,
    pub vocabulary: usize,
}

#[derive(Debug)]
pub(super) struct Text {
    pub tokens: Arc<Tokens>,
    labels: Option<Tensor>,
}

impl Text {
    pub fn open(
        origin: &str,
        files: &[PathBuf],
        tokenizer: &Path,
        options: &DataOptions,
    ) -> Result<Self> {
        if options.max_length.is_some_and(|length| !(1..=limits::TOKENS).contains(&length)) {
            return Err(Error::Config(format!(
                "--max-length must be from 1 to {}",
                limits::TOKENS
            )));
        }
        let records = files.iter().map(|path| read(path, options)).collect::<Result<Vec<_>>>()?;
        let records: Vec<Record> = records.into_iter().flatten().collect();
        let json = read_text(tokenizer, limits::GRAPH_TEXT_BYTES)?;
        let tokens = encode(&records, &json, options.max_length)
            .map_err(|cause| Error::file(tokenizer, cause))?;
        if tokens.samples.is_empty() {
            return Err(Error::Data(format!("{origin}: it holds no text")));
        }
        if let Some(at) = tokens.samples.iter().position(Vec::is_empty) {
            return Err(Error::Data(format!(
                "{origin}: the tokenizer makes nothing of {:?}",
                records[at].text
            )));
        }
        tracing::info!(
            "{origin}: {} samples, with --max-length {}",
            records.len(),
            tokens.max_length
        );
        Ok(Self { tokens: Arc::new(tokens), labels: labels(origin, &records)? })
    }

    /// The columns are named for the method's arguments.
    pub fn into_part(self, origin: String, signature: &Signature) -> Result<Part> {
        let (mut fields, mut unnamed) =
            (Vec::new(), [Field::Ids, Field::Mask, Field::Types].into_iter());
        for argument in &signature.arguments {
            let name = argument.name.to_lowercase();
            let words = [
                ("embed", None),
                ("head", None),
                ("mask", Some(Field::Mask)),
                ("type", Some(Field::Types)),
                ("segment", Some(Field::Types)),
                ("position", Some(Field::Positions)),
                ("ids", Some(Field::Ids)),
            ];
            let named =
                words.into_iter().find(|(word, _)| name.contains(word)).map(|(_, field)| field);
            let is_required = argument.default.is_none() && argument.ty == Type::Tensor;
            if matches!(argument.ty, Type::Dict(..)) {
                let keys = [
                    ("input_ids", Field::Ids),
                    ("attention_mask", Field::Mask),
                    ("token_type_ids", Field::Types),
                ];
                fields.extend(keys.map(|(key, field)| (format!("{}.{key}", argument.name), field)));
            } else if argument.ty == Type::Tensor || argument.ty == Type::optional(Type::Tensor) {
                let next = || unnamed.find(|field| fields.iter().all(|(_, taken)| taken != field));
                let field = named.unwrap_or_else(|| is_required.then(next).flatten());
                fields.extend(field.map(|field| (argument.name.clone(), field)));
            }
        }
        let mut columns: Vec<Column> = fields
            .into_iter()
            .map(|(name, field)| Tokens::column(&self.tokens, name, field))
            .collect();
        columns.extend(
            self.labels.map(|labels| Column::in_memory(LABELS.to_owned(), labels)).transpose()?,
        );
        Part::new(origin, columns)
    }
}

fn read(path: &Path, options: &DataOptions) -> Result<Vec<Record>> {
    let text = read_text(path, limits::TEXT_BYTES)?;
    let lines = || text.lines().map(str::trim).filter(|line| !line.is_empty());
    let table = match folder::extension(path).as_str() {
        "jsonl" | "ndjson" | "json" => table::json_lines(&text),
        "csv" => table::delimited(&text, b','),
        "tsv" | "tab" => table::delimited(&text, b'\t'),
        _ if lines().all(|line| line.starts_with("{\"")) => table::json_lines(&text),
        _ if lines().all(|line| line.contains('\t'))
            || options.label_column.is_some()
            || !options.text_columns.is_empty() =>
        {
            table::delimited(&text, b'\t')
        }
        _ => {
            return Ok(lines()
                .map(|line| Record { text: line.to_owned(), pair: None, label: None })
                .collect());
        }
    };
    let (records, source) = table
        .and_then(|table| records::records(table, options))
        .map_err(|cause| Error::file(path, cause))?;
    tracing::info!("{}: {source}", path.display());
    Ok(records)
}

fn encode(records: &[Record], json: &str, max_length: Option<usize>) -> Result<Tokens, Fault> {
    let mut tokenizer: Tokenizer =
        json.parse().map_err(|cause| format!("this is not a tokenizer.json: {cause}"))?;
    let known = || {
        ["[PAD]", "<pad>", "<|pad|>", "<|endoftext|>"]
            .into_iter()
            .find_map(|token| tokenizer.token_to_id(token))
    };
    let padding = tokenizer.get_padding().map(|own| own.pad_id).or_else(known).unwrap_or(0);
    let max_length = max_length
        .or(tokenizer.get_truncation().map(|own| own.max_length.min(limits::TOKENS)))
        .unwrap_or(DEFAULT_MAX_LENGTH);
    let is_pair = records.iter().any(|record| record.pair.is_some());
    let added = tokenizer
        .get_post_processor()
        .map_or(0, |own| tokenizers::PostProcessor::added_tokens(own, is_pair));
    if max_length <= added {
        return Err(format!("it adds {added} tokens, so --max-length must be above that").into());
    }
    tokenizer
        .with_padding(None)
        .with_truncation(Some(TruncationParams { max_length, ..TruncationParams::default() }))?;
    let mut samples = Vec::new();
    for some in records.chunks(ENCODED_AT_ONCE) {
        let inputs = some.iter().map(|Record { text, pair, .. }| {
            pair.as_deref().map_or(text.as_str().into(), |pair| (text.as_str(), pair).into())
        });
        for encoding in tokenizer.encode_batch_fast(inputs.collect::<Vec<EncodeInput>>(), true)? {
            samples.push(
                encoding
                    .get_ids()
                    .iter()
                    .zip(encoding.get_type_ids())
                    .map(|(id, side)| [*id, *side])
                    .collect(),
            );
        }
    }
    Ok(Tokens { samples, padding, max_length, vocabulary: tokenizer.get_vocab_size(false) })
}

/// Whole numbers are classes, other numbers are scores, and words are classes in their order.
fn labels(origin: &str, records: &[Record]) -> Result<Option<Tensor>> {
    let Some(cells) =
        records.iter().map(|record| record.label.as_deref()).collect::<Option<Vec<&str>>>()
    else {
        return Ok(None);
    };
    if let Some(numbers) =
        cells.iter().map(|cell| records::number(cell)).collect::<Option<Vec<f64>>>()
    {
        let kind = if numbers.iter().all(|number| number.fract() == 0.0) {
            Kind::Int64
        } else {
            Kind::Float
        };
        return Ok(Some(Tensor::f_from_slice(&numbers)?.f_to_kind(kind)?));
    }
    let classes: Vec<String> =
        cells.iter().map(|cell| cell.to_lowercase()).collect::<BTreeSet<_>>().into_iter().collect();
    if let (Some(_), Some(word)) = (
        classes.iter().find_map(|own| records::number(own)),
        classes.iter().find(|own| records::number(own).is_none()),
    ) {
        return Err(Error::Data(format!(
            "{origin}: the label `{word}` is no number, though others are"
        )));
    }
    tracing::info!("{origin}: the classes from 0 on are taken to be {}", classes.join(", "));
    let numbers: Vec<i64> = cells
        .iter()
        .map(|cell| classes.partition_point(|own| *own < cell.to_lowercase()) as i64)
        .collect();
    Ok(Some(Tensor::f_from_slice(&numbers)?))
}

impl Tokens {
    pub fn column(this: &Arc<Self>, name: String, field: Field) -> Column {
        let shape = vec![this.samples.len() as i64, this.max_length as i64];
        Column { name, shape, kind: Kind::Int64, storage: Storage::Tokens(this.clone(), field) }
    }

    pub fn count(&self) -> usize {
        self.samples.len()
    }

    pub fn length(&self, row: usize) -> usize {
        self.samples[row].len()
    }

    /// What stands where a row has no token.
    pub fn filler(&self, field: Field) -> i64 {
        match field {
            Field::Ids => self.padding.into(),
            Field::NextIds => IGNORED_LABEL,
            _ => 0,
        }
    }

    pub fn read(&self, field: Field, rows: &[usize]) -> Result<Tensor> {
        let length = rows.iter().map(|row| self.length(*row)).max().unwrap_or(0);
        let value = |sample: &[[u32; 2]], at: usize| match (
            field,
            sample.get(at + usize::from(field == Field::NextIds)),
        ) {
            (_, None) => self.filler(field),
            (Field::Ids | Field::NextIds, Some([id, _])) => i64::from(*id),
            (Field::Types, Some([_, side])) => i64::from(*side),
            (Field::Mask, _) => 1,
            (Field::Positions, _) => at as i64,
        };
        let values: Vec<i64> = rows
            .iter()
            .flat_map(|row| (0..length).map(|at| value(&self.samples[*row], at)))
            .collect();
        Ok(Tensor::f_from_slice(&values)?.f_view([rows.len() as i64, length as i64])?)
    }
}
