//! Makes PyTorch models smaller and faster, and writes TorchScript that stock libtorch runs.
//!
//! ```
//! use tchpress::{Config, Dataset, Model, Session, tch::Device};
//!
//! # let folder = tempfile::tempdir()?;
//! # let output = folder.path().join("model.int8.pt");
//! let model = Model::load("assets/fashion-mnist/model.pt", Device::Cpu)?;
//! let session = Session::builder(&model, &Config::recipe("int8")?)
//!     .calibration(Dataset::open("assets/fashion-mnist/calibration.safetensors")?)
//!     .build()?;
//! let compressed = session.finish()?;
//! compressed.save(&output)?;
//! println!("{}", compressed.summary());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Warnings and notices go to the [`tracing`](https://docs.rs/tracing) subscriber, if there is one.
#![deny(unsafe_code)]
#![warn(missing_docs)]

mod algorithms;
mod auto;
mod calibration;
mod candidate;
mod cli;
mod config;
mod data;
mod error;
mod evaluation;
mod export;
mod graph;
mod import;
mod json;
mod libtorch;
mod limits;
mod metrics;
mod model;
mod ops;
mod optimize;
mod plan;
mod prepared;
mod ranks;
mod report;
mod rewrite;
mod runtime;
mod scratch;
mod search;
mod session;
mod summary;
mod sweep;
mod targets;
#[cfg(test)]
mod testing;
mod training;
mod views;
mod weights;

pub use algorithms::{LayerInfo, WeightCompression};
#[doc(hidden)]
pub use cli::run_command_line;
pub use config::Config;
pub use data::{DataOptions, Dataset};
pub use error::{Error, Result};
pub use evaluation::{BenchmarkBuilder, EvaluationBuilder};
pub use libtorch::load_library;
pub use metrics::{Metric, Quality, Scorer, Verdict};
pub use model::Model;
pub use rewrite::{Found, Metadata, Pattern, Replacement, Transform};
pub use session::{Compressed, Session, SessionBuilder};
pub use summary::{Benchmark, Evaluation, Inspection, Progress, Summary};
pub use targets::Export;
pub use tch;
pub use training::Mode;
pub use weights::Fragment;

#[cfg(doctest)]
#[doc = include_str!("../docs/library.md")]
#[doc = include_str!("../docs/serving.md")]
#[doc = include_str!("../docs/native.md")]
struct ManualExamples;
