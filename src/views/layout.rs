//! Fits tables and sentences to the width of the terminal.

use super::text::printable;
use crate::graph::with_short_names;
use comfy_table::{CellAlignment, Table, presets};
use std::ops::Range;
use textwrap::core::display_width;

/// For output that goes to a file or a pipe. Scripts search that for whole sentences, so few are wrapped.
const PIPED_TABLE_WIDTH: usize = 120;
const PIPED_SENTENCE_WIDTH: usize = 160;
const LEAST_WIDTH: usize = 40;
/// Sentences cannot be read in a narrower column.
const LEAST_SENTENCE_WIDTH: usize = 32;
/// A column that is wider holds names, which may get lines of their own.
const MOST_LABEL_WIDTH: usize = 40;
const INDENT: &str = "    ";
const GAP: &str = "  ";

/// `COLUMNS` goes first, as it does for other programs.
fn line_width(if_piped: usize) -> usize {
    let of_terminal = || terminal_size::terminal_size_of(std::io::stdout());
    let given = std::env::var("COLUMNS").ok().and_then(|columns| columns.parse().ok());
    let width = given.or_else(|| of_terminal().map(|(width, _)| width.0.into()));
    width.unwrap_or(if_piped).max(LEAST_WIDTH)
}

/// Columns in `numeric` are aligned to the right.
pub(super) fn table(
    header: &[&str],
    numeric: Range<usize>,
    rows: impl IntoIterator<Item = Vec<String>>,
) -> String {
    let header = header.iter().map(|title| (*title).to_owned()).collect();
    let cells = |row: Vec<String>| row.iter().map(|cell| printable(cell)).collect();
    fitted_table(
        [header].into_iter().chain(rows).map(cells).collect(),
        &numeric,
        line_width(PIPED_TABLE_WIDTH),
    )
}

/// Wraps the long lines of `text`, except those of tables and of code. No name is ever broken.
pub(crate) fn wrapped(text: &str) -> String {
    let width = line_width(PIPED_SENTENCE_WIDTH);
    let fit = |line: &str| {
        let words = line.trim_start();
        if display_width(line) <= width || line.starts_with(INDENT) || words.contains(GAP) {
            return line.to_owned();
        }
        let indent = &line[..line.len() - words.len()];
        wrap(&with_short_names(words), width, indent, &format!("{indent}{GAP}"))
    };
    text.lines().map(fit).collect::<Vec<_>>().join("\n")
}

/// A table that is too wide gets short names. If that will not do, its last column wraps, and if
/// that has too little room, the names stand above their rows.
fn fitted_table(mut rows: Vec<Vec<String>>, numeric: &Range<usize>, width: usize) -> String {
    let count = rows[0].len();
    rows.iter_mut().for_each(|row| row.resize(count, String::new()));
    let all: Vec<usize> = (0..count).collect();
    let mut lines = aligned(&rows, &all, numeric);
    if widest(&lines) > width {
        rows.iter_mut().flatten().for_each(|cell| *cell = with_short_names(cell));
        lines = aligned(&rows, &all, numeric);
    }
    let (&last, others) = all.split_last().unwrap_or((&0, &[]));
    if widest(&lines) <= width {
        return lines.join("\n");
    }

    let column_width = |at: usize| widest(rows.iter().map(|row| &row[at]));
    let needed = column_width(last).min(LEAST_SENTENCE_WIDTH);
    let is_cramped = widest(&aligned(&rows, others, numeric)) + GAP.len() + needed > width;
    let names = (others.iter().copied().max_by_key(|at| column_width(*at)))
        .filter(|at| is_cramped && column_width(*at) > MOST_LABEL_WIDTH);
    let leading: Vec<usize> = others.iter().copied().filter(|at| names != Some(*at)).collect();
    let starts = aligned(&rows, &leading, numeric);
    let start_width = widest(&starts);
    let indent = if names.is_some() { INDENT } else { "" };
    let hanging = " ".repeat(indent.len() + start_width + GAP.len());
    let lines = rows.iter().zip(&starts).flat_map(|(row, start)| {
        let padding = &hanging[indent.len() + display_width(start)..];
        let start = format!("{indent}{start}{padding}");
        let width = width.max(hanging.len() + needed);
        // A name within the sentence may be wider than the column.
        let has_room =
            row[last].split(' ').all(|word| hanging.len() + display_width(word) <= width);
        let rest = wrap(
            &row[last],
            width,
            &start,
            &if has_room { hanging.clone() } else { INDENT.repeat(2) },
        );
        names.map(|at| row[at].clone()).into_iter().chain([rest.trim_end().to_owned()])
    });
    lines.filter(|line| !line.is_empty()).collect::<Vec<_>>().join("\n")
}

/// One line for each row, with these of its `columns`.
fn aligned(rows: &[Vec<String>], columns: &[usize], numeric: &Range<usize>) -> Vec<String> {
    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    table.add_rows(rows.iter().map(|row| columns.iter().map(|at| &row[*at]).collect::<Vec<_>>()));
    for (at, column) in columns.iter().zip(table.column_iter_mut()) {
        column.set_padding((0, GAP.len() as u16));
        if numeric.contains(at) {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.lines().map(|line| line.trim_end().to_owned()).collect()
}

fn widest<'a>(lines: impl IntoIterator<Item = &'a String>) -> usize {
    lines.into_iter().map(|line| display_width(line)).max().unwrap_or(0)
}

/// Lines break only at spaces, so that names and flags can be copied.
fn wrap(text: &str, width: usize, start: &str, indent: &str) -> String {
    let options = textwrap::Options::new(width)
        .initial_indent(start)
        .subsequent_indent(indent)
        .break_words(false)
        .word_splitter(textwrap::WordSplitter::NoHyphenation);
    textwrap::fill(text, options)
}

#[cfg(test)]
mod tests {
    use super::*;
    use rstest::rstest;

    const NAME: &str =
        "Net/Encoder[encoder]/Block[first_of_the_blocks]/Linear[projection]/linear_0";
    const SHORT_NAME: &str = "encoder.first_of_the_blocks.projection/linear_0";
    const PLAN: &str = "it has an integer kernel, so its weight and its input are quantized";

    #[rstest]
    #[case::whole(200, NAME, 2)]
    #[case::short_names(125, SHORT_NAME, 2)]
    #[case::wrapped(100, SHORT_NAME, 3)]
    #[case::names_above(60, SHORT_NAME, 5)]
    fn a_table_fits_and_loses_no_word(
        #[case] width: usize,
        #[case] name: &str,
        #[case] lines: usize,
    ) {
        let rows = [["layer", "bits", "plan"], [NAME, "8", PLAN]];
        let text =
            fitted_table(rows.map(|row| row.map(str::to_owned).into()).into(), &(1..2), width);
        assert!(text.lines().all(|line| line.len() <= width), "{text}");
        assert_eq!(text.lines().count(), lines, "{text}");
        let words: Vec<&str> = text.split_whitespace().collect();
        assert_eq!(words.join(" "), format!("layer bits plan {name} 8 {PLAN}"));
    }
}
