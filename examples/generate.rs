//! Streams text from a compressed language model, or from an encoder-decoder model that reads text.
//!
//!     cargo run --release --example generate -- smol/int8.pt smol "The capital of France is"
//!
//! The folder is the one that `scripts/export_model.py --cache` wrote. The program needs `tch`,
//! `tokenizers` and `serde_json`, and for the `native` export the crate `tchpress-kernels`.

use serde::Deserialize;
use std::io::Write;
use std::path::Path;
use tch::{CModule, Device, IValue, Kind, Tensor};
use tokenizers::Tokenizer;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const MOST_NEW_TOKENS: usize = 48;
const INTEGERS: (Kind, Device) = (Kind::Int64, Device::Cpu);

/// `generation_config.json`.
#[derive(Deserialize)]
struct Settings {
    /// Empty unless the model has an encoder.
    decoder_start_token_id: Vec<i64>,
    eos_token_id: Vec<i64>,
    /// Of each tensor in the cache, before the first token.
    cache_shapes: Vec<Vec<i64>>,
}

/// One text that is being written.
struct Generation<'a> {
    model: &'a CModule,
    /// An encoder's mask, and its keys and values for the decoder.
    source: Option<[IValue; 2]>,
    cache: IValue,
    /// The tokens in the cache.
    length: i64,
}

impl Generation<'_> {
    /// Feeds the model `tokens`, and returns the likeliest next one.
    fn advance(&mut self, tokens: &[i64]) -> Result<i64> {
        let ids = IValue::from(Tensor::from_slice(tokens).unsqueeze(0));
        let end = self.length + tokens.len() as i64;
        let result = match &self.source {
            Some([mask, cross]) => {
                self.model.method_is("decode", &[&ids, mask, cross, &self.cache])?
            }
            None => {
                let mask = Tensor::ones([1, end], INTEGERS).into();
                let positions =
                    Tensor::arange_start(self.length, end, INTEGERS).unsqueeze(0).into();
                self.model.forward_is(&[&ids, &mask, &positions, &self.cache])?
            }
        };
        let (scores, cache): (Tensor, Vec<Tensor>) = result.try_into()?;
        self.cache = cache.into();
        self.length = end;
        Ok(scores.get(0).get(-1).argmax(0, false).int64_value(&[]))
    }
}

fn generate(model: &str, folder: &Path, prompt: &str) -> Result<()> {
    // Only a `native` export needs this.
    tchpress_kernels::register();
    let model = CModule::load(model)?;
    let tokenizer = Tokenizer::from_file(folder.join("tokenizer.json"))?;
    let settings: Settings =
        serde_json::from_slice(&std::fs::read(folder.join("generation_config.json"))?)?;

    let encoding = tokenizer.encode(prompt, true)?;
    let mut tokens: Vec<i64> = encoding.get_ids().iter().map(|id| i64::from(*id)).collect();
    if tokens.is_empty() {
        return Err("the prompt is empty".into());
    }
    let empty = |shape: &Vec<i64>| Tensor::zeros(shape, (Kind::Float, Device::Cpu));
    let cache = IValue::TensorList(settings.cache_shapes.iter().map(empty).collect());
    let mut generation = Generation { model: &model, source: None, cache, length: 0 };
    if !settings.decoder_start_token_id.is_empty() {
        let ids = Tensor::from_slice(&tokens).unsqueeze(0);
        let mask = IValue::from(ids.ones_like());
        let cross = model.method_is("encode", &[&ids.into(), &mask])?;
        generation.source = Some([mask, cross]);
        tokens = settings.decoder_start_token_id;
    }

    // A character can take several tokens, so this holds text back until it is whole.
    let mut text = tokenizer.decode_stream(true);
    let mut out = std::io::stdout();
    for _ in 0..MOST_NEW_TOKENS {
        let next = generation.advance(&tokens)?;
        if settings.eos_token_id.contains(&next) {
            break;
        }
        write!(out, "{}", text.step(next.try_into()?)?.unwrap_or_default())?;
        out.flush()?;
        tokens = vec![next];
    }
    Ok(writeln!(out)?)
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [model, folder, prompt] = &arguments[..] else {
        return Err("usage: generate MODEL.pt FOLDER PROMPT".into());
    };
    tch::no_grad(|| generate(model, folder.as_ref(), prompt))
}
