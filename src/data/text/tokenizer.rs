//! Runs a Hugging Face `tokenizer.json` on records.

use super::records::Record;
use crate::data::archive::Fault;
use crate::data::tokens::{Token, Tokens};
use crate::limits;
use tokenizers::utils::truncation::TruncationError;
use tokenizers::{
    EncodeInput, Encoding, PaddingParams, PaddingStrategy, PostProcessor, Tokenizer,
    TruncationParams,
};

const DEFAULT_MAX_LENGTH: usize = 512;
const ENCODED_AT_ONCE: usize = 1024;
/// For a tokenizer that was saved without settings for padding.
const PAD_TOKENS: [&str; 4] = ["[PAD]", "<pad>", "<|pad|>", "<|endoftext|>"];
const END_TOKENS: [&str; 3] = ["</s>", "<|endoftext|>", "[SEP]"];

/// `given_length` replaces the tokenizer's limit on the length, and none of its other settings.
pub(super) fn encode(
    records: &[Record],
    json: &str,
    given_length: Option<usize>,
) -> Result<Tokens, Fault> {
    let mut tokenizer: Tokenizer = serde_json::from_str(json).map_err(|cause| {
        format!(
            "this is not a tokenizer.json of Hugging Face's, or it is damaged, by line {}",
            cause.line().max(1)
        )
    })?;
    let padding = tokenizer.get_padding().cloned().unwrap_or_else(|| PaddingParams {
        pad_id: PAD_TOKENS.iter().find_map(|token| tokenizer.token_to_id(token)).unwrap_or(0),
        ..PaddingParams::default()
    });
    let truncation = tokenizer.get_truncation().cloned().unwrap_or(TruncationParams {
        max_length: DEFAULT_MAX_LENGTH,
        ..TruncationParams::default()
    });
    let max_length = given_length.unwrap_or(truncation.max_length.min(limits::TOKENS));
    let has_pairs = records.iter().any(|record| record.pair.is_some());
    let added = tokenizer.get_post_processor().map_or(0, |step| step.added_tokens(has_pairs));
    if max_length <= added {
        return Err(format!("it adds {added} tokens, so --max-length must be above that").into());
    }
    // The stride shapes only the windows that overflow, which are not used.
    let truncation = TruncationParams { max_length, stride: 0, ..truncation };
    tokenizer.with_padding(None).with_truncation(Some(truncation))?;

    let mut samples: Vec<Vec<Token>> = Vec::new();
    for chunk in records.chunks(ENCODED_AT_ONCE) {
        let encodings = tokenizer
            .encode_batch_fast(chunk.iter().map(input).collect(), true)
            .map_err(|cause| explain(cause, max_length))?;
        samples.extend(encodings.iter().map(tokens_of));
    }
    let longest = samples.iter().map(Vec::len).max().unwrap_or(0);
    let full_length = match (given_length, &padding.strategy) {
        (None, &PaddingStrategy::Fixed(length)) if (longest..=limits::TOKENS).contains(&length) => {
            length
        }
        _ => max_length.max(longest),
    };
    let vocabulary = tokenizer.get_vocab_size(false);
    let end_of_text = END_TOKENS.iter().find_map(|token| tokenizer.token_to_id(token));
    Ok(Tokens { samples, padding, max_length, full_length, vocabulary, end_of_text })
}

fn input(record: &Record) -> EncodeInput<'_> {
    let text = record.text.as_str();
    record.pair.as_deref().map_or(text.into(), |pair| (text, pair).into())
}

fn tokens_of(encoding: &Encoding) -> Vec<Token> {
    let pairs = encoding.get_ids().iter().zip(encoding.get_type_ids());
    pairs.map(|(&id, &type_id)| Token { id, type_id }).collect()
}

fn explain(cause: Fault, max_length: usize) -> Fault {
    // The crate boxes one of these errors twice.
    let boxed = cause.downcast_ref::<Box<TruncationError>>().map(Box::as_ref);
    let obstacle = match cause.downcast_ref().or(boxed) {
        Some(TruncationError::SecondSequenceNotProvided) => {
            "it truncates only the second text of a pair, and there is none"
        }
        Some(TruncationError::SequenceTooShort) => {
            "it truncates only one text of a pair, and the other is too long"
        }
        None => return cause,
    };
    format!("a sample cannot be cut to {max_length} tokens: {obstacle}; raise --max-length").into()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::tokens::{Field, IGNORED_LABEL};
    use crate::testing::seeded;
    use proptest::prelude::*;
    use serde_json::{Value, json};

    fn tokenizer(truncation: Value, padding: Value) -> String {
        let mut json: Value =
            serde_json::from_str(include_str!("../../../tests/fixtures/tokenizer.json")).unwrap();
        json["truncation"] = truncation;
        json["padding"] = padding;
        json.to_string()
    }

    fn widened(values: &[u32]) -> Vec<i64> {
        values.iter().map(|value| i64::from(*value)).collect()
    }

    proptest! {
        #![proptest_config(seeded(300))]

        #[test]
        fn a_batch_is_what_the_tokenizer_makes_of_it(
            texts in prop::collection::vec(["((a|good|bad|film) ){1,5}"; 2], 1..4),
            has_pairs: bool,
            is_fixed: bool,
            sides in ["Left|Right"; 2],
            strategy in "LongestFirst|OnlyFirst|OnlySecond",
            max_length in 4usize..12,
            pad_type_id in 0u32..4,
        ) {
            let json = tokenizer(
                json!({"direction": sides[0], "max_length": max_length, "strategy": strategy, "stride": 0}),
                json!({
                    "strategy": if is_fixed { json!({"Fixed": 14}) } else { json!("BatchLongest") },
                    "direction": sides[1], "pad_id": 9, "pad_type_id": pad_type_id, "pad_token": "_",
                }),
            );
            let records: Vec<Record> = texts
                .into_iter()
                .map(|[text, pair]| Record { pair: has_pairs.then_some(pair), ..Record::plain(text) })
                .collect();
            let reference: Tokenizer = json.parse().unwrap();
            let expected = reference.encode_batch(records.iter().map(input).collect(), true);
            let (tokens, expected) = match (encode(&records, &json, None), expected) {
                (Ok(tokens), Ok(expected)) => (tokens, expected),
                (found, expected) => {
                    prop_assert!(expected.is_err());
                    prop_assert!(found.unwrap_err().to_string().contains("raise --max-length"));
                    return Ok(());
                }
            };
            let rows: Vec<usize> = (0..records.len()).collect();
            for (row, encoding) in expected.iter().enumerate() {
                let read = |field| {
                    let all = if is_fixed {
                        tokens.read_padded(field, &rows, tokens.full_length)
                    } else {
                        tokens.read(field, &rows)
                    };
                    Vec::<i64>::try_from(all.unwrap().get(row as i64)).unwrap()
                };
                let ids = widened(encoding.get_ids());
                let mask = widened(encoding.get_attention_mask());
                let next = |at: usize| match mask.get(at..at + 2) {
                    Some([1, 1]) => ids[at + 1],
                    _ => IGNORED_LABEL,
                };
                let position = |at: usize| mask[at] * mask[..at].iter().sum::<i64>();
                prop_assert_eq!(&read(Field::Ids), &ids);
                prop_assert_eq!(&read(Field::Mask), &mask);
                prop_assert_eq!(read(Field::Types), widened(encoding.get_type_ids()));
                prop_assert_eq!(read(Field::NextIds), (0..ids.len()).map(next).collect::<Vec<_>>());
                prop_assert_eq!(read(Field::Positions), (0..ids.len()).map(position).collect::<Vec<_>>());
            }
        }
    }

    #[test]
    fn a_given_length_keeps_the_side_of_truncation() {
        let truncation =
            json!({"direction": "Left", "max_length": 99, "strategy": "LongestFirst", "stride": 8});
        let record = Record::plain("a good film".to_owned());
        let tokens = encode(&[record], &tokenizer(truncation, Value::Null), Some(3)).unwrap();
        assert_eq!(tokens.samples[0].iter().map(|token| token.id).collect::<Vec<_>>(), [2, 5, 7]);
    }
}
