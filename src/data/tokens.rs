//! Tokenized samples, padded as their tokenizer would pad them.

use crate::error::Result;
use tch::Tensor;
use tokenizers::{PaddingDirection, PaddingParams};

/// PyTorch's label for a position that is not scored.
pub(crate) const IGNORED_LABEL: i64 = -100;

/// One of the tensors that are made from tokens.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Field {
    Ids,
    Mask,
    Types,
    Positions,
    NextIds,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Token {
    pub id: u32,
    /// Which text of a pair it is from.
    pub type_id: u32,
}

#[derive(Debug)]
pub(super) struct Tokens {
    pub samples: Vec<Vec<Token>>,
    pub padding: PaddingParams,
    /// Where samples were truncated.
    pub max_length: usize,
    /// What samples are padded to for a model that takes only one length.
    pub full_length: usize,
    pub vocabulary: usize,
    pub end_of_text: Option<u32>,
}

impl Tokens {
    pub fn count(&self) -> usize {
        self.samples.len()
    }

    pub fn length(&self, row: usize) -> usize {
        self.samples[row].len()
    }

    /// Where the row's first token stands once it is padded to `length`.
    pub fn start(&self, row: usize, length: usize) -> usize {
        match self.padding.direction {
            PaddingDirection::Left => length - self.length(row),
            PaddingDirection::Right => 0,
        }
    }

    /// The rows, padded to the longest of them.
    pub fn read(&self, field: Field, rows: &[usize]) -> Result<Tensor> {
        let longest = rows.iter().map(|row| self.length(*row)).max().unwrap_or(0);
        self.read_padded(field, rows, longest)
    }

    pub fn read_padded(&self, field: Field, rows: &[usize], length: usize) -> Result<Tensor> {
        let padded = |row: &usize| {
            let sample = &self.samples[*row];
            let start = self.start(*row, length);
            (0..length).map(move |place| {
                let value = place.checked_sub(start).and_then(|at| value(sample, field, at));
                value.unwrap_or(self.filler(field))
            })
        };
        let values: Vec<i64> = rows.iter().flat_map(padded).collect();
        Ok(Tensor::f_from_slice(&values)?.f_view([rows.len() as i64, length as i64])?)
    }

    /// What stands where a row has no token.
    fn filler(&self, field: Field) -> i64 {
        match field {
            Field::Ids => self.padding.pad_id.into(),
            Field::Types => self.padding.pad_type_id.into(),
            Field::NextIds => IGNORED_LABEL,
            Field::Mask | Field::Positions => 0,
        }
    }
}

fn value(sample: &[Token], field: Field, position: usize) -> Option<i64> {
    let token = sample.get(position)?;
    Some(match field {
        Field::Ids => token.id.into(),
        Field::Types => token.type_id.into(),
        Field::Mask => 1,
        Field::Positions => position as i64,
        Field::NextIds => sample.get(position + 1)?.id.into(),
    })
}
