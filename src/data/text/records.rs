//! Which columns of a table hold the text and the labels.

use super::table::{Row, Table, column_named};
use crate::data::options::DataOptions;
use crate::error::suggestion;
use std::collections::BTreeSet;

const TEXT_NAMES: &str = "text sentence sentence1 sentence2 sentence_a sentence_b text1 text2 text_a text_b text_pair \
    premise hypothesis question question1 question2 query passage context document review content prompt tweet";
const LABEL_NAMES: &str =
    "label labels gold_label target class category sentiment score is_duplicate y";
const TARGET_NAMES: &str =
    "target target_text tgt translation summary highlights answer response completion output";
const ID_NAMES: &str = "id idx index qid qid1 qid2 query_id pid passage_id docid doc_id guid uid";

#[derive(Debug, PartialEq)]
pub(super) struct Record {
    pub text: String,
    pub pair: Option<String>,
    pub label: Option<String>,
    /// What a decoder should answer.
    pub target: Option<String>,
    /// What names its query.
    pub group: Option<String>,
}

impl Record {
    pub fn plain(text: String) -> Self {
        Self { text, pair: None, label: None, target: None, group: None }
    }
}

fn is_among(names: &str, name: &str) -> bool {
    names.split_whitespace().any(|known| known.eq_ignore_ascii_case(&name.replace([' ', '-'], "_")))
}

fn is_known_name(cell: &str) -> bool {
    [TEXT_NAMES, LABEL_NAMES, ID_NAMES].iter().any(|names| is_among(names, cell))
}

/// Spreadsheets in many countries write a decimal comma.
pub(super) fn number(cell: &str) -> Option<f64> {
    cell.replacen(',', ".", 1).parse().ok().filter(|number: &f64| number.is_finite())
}

/// The records, and the columns that they came from in words.
pub(super) fn records(
    Table { names, rows, .. }: Table,
    options: &DataOptions,
) -> Result<(Vec<Record>, String), String> {
    if let Some(header) = header_below_title(&rows).filter(|_| names.is_none()) {
        return Err(format!(
            "line {} looks like the header; remove the lines above it",
            header.line
        ));
    }
    let width = rows.iter().map(|row| row.cells.len()).max().ok_or("it holds no text")?;
    let name = |at: usize| {
        names
            .as_ref()
            .map_or(Some((at + 1).to_string()), |names| names.get(at).cloned())
            .unwrap_or_default()
    };
    let all: Vec<String> = (0..width).map(name).collect();
    let find = |wanted: &String| {
        let missing = || {
            if wanted.contains(',') {
                return format!("it has no column `{wanted}`; repeat the flag for each column");
            }
            format!(
                "it has no column `{wanted}`{}",
                suggestion(wanted, all.iter().map(String::as_str))
            )
        };
        column_named(&all, wanted).ok_or_else(missing)
    };
    let mut texts = options.text_columns.iter().map(find).collect::<Result<Vec<_>, _>>()?;
    let label_columns = options.label_columns.iter().map(find).collect::<Result<Vec<_>, _>>()?;
    if label_columns.iter().collect::<BTreeSet<_>>().len() < label_columns.len() {
        return Err("--label-column names one column twice".to_owned());
    }
    let label = label_columns.first().copied();
    let group = options.group_column.as_ref().map(find).transpose()?;
    let target = options.target_column.as_ref().map(find).transpose()?;
    let is_id = |at: usize| {
        is_among(ID_NAMES, &all[at])
            || all[at].is_empty()
            || names.is_none() && counts_rows(&rows, at)
    };
    let free: Vec<usize> = (0..width)
        .filter(|at| {
            !texts.contains(at)
                && !label_columns.contains(at)
                // The query's own text may name its group.
                && (group != Some(*at) || is_among(TEXT_NAMES, &all[*at]) || is_prose(&rows, *at))
                && target != Some(*at)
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
        if let Some(name) = all.iter().find(|name| texts.is_empty() && is_among(TEXT_NAMES, name)) {
            return Err(format!("the column `{name}` holds no text"));
        }
        return Err(format!(
            "it needs one column of text, or two for pairs; choose with --text-column from: {}",
            all.join(", ")
        ));
    };
    let is_target = |at: &usize| {
        is_among(TARGET_NAMES, &all[*at])
            && !texts.contains(at)
            && rows.iter().all(|row| !row.cell(*at).is_empty())
            && is_prose(&rows, *at)
    };
    let target = target.or_else(|| free.iter().copied().find(is_target));
    let only_label = label.filter(|at| target != Some(*at) && label_columns.len() < 2);
    only_label.map_or(Ok(()), |at| refuse_mixed_labels(&rows, at))?;
    let record = |row: &Row| {
        let cell = |at: usize| {
            Some(row.cell(at).to_owned())
                .filter(|cell| !cell.is_empty())
                .ok_or_else(|| format!("line {} has nothing in the column `{}`", row.line, all[at]))
        };
        Ok(Record {
            text: cell(first)?,
            pair: texts.get(1).map(|at| cell(*at)).transpose()?,
            label: match &label_columns[..] {
                [_, _, ..] => Some(format!("[{}]", classes(row, &label_columns, &all)?.join(","))),
                _ => label.map(cell).transpose()?,
            },
            group: group.map(cell).transpose()?,
            target: target.map(cell).transpose()?,
        })
    };
    let text_names: Vec<&str> = texts.iter().map(|at| all[*at].as_str()).collect();
    let labels = match (label.filter(|at| target != Some(*at)), target) {
        _ if label_columns.len() > 1 => format!("labels from {} columns", label_columns.len()),
        (Some(at), _) => format!("labels from `{}`", all[at]),
        (None, Some(at)) => format!("targets from `{}`", all[at]),
        (None, None) => "no labels".to_owned(),
    };
    Ok((
        rows.iter().map(record).collect::<Result<_, String>>()?,
        format!("text from the column `{}`, and {labels}", text_names.join("` with `")),
    ))
}

/// A 0 or a 1 from each of these columns, which have one class each.
fn classes(row: &Row, columns: &[usize], names: &[String]) -> Result<Vec<&'static str>, String> {
    let class = |at: &usize| match (number(row.cell(*at)), row.cell(*at).to_lowercase().as_str()) {
        (Some(0.0), _) | (_, "false") => Ok("0"),
        (Some(1.0), _) | (_, "true") => Ok("1"),
        (_, cell) => Err(format!(
            "line {} has `{cell}` in the column `{}`; each of several label columns must hold 0 or 1",
            row.line, names[*at]
        )),
    };
    columns.iter().map(class).collect()
}

fn is_prose(rows: &[Row], at: usize) -> bool {
    rows.iter().any(|row| row.cell(at).contains(' '))
}

/// A header has a name that was asked for, or a word above a column of numbers. A known name will
/// do too, unless a cell beside it is like the labels below, as in the row `review,1`.
pub(super) fn has_header(rows: &[Row], options: &DataOptions) -> bool {
    let [first, rest @ ..] = rows else { return false };
    let cells = || first.cells.iter().enumerate().filter(|(_, cell)| !cell.is_empty());
    let words = || cells().filter(|(_, cell)| number(cell).is_none());
    let tops_numbers =
        |at: usize| !rest.is_empty() && rest.iter().all(|row| number(row.cell(at)).is_some());
    let is_label = |(at, cell): (usize, &String)| match number(cell) {
        Some(_) => tops_numbers(at),
        None => !is_known_name(cell) && rest.iter().any(|row| row.cell(at) == cell),
    };
    words().any(|(_, cell)| options.named_columns().any(|name| name.eq_ignore_ascii_case(cell)))
        || words().any(|(at, _)| tops_numbers(at))
        || words().any(|(_, cell)| is_known_name(cell)) && !cells().any(is_label)
}

/// A row near the top with several known names.
fn header_below_title(rows: &[Row]) -> Option<&Row> {
    const TITLE_ROWS: usize = 8;
    let mut near_top = rows.iter().skip(1).take(TITLE_ROWS);
    near_top.find(|row| row.cells.iter().filter(|cell| is_known_name(cell)).count() > 1)
}

fn refuse_mixed_labels(rows: &[Row], at: usize) -> Result<(), String> {
    let has_numbers = rows.iter().any(|row| number(row.cell(at)).is_some());
    let is_word = |row: &&Row| !row.cell(at).is_empty() && number(row.cell(at)).is_none();
    rows.iter().find(is_word).filter(|_| has_numbers).map_or(Ok(()), |row| {
        Err(format!(
            "the label `{}` in line {} is no number, though others are",
            row.cell(at),
            row.line
        ))
    })
}

fn counts_rows(rows: &[Row], at: usize) -> bool {
    rows.len() > 3
        && rows.windows(2).all(|pair| {
            number(pair[0].cell(at))
                .is_some_and(|count| Some(count + 1.0) == number(pair[1].cell(at)))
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
    use crate::data::text::table;
    use crate::testing::seeded;
    use proptest::prelude::*;

    fn delimited(text: &str, usual: u8) -> Result<Table, String> {
        table::delimited(text, usual, &|rows| has_header(rows, &DataOptions::default()))
    }

    fn json_lines(text: &str) -> Result<Table, String> {
        table::json_lines(text, &[])
    }

    fn texts(text: &str, usual: u8) -> Result<Vec<String>, String> {
        let (records, _) = records(delimited(text, usual)?, &DataOptions::default())?;
        Ok(records.into_iter().map(|record| record.text).collect())
    }

    fn rows() -> impl Strategy<Value = Vec<(String, u8)>> {
        prop::collection::vec(("[a-zé字#][a-z ,;|\t\n\"'#]{0,12}[a-z]", 0u8..3), 1..8)
    }

    fn expected(rows: &[(String, u8)]) -> Vec<Record> {
        rows.iter()
            .map(|(text, label)| Record {
                target: None,
                group: None,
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

    #[rstest::rstest]
    #[case("text,label\n#a,1\nb,0\n", b',', &["#a", "b"])]
    #[case("# made in May, by us\n\n#\ntext,label\n#a,1\nb,0\n", b',', &["#a", "b"])]
    #[case("#a,1\n#b,0\nc,1\n", b',', &["#a", "#b", "c"])]
    #[case("#a;1\n#b;0\n", b',', &["#a", "#b"])]
    #[case("#,text,label\n7,a b,1\n9,c d,0\n", b',', &["a b", "c d"])]
    #[case("#a,1\nreview,0\nb,0\n", b',', &["#a", "review", "b"])]
    #[case("review,pos\na b,neg\nc d,pos\ne f,neg\n", b',', &["review", "a b", "c d", "e f"])]
    #[case("text\n#a\nb, c\nd, e\nf, g\n", b'\t', &["#a", "b, c", "d, e", "f, g"])]
    #[case("a; b\nc\nd\n", b',', &["a; b", "c", "d"])]
    #[case("a, b;1\nc;0\n", b',', &["a, b", "c"])]
    #[case("text;score\na, b;0,5\nc;1,5\n", b',', &["a, b", "c"])]
    #[case("sep=;\na;0,5\nc;1,5\n", b',', &["a", "c"])]
    #[case("a, b\t1\nc, d\t0\n", b',', &["a, b", "c, d"])]
    #[case("text,label\n\"a\n#b\",1\n5\" c,0\n", b',', &["a\n#b", "5\" c"])]
    fn every_row_is_read(#[case] text: &str, #[case] usual: u8, #[case] expected: &[&str]) {
        assert_eq!(texts(text, usual).unwrap(), expected);
    }

    #[rstest::rstest]
    #[case("text,label\na,1\n#b, c,0\n", "line 3 has 3 cells")]
    #[case("# note\n\ntext,label\n\n\na,1\n# note\n", "line 7 has 1 cells")]
    #[case("# note\na,1\nb,0\n", "unless a header follows")]
    #[case("Reviews\ntext;label\na;1\n", "line 2 has 2 cells")]
    #[case("text;label\na;1\nb\nc;0\n", "line 3 has 1 cells")]
    #[case("a;0,5\nb;1,5\n", "`sep=;`")]
    #[case("text,label\n\"a,1\nb,0\nc \" d,1\n", "line 2 is never closed")]
    #[case("text\na\n\"b\nc\n", "line 3 is never closed")]
    #[case("Reviews,Stars\ntext,label\na,1\n", "line 2 looks like the header")]
    #[case("text,label\n,1\n,0\n", "the column `text` holds no text")]
    #[case("text,label\na,1\nb,n/a\n", "`n/a` in line 3")]
    fn a_doubtful_row_is_an_error(#[case] text: &str, #[case] cause: &str) {
        let error = texts(text, b',').unwrap_err();
        assert!(error.contains(cause), "{error}");
    }

    #[test]
    fn a_column_is_named_in_any_case() {
        let options = DataOptions::default().group_column("topic");
        let text = "Topic,Words\nx,a b\nx,c d\n";
        let table = table::delimited(text, b',', &|rows| has_header(rows, &options)).unwrap();
        let (records, _) = records(table, &options).unwrap();
        assert_eq!((records.len(), records[1].group.as_deref()), (2, Some("x")));
    }

    #[rstest::rstest]
    fn a_list_of_labels_is_kept_however_its_column_is_named(
        #[values("Tags", "tags", "2")] column: &str,
    ) {
        let options = DataOptions::default().label_column(column);
        let text = r#"{"text": "a b", "Tags": [0, 1], "offsets": [3, 4]}"#;
        let table = table::json_lines(text, &options.label_columns).unwrap();
        assert_eq!(table.rows[0].cells, ["a b", "[0,1]", ""]);
        assert_eq!(records(table, &options).unwrap().0[0].label.as_deref(), Some("[0,1]"));
    }

    #[test]
    fn no_json_line_is_skipped_in_silence() {
        assert!(json_lines("\"a\"\nnull\n").unwrap_err().contains("line 2"));
        let table = json_lines("\"a\"\n// b\n\n\"#c\"\n").unwrap();
        assert_eq!(table.rows.len(), 2);
        assert_eq!(table.notes, ["comments are left out, 1 in all, from line 2"]);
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
