//! The ways in which a file's tensors may have to change before a model takes them.

use super::column::{LABELS, Storage, is_float};
use super::samples::{Conversion, Samples};
use tch::Kind;

/// The likeliest first: NumPy's float64 and int32 are rarely what a model takes.
pub(super) fn conversions(samples: &Samples, floats: Kind) -> Vec<Conversion> {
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
                && (is_float(column.kind) || column.kind == Kind::Uint8)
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
                adds_channel_axis: false,
            }));
        }
    }
    all.dedup();
    if samples.media().is_some_and(|media| media.decoder.lacks_channel_axis()) {
        let with_axis = |plain: &Conversion| Conversion { adds_channel_axis: true, ..*plain };
        all.extend(all.iter().map(with_axis).collect::<Vec<_>>());
    }
    all
}
