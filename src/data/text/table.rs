//! CSV, TSV and JSON Lines as rows of cells.

use crate::limits;
use indexmap::IndexSet;
use regex::Regex;
use serde_json::Value as Json;

const SEPARATORS: [u8; 4] = [b'\t', b',', b';', b'|'];

#[derive(Debug, Default)]
pub(super) struct Table {
    /// Given by JSON; otherwise the first row may hold them.
    pub names: Option<Vec<String>>,
    pub rows: Vec<Row>,
}

#[derive(Debug)]
pub(super) struct Row {
    pub line: u64,
    pub cells: Vec<String>,
}

impl Row {
    pub fn cell(&self, at: usize) -> &str {
        self.cells.get(at).map_or("", String::as_str)
    }
}

/// The separator is the first, from `usual` on, that gives every row the same cells.
pub(super) fn delimited(text: &str, usual: u8) -> Result<Table, String> {
    // Excel's way to name the separator.
    let (text, usual) = match text.as_bytes() {
        [b's', b'e', b'p', b'=', own, b'\n', ..] if own.is_ascii() => (&text[5..], *own),
        _ => (text, usual),
    };
    let width = |rows: &Vec<Row>| rows.iter().map(|row| row.cells.len()).max().unwrap_or(0);
    let mut tried = [usual]
        .into_iter()
        .chain(SEPARATORS)
        .flat_map(|own| [split(text, own, None), split(text, own, Some(b'#'))])
        .flatten();
    let rows = tried.find(|rows| width(rows) > 1).map_or_else(|| split(text, usual, None), Ok)?;
    Ok(Table { names: None, rows })
}

fn split(text: &str, separator: u8, comment: Option<u8>) -> Result<Vec<Row>, String> {
    let quoting = separator != b'\t' || is_quoted_tsv(text);
    let is_unclosed = || separator != b'\t' && text.matches('"').count() % 2 == 1;
    let mut reader = csv::ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .delimiter(separator)
        .comment(comment)
        .quoting(quoting)
        .from_reader(text.as_bytes());
    let (mut rows, mut widths) = (Vec::<Row>::new(), 0..=0);
    for record in reader.records() {
        let record = record.map_err(|cause| cause.to_string())?;
        let mut cells: Vec<String> = record.iter().map(|cell| cell.trim().to_owned()).collect();
        cells.truncate(cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1));
        let line = record.position().map_or(0, csv::Position::line);
        // Empty cells at the end of a row may be there or not.
        match rows.first() {
            _ if cells.is_empty() => continue,
            None => widths = cells.len()..=record.len(),
            Some(first) if cells.len() > *widths.end() || record.len() < *widths.start() => {
                return Err(format!(
                    "line {line} has {} cells, but line {} has {}; remove any title, and quote text that has a separator in it",
                    cells.len(),
                    first.line,
                    first.cells.len()
                ));
            }
            Some(_) => {}
        }
        rows.push(Row { line, cells });
    }
    match rows
        .last()
        .filter(|row| is_unclosed() && row.cells.iter().any(|cell| cell.contains('\n')))
    {
        Some(row) => Err(format!("a quotation mark in line {} is never closed", row.line)),
        None => Ok(rows),
    }
}

/// Many TSV files use no quoting, and have quotation marks in their text.
fn is_quoted_tsv(text: &str) -> bool {
    let Ok(cells) = Regex::new(r#"(?m)(?:^|\t)("(?:[^"]|"")*"?) *([^\t\n]?)"#) else {
        return false;
    };
    let mut widths =
        text.lines().filter(|line| !line.trim().is_empty()).map(|line| line.matches('\t').count());
    let is_even =
        widths.next().is_some_and(|first| first > 0 && widths.all(|width| width == first));
    cells.captures_iter(text).all(|cell| {
        cell[1].matches('"').count() % 2 == 0
            && cell[2].is_empty()
            && !(is_even && cell[1].contains('\n'))
    })
}

/// Each line is an object, a string, or a list. The file may also be one list of those.
pub(super) fn json_lines(text: &str) -> Result<Table, String> {
    if limits::json_nesting(text) > limits::CONFIG_NESTING {
        return Err(format!("it nests past the limit of {} levels", limits::CONFIG_NESTING));
    }
    let parse =
        |text: &str| jsonc_parser::parse_to_serde_value::<Option<Json>>(text, &Default::default());
    let mut records = Vec::new();
    if let Some(Ok(Some(Json::Array(all)))) =
        text.trim_start().starts_with('[').then(|| parse(text))
    {
        records.extend((1..).zip(all));
    } else {
        for (line, own) in (1..).zip(text.lines()) {
            let json = parse(own.trim_end().trim_end_matches(','))
                .map_err(|cause| format!("line {line} is not JSON: {}", cause.kind()))?;
            records.extend(json.map(|json| (line, json)));
        }
    }
    let cell = |json: Json| match json {
        Json::String(text) => text.trim().to_owned(),
        Json::Bool(value) => u8::from(value).to_string(),
        Json::Number(number) => number.to_string(),
        _ => String::new(),
    };
    let (mut names, mut rows) = (IndexSet::new(), Vec::new());
    for (line, record) in records {
        let entries: Vec<(String, Json)> = match record {
            Json::Object(entries) => entries.into_iter().collect(),
            Json::Array(items) => (1..).map(|at: usize| at.to_string()).zip(items).collect(),
            other => vec![("text".to_owned(), other)],
        };
        let mut cells = Vec::new();
        for (name, value) in entries {
            let (at, _) = names.insert_full(name);
            cells.resize(cells.len().max(at + 1), String::new());
            cells[at] = cell(value);
        }
        rows.push(Row { line, cells });
    }
    Ok(Table { names: Some(names.into_iter().collect()), rows })
}
