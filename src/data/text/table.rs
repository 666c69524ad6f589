//! CSV, TSV and JSON Lines as rows of cells.

use crate::limits;
use indexmap::IndexSet;
use regex::Regex;
use serde_json::Value as Json;

const SEPARATORS: [u8; 4] = [b'\t', b',', b';', b'|'];

#[derive(Debug, Default)]
pub(super) struct Table {
    /// The header, or the keys of JSON.
    pub names: Option<Vec<String>>,
    pub rows: Vec<Row>,
    /// Tells the user of the lines that are not one row each.
    pub notes: Vec<String>,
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

    fn spans_lines(&self) -> bool {
        self.cells.iter().any(|cell| cell.contains('\n'))
    }
}

/// The column that a user means: by its name, by that in another case, or by its number from 1.
pub(super) fn column_named(names: &[String], wanted: &str) -> Option<usize> {
    let in_any_case = || names.iter().position(|name| name.eq_ignore_ascii_case(wanted));
    let by_number = || wanted.parse::<usize>().ok()?.checked_sub(1).filter(|at| *at < names.len());
    names.iter().position(|name| name == wanted).or_else(in_any_case).or_else(by_number)
}

/// `usual` is the separator that the file's name suggests. `has_header` says whether the first of
/// some rows names the columns.
pub(super) fn delimited(
    text: &str,
    usual: u8,
    has_header: &dyn Fn(&[Row]) -> bool,
) -> Result<Table, String> {
    // Excel's way to name the separator. Its line stays, empty, so that the others keep their numbers.
    let (text, named) = match text.as_bytes() {
        [b's', b'e', b'p', b'=', named, b'\n', ..] if named.is_ascii() => {
            (&text[5..], Some(*named))
        }
        _ => (text, None),
    };
    let is_hashed = |line: &&str| line.starts_with('#') || line.trim().is_empty();
    let top: Vec<&str> = text.split_inclusive('\n').take_while(is_hashed).collect();
    let below = &text[top.iter().map(|line| line.len()).sum()..];
    let separator =
        named.map_or_else(|| separator(if below.is_empty() { text } else { below }, usual), Ok)?;

    // The lines at the top that start with `#` are comments if a header follows, and else rows.
    let mut rows = split(below, separator, top.len() as u64 + 1)?;
    let mut notes = Vec::new();
    if top.iter().any(|line| line.starts_with('#')) {
        if has_header(&rows) {
            notes.push(format!("the lines above line {} are comments", rows[0].line));
        } else {
            rows = split(text, separator, 1).map_err(|cause| {
                format!("{cause}; a line that starts with `#` is a row, unless a header follows")
            })?;
        }
    }
    let header = has_header(&rows).then(|| rows.remove(0));
    notes.extend(header.iter().map(|header| format!("line {} is the header", header.line)));
    let first_of_several_lines = rows.iter().find(|row| row.spans_lines());
    notes.extend(
        first_of_several_lines.map(|row| {
            format!("quoted text runs over several lines, first from line {}", row.line)
        }),
    );
    Ok(Table { names: header.map(|header| header.cells), rows, notes })
}

/// The separator that the most rows have outside quotation marks, if over half have it.
fn separator(text: &str, usual: u8) -> Result<u8, String> {
    let unquoted: String = text.split('"').step_by(2).collect();
    let rows: Vec<&[u8]> =
        unquoted.lines().filter(|line| !line.trim().is_empty()).map(str::as_bytes).collect();
    let counts = SEPARATORS.map(|separator| {
        // One column of prose has commas too, but not in its header.
        let is_prose = separator == b','
            && usual != b','
            && rows.first().is_some_and(|first| !first.contains(&separator));
        if is_prose { 0 } else { rows.iter().filter(|row| row.contains(&separator)).count() }
    });
    let most = counts.into_iter().max().filter(|most| 2 * most > rows.len());
    let mut likeliest: Vec<u8> = (SEPARATORS.into_iter().zip(counts))
        .filter_map(|(separator, count)| (Some(count) == most).then_some(separator))
        .collect();
    // A header settles a tie, as the names in it are plain.
    if likeliest.len() > 1 {
        likeliest.retain(|separator| rows[0].contains(separator));
    }
    match likeliest[..] {
        [] => Ok(usual),
        [separator] | [separator @ b'\t', ..] => Ok(separator),
        [one, other, ..] => Err(format!(
            "from line 1 on, both `{0}` and `{1}` could be the separator; \
             name it in a first line, as `sep={0}` or `sep={1}`",
            char::from(one),
            char::from(other)
        )),
    }
}

/// Every line of `text` that has anything in a cell is part of a row, or the cause of an error.
fn split(text: &str, separator: u8, first_line: u64) -> Result<Vec<Row>, String> {
    let mut reader = csv::ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .delimiter(separator)
        .quoting(separator != b'\t' || is_quoted_tsv(text))
        .from_reader(text.as_bytes());
    let well_quoted = Regex::new(&format!(
        r#"\A(?:(?:"(?:[^"]|"")*" *|[^"\n\x{separator:02x}][^\n\x{separator:02x}]*|)(?:\x{separator:02x}|\n?\z))*\z"#
    ))
    .map_err(|cause| cause.to_string())?;
    let mut rows = Vec::<Row>::new();
    let mut widths = 0..=0;
    let mut record = csv::StringRecord::new();
    while reader.read_record(&mut record).map_err(|cause| cause.to_string())? {
        let Some(start) = record.position() else { continue };
        // The reader counts the empty lines before a record as part of it.
        let padded = &text[start.byte() as usize..reader.position().byte() as usize];
        let source = padded.trim_start_matches('\n');
        let line = first_line + start.line() - 1 + (padded.len() - source.len()) as u64;

        let mut cells: Vec<String> = record.iter().map(|cell| cell.trim().to_owned()).collect();
        cells.truncate(cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1));
        let row = Row { line, cells };
        // The reader forgives a stray quotation mark, and would take the next rows for its text.
        if source.trim_end().contains('\n') && !well_quoted.is_match(source) {
            return Err(format!("a quotation mark in line {line} is never closed"));
        }
        // Empty cells at the end of a row may be there or not.
        match rows.first() {
            _ if row.cells.is_empty() => continue,
            None => widths = row.cells.len()..=record.len(),
            Some(first) if row.cells.len() > *widths.end() || record.len() < *widths.start() => {
                return Err(format!(
                    "line {line} has {} cells, but line {} has {}; remove any title, and quote text that has a separator in it",
                    row.cells.len(),
                    first.line,
                    first.cells.len()
                ));
            }
            Some(_) => {}
        }
        rows.push(row);
    }
    Ok(rows)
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

/// Each line is an object, a string, or a list. The file may also be one list of those. A
/// list within a record is left out, unless it is in one of the `label_columns`.
pub(super) fn json_lines(text: &str, label_columns: &[String]) -> Result<Table, String> {
    if limits::json_nesting(text) > limits::CONFIG_NESTING {
        return Err(format!("it nests past the limit of {} levels", limits::CONFIG_NESTING));
    }
    let parse = |text: &str| jsonc_parser::parse_to_serde_value::<Json>(text, &Default::default());
    let mut records = Vec::new();
    let mut comments = Vec::new();
    if let Some(Ok(Json::Array(all))) = text.trim_start().starts_with('[').then(|| parse(text)) {
        records.extend((1..).zip(all));
    } else {
        for (line, source) in (1u64..).zip(text.lines()) {
            let source = source.trim().trim_end_matches(',');
            let json = parse(source)
                .map_err(|cause| format!("line {line} is not JSON: {}", cause.kind()))?;
            // The parser gives null for a line with no value, too.
            match json {
                Json::Null if source.is_empty() => {}
                Json::Null if source.starts_with('/') => comments.push(line),
                Json::Null => return Err(format!("line {line} holds null, and no text")),
                json => records.push((line, json)),
            }
        }
    }
    let (names, values) = in_columns(records);
    let labels: Vec<usize> =
        label_columns.iter().filter_map(|wanted| column_named(&names, wanted)).collect();
    let cell = |(at, json): (usize, Json)| match json {
        Json::Array(_) if labels.contains(&at) => json.to_string(),
        Json::String(text) => text.trim().to_owned(),
        Json::Bool(value) => u8::from(value).to_string(),
        Json::Number(number) => number.to_string(),
        _ => String::new(),
    };
    let row = |(line, values): (u64, Vec<Json>)| Row {
        line,
        cells: values.into_iter().enumerate().map(cell).collect(),
    };
    let note =
        |first| format!("comments are left out, {} in all, from line {first}", comments.len());
    let notes = comments.first().map(note).into_iter().collect();
    Ok(Table { names: Some(names), rows: values.into_iter().map(row).collect(), notes })
}

/// The keys of all records as they first appear, and each line's values in that order.
fn in_columns(records: Vec<(u64, Json)>) -> (Vec<String>, Vec<(u64, Vec<Json>)>) {
    let mut names = IndexSet::new();
    let mut rows = Vec::new();
    for (line, record) in records {
        let entries: Vec<(String, Json)> = match record {
            Json::Object(entries) => entries.into_iter().collect(),
            Json::Array(items) => (1..).map(|at: usize| at.to_string()).zip(items).collect(),
            other => vec![("text".to_owned(), other)],
        };
        let mut values = Vec::new();
        for (name, value) in entries {
            let (at, _) = names.insert_full(name);
            values.resize(values.len().max(at + 1), Json::Null);
            values[at] = value;
        }
        rows.push((line, values));
    }
    (names.into_iter().collect(), rows)
}
