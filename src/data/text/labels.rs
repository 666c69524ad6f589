//! The cells of a column of labels as a tensor.

use super::records;
use crate::error::{Error, Result};
use std::collections::BTreeSet;
use tch::{Kind, Tensor};

/// Whole numbers are classes, other numbers are scores, and words are classes in their order.
/// A list such as `[0, 1, 1]` says for each class whether the sample has it.
pub(super) fn parse(origin: &str, written: &[Option<String>]) -> Result<Option<Tensor>> {
    let Some(cells) = written.iter().map(Option::as_deref).collect::<Option<Vec<&str>>>() else {
        if written.iter().any(Option::is_some) {
            tracing::warn!("{origin}: only some of its files have labels, so none are used");
        }
        return Ok(None);
    };
    let list = |cell: &&str| serde_json::from_str::<Vec<f64>>(cell).ok();
    if let Some(lists) = cells.iter().map(list).collect::<Option<Vec<_>>>() {
        let is_odd = |list: &Vec<f64>| {
            list.len() != lists[0].len().max(1)
                || list.iter().any(|flag| ![0.0, 1.0].contains(flag))
        };
        if let Some(at) = lists.iter().position(is_odd) {
            return Err(Error::Data(format!(
                "{origin}: sample {} has the labels {}, but each list must have a 0 or a 1 for every class",
                at + 1,
                cells[at]
            )));
        }
        return Ok(Some(
            Tensor::f_from_slice(&lists.concat())?
                .f_view([lists.len() as i64, -1])?
                .f_to_kind(Kind::Int64)?,
        ));
    }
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
        classes.iter().find_map(|class| records::number(class)),
        classes.iter().find(|class| records::number(class).is_none()),
    ) {
        return Err(Error::Data(format!(
            "{origin}: the label `{word}` is no number, though those of another file are"
        )));
    }
    tracing::info!("{origin}: the classes from 0 on are taken to be {}", classes.join(", "));
    let numbers: Vec<i64> = cells
        .iter()
        .map(|cell| classes.partition_point(|class| *class < cell.to_lowercase()) as i64)
        .collect();
    Ok(Some(Tensor::f_from_slice(&numbers)?))
}
