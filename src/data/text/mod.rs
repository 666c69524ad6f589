//! Text files as columns of tokens.

mod labels;
mod records;
mod table;
mod tokenizer;

use super::column::{Column, GROUPS, LABELS};
use super::folder;
use super::options::DataOptions;
use super::part::Part;
use super::text_file::read_text;
use super::tokens::{Field, Token, Tokens};
use crate::error::{Error, Result};
use crate::libtorch::{Signature, Type};
use crate::limits;
use indexmap::IndexMap;
use records::Record;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use tch::Tensor;

#[derive(Debug)]
pub(super) struct Text {
    pub tokens: Arc<Tokens>,
    /// For each sample, its label as it is written.
    labels: Vec<Option<String>>,
    /// For each sample, the tokens that a decoder should answer.
    pub targets: Option<Vec<Vec<i64>>>,
    /// For each sample, the number of its query.
    groups: Option<Vec<i64>>,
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
        let tokens = tokenizer::encode(&records, &json, options.max_length)
            .map_err(|cause| Error::file(tokenizer, cause))?;
        if tokens.samples.is_empty() {
            return Err(Error::Data(format!("{origin}: it holds no text")));
        }
        if let Some(at) = tokens.samples.iter().position(Vec::is_empty) {
            return Err(Error::Data(format!(
                "{origin}: the tokenizer makes nothing of `{}`",
                records[at].text
            )));
        }
        tracing::info!(
            "{origin}: {} samples, with --max-length {}",
            records.len(),
            tokens.max_length
        );
        let answers: Option<Vec<Record>> =
            records.iter().map(|record| record.target.clone().map(Record::plain)).collect();
        let answers = answers.map(|answers| tokenizer::encode(&answers, &json, options.max_length));
        let targets =
            answers.transpose().map_err(|cause| Error::file(tokenizer, cause))?.map(|all| {
                let ids =
                    |sample: &Vec<Token>| sample.iter().map(|token| token.id.into()).collect();
                all.samples.iter().map(ids).collect()
            });
        let groups = number_groups(origin, &records);
        let labels = records.into_iter().map(|record| record.label).collect();
        Ok(Self { tokens: Arc::new(tokens), labels, targets, groups })
    }

    /// For a model whose labels are its next tokens.
    pub fn without_labels(&self) -> Self {
        Self { tokens: self.tokens.clone(), labels: vec![None], targets: None, groups: None }
    }

    /// The columns are named for the method's arguments.
    pub fn into_part(self, origin: String, signature: &Signature) -> Result<Part> {
        let mut fields = Vec::new();
        let mut unnamed = [Field::Ids, Field::Mask, Field::Types].into_iter();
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
            .map(|(name, field)| Column::of_tokens(name, &self.tokens, field))
            .collect();
        columns.extend(
            labels::parse(&origin, &self.labels)?
                .map(|labels| Column::in_memory(LABELS.to_owned(), labels))
                .transpose()?,
        );
        if let Some(groups) = &self.groups {
            columns.push(Column::in_memory(GROUPS.to_owned(), Tensor::f_from_slice(groups)?)?);
        }
        Part::new(origin, columns)
    }
}

/// Counts the queries from 0. One with a single row cannot be ranked, and is often a misspelt id.
fn number_groups(origin: &str, records: &[Record]) -> Option<Vec<i64>> {
    let mut sizes = IndexMap::<&str, usize>::new();
    let mut numbers = Vec::new();
    for record in records {
        let entry = sizes.entry(record.group.as_deref()?);
        numbers.push(entry.index() as i64);
        *entry.or_default() += 1;
    }
    let lone: Vec<&str> =
        sizes.iter().filter(|(_, size)| **size == 1).map(|(name, _)| *name).collect();
    if let Some(first) = lone.first() {
        tracing::warn!(
            "{origin}: {} of its {} queries have only one row, and so no order to score, such as `{first}`",
            lone.len(),
            sizes.len()
        );
    }
    Some(numbers)
}

fn read(path: &Path, options: &DataOptions) -> Result<Vec<Record>> {
    let text = read_text(path, limits::TEXT_BYTES)?;
    let lines = || text.lines().map(str::trim).filter(|line| !line.is_empty());
    let delimited =
        |usual: u8| table::delimited(&text, usual, &|rows| records::has_header(rows, options));
    let table = match folder::extension(path).as_str() {
        "jsonl" | "ndjson" | "json" => table::json_lines(&text, &options.label_columns),
        "csv" => delimited(b','),
        "tsv" | "tab" => delimited(b'\t'),
        _ if lines().all(|line| line.starts_with("{\"")) => {
            table::json_lines(&text, &options.label_columns)
        }
        _ if lines().all(|line| line.contains('\t'))
            || options.named_columns().next().is_some() =>
        {
            delimited(b'\t')
        }
        _ => {
            return Ok(lines().map(|line| Record::plain(line.to_owned())).collect());
        }
    };
    let table = table.map_err(|cause| Error::file(path, cause))?;
    let notes: String = table.notes.iter().map(|note| format!("; {note}")).collect();
    let (records, columns) =
        records::records(table, options).map_err(|cause| Error::file(path, cause))?;
    tracing::info!("{}: {columns}{notes}", path.display());
    Ok(records)
}
