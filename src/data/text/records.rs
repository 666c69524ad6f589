//! Which columns of a table hold the text and the labels.

use super::table::{Row, Table};
use crate::data::DataOptions;
use crate::error::suggestion;
use std::collections::BTreeSet;

const TEXT_NAMES: &str = "text sentence sentence1 sentence2 sentence_a sentence_b text1 text2 text_a text_b text_pair \
    premise hypothesis question question1 question2 query passage context document review content prompt tweet";
const LABEL_NAMES: &str =
    "label labels gold_label target class category sentiment score is_duplicate y";
const ID_NAMES: &str = "id idx index qid1 qid2 guid uid";

#[derive(Debug, PartialEq)]
pub(super) struct Record {
    pub text: String,
    pub pair: Option<String>,
    pub label: Option<String>,
}

fn is_among(names: &str, name: &str) -> bool {
    names.split_whitespace().any(|known| known.eq_ignore_ascii_case(&name.replace([' ', '-'], "_")))
}

/// Spreadsheets in many countries write a decimal comma.
pub(super) fn number(cell: &str) -> Option<f64> {
    cell.replacen(',', ".", 1).parse().ok().filter(|number: &f64| number.is_finite())
}

/// The records, and the columns that they came from in words.
pub(super) fn records(
    Table { names, mut rows }: Table,
    options: &DataOptions,
) -> Result<(Vec<Record>, String), String> {
    let names = names.or_else(|| has_header(&rows, options).then(|| rows.remove(0).cells));
    let width = rows.iter().map(|row| row.cells.len()).max().ok_or("it holds no text")?;
    let name = |at: usize| {
        names
            .as_ref()
            .map_or(Some((at + 1).to_string()), |names| names.get(at).cloned())
            .unwrap_or_default()
    };
    let all: Vec<String> = (0..width).map(name).collect();
    let find = |wanted: &String| {
        let by_number =
            wanted.parse::<usize>().ok().filter(|at| (1..=width).contains(at)).map(|at| at - 1);
        let missing = || {
            format!(
                "it has no column `{wanted}`{}",
                suggestion(wanted, all.iter().map(String::as_str))
            )
        };
        all.iter().position(|own| own == wanted).or(by_number).ok_or_else(missing)
    };
    let (mut texts, label) = (
        options.text_columns.iter().map(find).collect::<Result<Vec<_>, _>>()?,
        options.label_column.as_ref().map(find).transpose()?,
    );
    let is_id = |at: usize| {
        is_among(ID_NAMES, &all[at])
            || all[at].is_empty()
            || names.is_none() && counts_rows(&rows, at)
    };
    let free: Vec<usize> = (0..width)
        .filter(|at| {
            !texts.contains(at)
                && label != Some(*at)
                && !is_id(*at)
                && rows.iter().any(|row| !row.cell(*at).is_empty())
        })
        .collect();
    let those = |accepts: &dyn Fn(usize) -> bool| -> Vec<usize> {
        free.iter().copied().filter(|at| accepts(*at)).collect()
    };
    let named_texts = those(&|at| is_among(TEXT_NAMES, &all[at]));
    let named_label = LABEL_NAMES
        .split_whitespace()
        .find_map(|known| free.iter().copied().find(|at| is_among(known, &all[*at])));
    let likely_labels = those(&|at| {
        !named_texts.contains(&at) && free.len() + texts.len() > 1 && looks_like_labels(&rows, at)
    });
    let label = match (label.or(named_label), &likely_labels[..]) {
        (None, [only]) => Some(*only),
        (None, [_, _, ..]) => {
            tracing::warn!(
                "several columns could hold the labels, so none is used; --label-column chooses one"
            );
            None
        }
        (label, _) => label,
    };
    if texts.is_empty() {
        texts = if named_texts.is_empty() {
            those(&|at| label != Some(at) && !likely_labels.contains(&at))
        } else {
            named_texts
        };
    }
    let ([first] | [first, _]) = texts[..] else {
        return Err(format!(
            "it needs one column of text, or two for pairs; choose with --text-column from: {}",
            all.join(", ")
        ));
    };
    let record = |row: &Row| {
        let cell = |at: usize| {
            Some(row.cell(at).to_owned())
                .filter(|cell| !cell.is_empty())
                .ok_or_else(|| format!("line {} has nothing in the column `{}`", row.line, all[at]))
        };
        Ok(Record {
            text: cell(first)?,
            pair: texts.get(1).map(|at| cell(*at)).transpose()?,
            label: label.map(cell).transpose()?,
        })
    };
    let text_names: Vec<&str> = texts.iter().map(|at| all[*at].as_str()).collect();
    let labels = label.map_or("no labels".to_owned(), |at| format!("labels from `{}`", all[at]));
    Ok((
        rows.iter().map(record).collect::<Result<_, String>>()?,
        format!("text from the column `{}`, and {labels}", text_names.join("` with `")),
    ))
}

/// A header has a known name, or a word above a column of numbers.
fn has_header(rows: &[Row], options: &DataOptions) -> bool {
    let [first, rest @ ..] = rows else { return false };
    first.cells.iter().enumerate().any(|(at, cell)| {
        let is_asked_for =
            options.text_columns.iter().chain(&options.label_column).any(|name| name == cell);
        let is_known = is_asked_for
            || [TEXT_NAMES, LABEL_NAMES, ID_NAMES].iter().any(|names| is_among(names, cell));
        let tops_numbers =
            !rest.is_empty() && rest.iter().all(|row| number(row.cell(at)).is_some());
        number(cell).is_none() && !cell.is_empty() && (is_known || tops_numbers)
    })
}

fn counts_rows(rows: &[Row], at: usize) -> bool {
    rows.len() > 3
        && rows.windows(2).all(|pair| {
            number(pair[0].cell(at)).is_some_and(|own| Some(own + 1.0) == number(pair[1].cell(at)))
        })
}

/// Numbers, or a few words that keep coming back.
fn looks_like_labels(rows: &[Row], at: usize) -> bool {
    let distinct: BTreeSet<&str> =
        rows.iter().map(|row| row.cell(at)).filter(|cell| !cell.is_empty()).collect();
    distinct.iter().all(|cell| number(cell).is_some())
        || 2 * distinct.len() <= rows.len() && distinct.iter().all(|cell| !cell.contains(' '))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::text::table::{delimited, json_lines};
    use crate::testing::seeded;
    use proptest::prelude::*;

    fn rows() -> impl Strategy<Value = Vec<(String, u8)>> {
        prop::collection::vec(("[a-zé字][a-z ,;|\t\n\"'#]{0,12}[a-z]", 0u8..3), 1..8)
    }

    fn expected(rows: &[(String, u8)]) -> Vec<Record> {
        rows.iter()
            .map(|(text, label)| Record {
                text: text.clone(),
                pair: None,
                label: Some(label.to_string()),
            })
            .collect()
    }

    #[rstest::rstest]
    #[case("\"a b\t1\nc d\t0\ne \" f\t1\n")]
    #[case("\"a b\t1\nc d\t0\ne f\"\t1\n")]
    fn stray_quotation_marks_join_no_rows(#[case] text: &str) {
        assert_eq!(delimited(text, b'\t').unwrap().rows.len(), 3);
    }

    proptest! {
        #![proptest_config(seeded(500))]

        #[test]
        fn a_table_reads_back_with_any_separator(rows in rows(), separator in "[,;|\t]", is_tsv: bool, trails: bool) {
            // Such a cell cannot be told from two rows with stray quotation marks.
            prop_assume!(separator != "\t" || rows.iter().all(|(text, _)| !(text.contains('\t') && text.contains('\n'))));
            let line = |text: &str, label: &str| {
                let is_plain = !text.contains(['"', '\n']) && !text.contains(&separator);
                let text = if is_plain { text.to_owned() } else { format!("\"{}\"", text.replace('"', "\"\"")) };
                format!("{text}{separator}{label}{}\n\n", if trails { &separator } else { "" })
            };
            let body: String = rows.iter().map(|(text, label)| line(text, &label.to_string())).collect();
            let table = delimited(&(line("Sentence", "Label") + &body), if is_tsv { b'\t' } else { b',' }).unwrap();
            prop_assert_eq!(records(table, &DataOptions::default()).unwrap().0, expected(&rows));
        }

        #[test]
        fn json_lines_read_back(rows in rows(), ending in "(,| // note|\n)?\n") {
            let line = |(text, label): &(String, u8)| serde_json::json!({"id": 7, "label": label, "text": text}).to_string() + &ending;
            let table = json_lines(&rows.iter().map(line).collect::<String>()).unwrap();
            prop_assert_eq!(records(table, &DataOptions::default()).unwrap().0, expected(&rows));
        }
    }
}
