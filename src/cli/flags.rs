//! The command line.

use crate::auto::SizeTarget;
use crate::views::ReportFormat;
use crate::{Dataset, Export, Metric};
use bytesize::ByteSize;
use clap::builder::RangedU64ValueParser;
use clap::{Args, Parser, Subcommand};
use serde::Serialize;
use std::path::PathBuf;
use tch::Device;

/// Makes PyTorch models smaller and faster, and writes TorchScript that stock libtorch runs.
#[derive(Parser)]
#[command(version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// Print only results, errors, and warnings about a result's quality or speed
    #[arg(short, long, global = true, conflicts_with = "verbose")]
    pub quiet: bool,
    /// Also print each stage's time, and how the file was verified
    #[arg(short, long, global = true)]
    pub verbose: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Compress a model, verify the result and write it
    Compress(Box<Compress>),
    /// List a model's layers, and what a recipe or config would do to them
    Inspect(Inspect),
    /// Score a model on labels, or against another model
    Eval(Eval),
    /// Time models side by side
    Bench(Bench),
    /// Compress a model with each config of a plan, and compare the results
    Sweep(Box<Sweep>),
    /// Check a recipe or config, and print it with its defaults
    Config {
        /// A recipe's name, or a JSON file
        #[arg(value_name = "NAME|FILE")]
        source: PathBuf,
    },
    /// Print a script that completes commands and flags in a shell
    Completions {
        /// The shell to write it for
        shell: clap_complete::Shell,
    },
}

#[derive(Args)]
pub struct Compress {
    /// A TorchScript or .pt2 file
    pub model: PathBuf,
    /// Where to write the result
    #[arg(short = 'o', long = "out", value_name = "OUT")]
    pub out: PathBuf,
    #[command(flatten)]
    pub plan: PlanFlags,
    /// Data to score the result on [default: a part of --data that is held back]
    #[arg(long, value_name = "PATH")]
    pub val: Option<PathBuf>,
    /// A folder for checkpoints; the same command resumes from it
    #[arg(long, value_name = "DIR", requires = "train")]
    pub checkpoint: Option<PathBuf>,
    /// Also write the summary and each layer's decision (repeatable)
    #[arg(long, value_name = "FILE.json|FILE.html", value_parser = report_path)]
    pub report: Vec<PathBuf>,
    /// Fail, and write nothing, unless the verdict is good
    #[arg(long)]
    pub strict: bool,
    #[command(flatten)]
    pub work: WorkFlags,
    #[command(flatten)]
    pub targets: TargetFlags,
}

#[derive(Args)]
#[command(next_help_heading = "Targets")]
pub struct TargetFlags {
    /// Search for the most accurate model of at most this size, such as 12% or 20MB
    #[arg(long, value_name = "SIZE", value_parser = size_target)]
    pub target_size: Option<SizeTarget>,
    /// Search for the most accurate model that is this many times as fast as the original
    #[arg(long, value_name = "TIMES", value_parser = speedup)]
    pub target_speedup: Option<f64>,
    /// The batch size that a search times [default: 1]
    #[arg(long, value_name = "N", value_parser = positive())]
    pub target_batch: Option<usize>,
    /// Save a search's timings here, and reuse those that are there
    #[arg(long, value_name = "FILE")]
    pub costs: Option<PathBuf>,
    /// Where a search writes the config that it chose [default: beside OUT, as .config.json]
    #[arg(long, value_name = "FILE")]
    pub save_config: Option<PathBuf>,
}

#[derive(Args)]
pub struct Sweep {
    /// A TorchScript or .pt2 file
    pub model: PathBuf,
    /// A JSON file with a `base` config and the values to `vary`
    #[arg(long, value_name = "FILE")]
    pub plan: PathBuf,
    /// The folder for the models, tables and plot; the same command resumes in it
    #[arg(short = 'o', long = "out", value_name = "DIR")]
    pub out: PathBuf,
    #[command(flatten)]
    pub inputs: InputFlags,
    /// Data to score each result on
    #[arg(long, value_name = "PATH")]
    pub val: PathBuf,
    /// What the results compute with
    #[arg(long, value_name = "cpu|native|cuda|portable|fake-quantize", default_value = "cpu")]
    pub export: Export,
    #[command(flatten)]
    pub work: WorkFlags,
}

// What `compress` and `sweep` share.
#[derive(Args)]
pub struct WorkFlags {
    /// Data to train on: on its `labels`, or else to imitate the float model
    #[arg(long, value_name = "PATH")]
    pub train: Option<PathBuf>,
    /// How long to train [default: the config's, or 3]
    #[arg(long, value_name = "N", value_parser = positive(), requires = "train")]
    pub epochs: Option<usize>,
    /// Lose at most this much of the metric: layers get their precision back, or `auto` stops there
    #[arg(long, value_name = "POINTS", requires = "val", allow_negative_numbers = true)]
    pub max_drop: Option<f64>,
    #[command(flatten)]
    pub scoring: ScoringFlags,
    /// Give zeros at the padded positions of outputs that have a row for each token, and do not compute them
    #[arg(long)]
    pub skip_padding: bool,
    /// Leave a method out of the result (repeatable)
    #[arg(long, value_name = "NAME")]
    pub drop_method: Vec<String>,
    /// Samples in a call [default: 8, or 64 in training]
    #[arg(long, value_name = "N", value_parser = positive())]
    pub batch_size: Option<usize>,
    /// What calibration may hold, such as 2GB; the rest goes to disk [default: a share of what is free]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub memory: Option<u64>,
    /// The same inputs and seed give the same model
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
    #[command(flatten)]
    pub run: RunFlags,
}

#[derive(Args)]
pub struct Inspect {
    /// A TorchScript or .pt2 file
    pub model: PathBuf,
    #[command(flatten)]
    pub plan: PlanFlags,
    /// Also draw the graph, with its quantizers and pruning clusters, for Graphviz
    #[arg(long, value_name = "FILE")]
    pub dot: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub run: RunFlags,
}

#[derive(Args)]
pub struct Eval {
    /// A TorchScript or .pt2 file
    pub model: PathBuf,
    /// Data to score on
    #[arg(long, value_name = "PATH")]
    pub val: PathBuf,
    /// A model whose outputs to compare with
    #[arg(long, value_name = "ORIGINAL")]
    pub against: Option<PathBuf>,
    /// Fail unless the verdict is good
    #[arg(long, requires = "against")]
    pub strict: bool,
    /// Set the original's outputs to zero at padded positions, for a file that was compressed with this flag
    #[arg(long, requires = "against")]
    pub skip_padding: bool,
    #[command(flatten)]
    pub scoring: ScoringFlags,
    /// Samples in a call [default: 8]
    #[arg(long, value_name = "N", value_parser = positive())]
    pub batch_size: Option<usize>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub run: RunFlags,
}

#[derive(Args)]
pub struct Bench {
    /// Models that take the same inputs; speed-ups are over the first
    #[arg(value_name = "MODEL", required = true)]
    pub models: Vec<PathBuf>,
    #[command(flatten)]
    pub inputs: InputFlags,
    /// A batch size to time (repeatable) [default: 1, or that of --input]
    #[arg(long, value_name = "N", value_parser = positive())]
    pub batch_size: Vec<usize>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub run: RunFlags,
}

#[derive(Args)]
pub struct PlanFlags {
    /// A built-in config [default: int8]
    #[arg(long, value_name = "NAME", conflicts_with = "config")]
    pub recipe: Option<String>,
    /// An NNCF-style JSON config
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    #[command(flatten)]
    pub inputs: InputFlags,
    /// What the result computes with
    #[arg(long, value_name = "cpu|native|cuda|portable|fake-quantize", default_value = "cpu")]
    pub export: Export,
}

#[derive(Args)]
pub struct InputFlags {
    /// Typical inputs; `compress` calibrates on them
    #[arg(long, value_name = "PATH")]
    pub data: Option<PathBuf>,
    /// An input's shape, where there is no data (repeatable)
    #[arg(long, value_name = "[NAME=]1x3x224x224[:f32]", conflicts_with = "data", value_parser = input_spec)]
    pub input: Vec<String>,
}

#[derive(Args)]
pub struct ScoringFlags {
    /// top1, f1, ndcg@K, map, cosine, recall@K, spearman, miou, perplexity or snr [default: what fits the output]
    #[arg(long, value_name = "NAME")]
    pub metric: Option<Metric>,
    /// Which output the metric and the labels are for, by its key or position [default: the first]
    #[arg(long, value_name = "NAME")]
    pub output: Option<String>,
}

#[derive(Args)]
pub struct RunFlags {
    /// The method that data goes to
    #[arg(long, value_name = "NAME", default_value = crate::model::FORWARD)]
    pub method: String,
    /// An argument of that method which is no tensor, as JSON or plain text (repeatable)
    #[arg(long, value_name = "NAME=VALUE", value_parser = argument)]
    pub arg: Vec<(String, serde_json::Value)>,
    /// An argument that an output feeds, with its first shape, where that is not found (repeatable)
    #[arg(long, value_name = "ARG[=OUTPUT][:SHAPE]")]
    pub state: Vec<String>,
    /// A token that a decoder's answers start with (repeatable) [default: the model's, or the padding]
    #[arg(long, value_name = "ID", value_delimiter = ',')]
    pub start_token: Vec<i64>,
    /// A shared library with the model's custom operators (repeatable)
    #[arg(long, value_name = "FILE")]
    pub load_library: Vec<PathBuf>,
    /// Where models run; under mpirun, `cuda` gives each rank on a machine its own GPU
    #[arg(long, value_name = "cpu|cuda[:N]", default_value = "cpu", value_parser = device)]
    pub device: Device,
    /// CPU threads [default: one per core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i32).range(1..=1024))]
    pub threads: Option<i32>,
    /// Lift a .pt2's checks of fixed axes, ranges and guards; at other sizes, answers may be wrong
    #[arg(long)]
    pub any_size: bool,
    #[command(flatten)]
    pub reading: ReadingFlags,
}

#[derive(Args)]
#[command(next_help_heading = "Images, sound and text")]
pub struct ReadingFlags {
    /// The model's preprocessor_config.json, with the settings for its images or sound
    #[arg(long, value_name = "FILE")]
    pub preprocessor: Option<PathBuf>,
    /// The length of an image's shorter side, or HxW to stretch it [default: 256 for a crop of 224]
    #[arg(long, value_name = "PIXELS", value_parser = resize)]
    pub resize: Option<ImageSize>,
    /// The side of the square that is cut from its centre, HxW, or none [default: as exported, or 224]
    #[arg(long, value_name = "PIXELS", value_parser = crop)]
    pub crop: Option<CropSize>,
    /// Fit each whole image inside --crop, and fill the rest with grey
    #[arg(long, conflicts_with = "resize")]
    pub letterbox: bool,
    /// Taken off pixels from 0 to 1 [default: ImageNet's, unless the model normalises]
    #[arg(long, value_name = "R,G,B", value_delimiter = ',', allow_hyphen_values = true)]
    pub mean: Option<Vec<f64>>,
    /// What they are then divided by
    #[arg(long, value_name = "R,G,B", value_delimiter = ',')]
    pub std: Option<Vec<f64>>,
    /// The rate that sound is resampled to [default: 16000]
    #[arg(long, value_name = "HZ")]
    pub sample_rate: Option<u32>,
    /// Give the model log-mel features with this many bins [default: as exported, or waveforms]
    #[arg(long, value_name = "N")]
    pub mel_bins: Option<u32>,
    /// Cut or pad each sound to this length [default: as exported, or its own up to 30]
    #[arg(long, value_name = "SECONDS")]
    pub duration: Option<f64>,
    /// The model's tokenizer.json, to read lines of text, JSON Lines, CSV or TSV
    #[arg(long, value_name = "FILE")]
    pub tokenizer: Option<PathBuf>,
    /// The most tokens in a sample [default: the tokenizer's limit, or 512]
    #[arg(long, value_name = "N", requires = "tokenizer", value_parser = positive())]
    pub max_length: Option<usize>,
    /// The column of text, by its header or number; twice for pairs [default: guessed and printed]
    #[arg(long, value_name = "NAME", requires = "tokenizer")]
    pub text_column: Vec<String>,
    /// The column of labels; once for each class of a multi-label model
    #[arg(long, value_name = "NAME", requires = "tokenizer")]
    pub label_column: Vec<String>,
    /// The column of answers for a decoder [default: guessed, or else what the model generates]
    #[arg(long, value_name = "NAME", requires = "tokenizer")]
    pub target_column: Option<String>,
    /// The column that tells which rows belong to one query, for ndcg@K
    #[arg(long, value_name = "NAME", requires = "tokenizer")]
    pub group_column: Option<String>,
}

/// A sweep's folder stores a side as a plain number.
#[derive(Clone, Copy, Serialize)]
#[serde(untagged)]
pub enum ImageSize {
    Side(u32),
    Shape(u32, u32),
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum CropSize {
    None,
    #[serde(untagged)]
    Part(ImageSize),
}

fn resize(text: &str) -> Result<ImageSize, &'static str> {
    let sides: Result<Vec<u32>, _> = text.split(['x', 'X']).map(str::parse).collect();
    match sides.as_deref() {
        Ok(&[side]) => Ok(ImageSize::Side(side)),
        Ok(&[height, width]) => Ok(ImageSize::Shape(height, width)),
        _ => Err("give a number of pixels such as 224, or a height and a width such as 480x640"),
    }
}

fn crop(text: &str) -> Result<CropSize, String> {
    match text {
        "none" => Ok(CropSize::None),
        _ => resize(text).map(CropSize::Part).map_err(|advice| format!("{advice}, or none")),
    }
}

fn positive() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=1 << 20)
}

fn size(text: &str) -> Result<u64, &'static str> {
    // A bare number would be bytes, which nobody means.
    let has_unit = text.trim_end().ends_with(char::is_alphabetic);
    let size = text.parse::<ByteSize>().ok().filter(|_| has_unit);
    size.map(|size| size.as_u64()).ok_or("give a size with its unit, such as 500MB or 2GiB")
}

fn size_target(text: &str) -> Result<SizeTarget, &'static str> {
    let target = match text.trim().strip_suffix('%') {
        Some(number) => {
            let percent = number.trim().parse::<f64>().ok();
            percent
                .filter(|percent| *percent > 0.0 && percent.is_finite())
                .map(|percent| SizeTarget::Ratio(percent / 100.0))
        }
        None => size(text).ok().filter(|bytes| *bytes > 0).map(SizeTarget::Bytes),
    };
    target.ok_or("give a share of the original such as 12%, or a size with its unit such as 20MB")
}

fn speedup(text: &str) -> Result<f64, &'static str> {
    let times = text.trim().trim_end_matches(['x', 'X']).parse::<f64>().ok();
    times
        .filter(|times| *times > 0.0 && times.is_finite())
        .ok_or("give a number above 0, such as 4 or 2.5")
}

fn device(text: &str) -> Result<Device, String> {
    let index = text.strip_prefix("cuda:").and_then(|index| index.parse::<u8>().ok());
    match (text, index) {
        ("cpu", _) => Ok(Device::Cpu),
        ("cuda", _) => Ok(crate::ranks::own_gpu()),
        (_, Some(index)) => Ok(Device::Cuda(index.into())),
        _ => Err("use cpu, cuda or cuda:N".to_owned()),
    }
}

fn input_spec(text: &str) -> crate::Result<String> {
    Dataset::example([text]).map(|_| text.to_owned())
}

fn report_path(text: &str) -> crate::Result<PathBuf> {
    ReportFormat::of(text.as_ref()).map(|_| text.into())
}

fn argument(text: &str) -> Result<(String, serde_json::Value), &'static str> {
    let (name, value) = text.split_once('=').ok_or("write NAME=VALUE")?;
    let json = match value {
        "True" | "False" => value.to_lowercase(),
        "None" => "null".to_owned(),
        _ => value.to_owned(),
    };
    Ok((name.to_owned(), serde_json::from_str(&json).unwrap_or(value.into())))
}
