//! An HTTP service that turns texts into vectors. `docs/walkthrough-embedder.md` makes its files.
//!
//!     cargo run --release --example embedder -- minilm.int8.pt minilm/tokenizer.json 127.0.0.1:8080
//!     curl --json '{"texts": ["A good film."]}' 127.0.0.1:8080/embed

mod common;

use axum::extract::{DefaultBodyLimit, State};
use axum::http::StatusCode;
use axum::{Json, Router, routing::post};
use common::Refusal;
use serde::{Deserialize, Serialize};
use std::error::Error;
use std::path::Path;
use std::sync::Arc;
use tch::{CModule, Device, TchError, Tensor};
use tokenizers::{Encoding, PaddingParams, Tokenizer};

/// A request is one batch, so this bounds the memory of a call.
const MOST_TEXTS: usize = 256;
/// A text is tokenized whole before it is cut, which takes many times its size.
const REQUEST_BYTES: usize = 1 << 20;

#[derive(Deserialize)]
struct Request {
    texts: Vec<String>,
}

#[derive(Debug, Serialize)]
struct Answer {
    vectors: Vec<Vec<f32>>,
}

struct Embedder {
    model: CModule,
    tokenizer: Tokenizer,
    device: Device,
}

impl Embedder {
    fn load(model: &Path, tokenizer: &Path, device: Device) -> Result<Self, Box<dyn Error>> {
        let mut tokenizer = Tokenizer::from_file(tokenizer)
            .map_err(|error| format!("{}: {error}", tokenizer.display()))?;
        // The rows of a batch must be equally long, and not every file asks for that.
        if tokenizer.get_padding().is_none() {
            tokenizer.with_padding(Some(PaddingParams::default()));
        }
        Ok(Self { model: common::load(model, device)?, tokenizer, device })
    }

    fn embed(&self, texts: Vec<String>) -> Result<Answer, Refusal> {
        let refuse = |why| (StatusCode::UNPROCESSABLE_ENTITY, why);
        if !(1..=MOST_TEXTS).contains(&texts.len()) {
            return Err(refuse(format!("give from 1 to {MOST_TEXTS} texts")));
        }
        // `true` adds the special tokens, such as [CLS], that the model was trained with.
        let encoded = self.tokenizer.encode_batch(texts, true);
        let encoded = encoded.map_err(|error| refuse(error.to_string()))?;
        let vectors =
            self.run(&encoded).map_err(|error| common::cannot_run("these texts", error))?;
        Ok(Answer { vectors })
    }

    fn run(&self, texts: &[Encoding]) -> Result<Vec<Vec<f32>>, TchError> {
        let batch = |row: fn(&Encoding) -> &[u32]| {
            let values: Vec<i64> = texts.iter().flat_map(row).map(|&value| value.into()).collect();
            Tensor::f_from_slice(&values)?
                .f_view([texts.len() as i64, -1])?
                .f_to_device(self.device)
        };
        let inputs = [batch(Encoding::get_ids)?, batch(Encoding::get_attention_mask)?];
        let vectors = tch::no_grad(|| self.model.forward_ts(&inputs))?;
        vectors.f_to_device(Device::Cpu)?.try_into()
    }
}

async fn embed(
    State(embedder): State<Arc<Embedder>>,
    Json(request): Json<Request>,
) -> Result<Json<Answer>, Refusal> {
    common::in_turn(move || embedder.embed(request.texts)).await
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let (Some(model), Some(tokenizer)) = (arguments.next(), arguments.next()) else {
        return Err("give a model file, its tokenizer.json, an address, and `cpu` or `cuda`".into());
    };
    let (address, device) = common::address_and_device(arguments)?;
    let embedder = Embedder::load(model.as_ref(), tokenizer.as_ref(), device)?;
    let route = post(embed).layer(DefaultBodyLimit::max(REQUEST_BYTES));
    common::serve(&address, Router::new().route("/embed", route).with_state(Arc::new(embedder)))
        .await
}

#[cfg(test)]
mod tests {
    use super::*;
    use tchpress::{Config, Dataset, Model, Session};

    fn embedder() -> Result<Embedder, Box<dyn Error>> {
        let file = tempfile::NamedTempFile::new()?;
        let model = Model::load("tests/fixtures/words.pt2", Device::Cpu)?;
        Session::builder(&model, &Config::recipe("int8-weights")?)
            .example(Dataset::example(["input_ids=2x3:i64", "attention_mask=2x3:i64"])?)
            .build()?
            .finish()?
            .save(&file)?;
        Embedder::load(file.path(), "tests/fixtures/tokenizer.json".as_ref(), Device::Cpu)
    }

    #[test]
    fn a_padded_text_gets_the_vector_of_its_own_tokens() -> Result<(), Box<dyn Error>> {
        let embedder = embedder()?;
        let answer = embedder.embed(vec!["a good film".into(), "bad".into()]).unwrap();
        assert_eq!(answer.vectors.len(), 2);
        for (vector, ids) in answer.vectors.iter().zip([&[2i64, 4, 5, 7][..], &[2, 6]]) {
            let ids = Tensor::from_slice(ids).unsqueeze(0);
            let alone = embedder.model.forward_ts(&[&ids, &ids.ones_like()])?;
            assert!(alone.get(0).allclose(&Tensor::from_slice(vector), 1e-5, 1e-6, false));
        }
        Ok(())
    }

    #[test]
    fn no_texts_and_too_many_are_refused() -> Result<(), Box<dyn Error>> {
        let embedder = embedder()?;
        for count in [0, MOST_TEXTS + 1] {
            let (status, why) = embedder.embed(vec!["film".into(); count]).unwrap_err();
            assert_eq!((status.as_u16(), why.as_str()), (422, "give from 1 to 256 texts"));
        }
        Ok(())
    }
}
