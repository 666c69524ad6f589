//! Training, on the embedded model: a caller's own loop, and the binary's with its checkpoints.

mod common;

use common::{asset, validation};
use rstest::rstest;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};
use tchpress::tch::nn::{self, OptimizerConfig};
use tchpress::tch::{CModule, Device, Kind, Tensor};
use tchpress::{Config, Dataset, Mode, Model, Session};
use tempfile::TempDir;

/// Every kind of state: masks of both kinds, learned scores, ranges, and a teacher.
fn everything() -> Value {
    let by_step = json!({"schedule": "polynomial", "begin_step": 1, "end_step": 7, "frequency": 2});
    let mut pruning = json!({"algorithm": "filter_pruning", "params": by_step});
    pruning["params"]["pruning_target"] = 0.25.into();
    json!({"compression": [
        pruning,
        {"algorithm": "rb_sparsity", "params": {"sparsity_target": 0.3, "sparsity_target_epoch": 1}},
        {"algorithm": "quantization", "preset": "mixed", "params": {"activations_quant_start_epoch": 1}},
        {"algorithm": "knowledge_distillation", "type": "softmax"},
    ]})
}

fn session(model: &Model, config: &Value) -> Session {
    let samples = Dataset::from_tensors([("x", validation("x").narrow(0, 0, 16))]).unwrap();
    let config: Config = config.to_string().parse().unwrap();
    Session::builder(model, &config).calibration(samples).training(4).build().unwrap()
}

fn model() -> Model {
    Model::load(asset("model.pt"), Device::Cpu).unwrap()
}

fn train(session: &mut Session, steps: i64) {
    let mut optimizer = nn::Adam::default().build(session.var_store(), 1e-3).unwrap();
    optimizer.set_weight_decay_group(Session::COMPRESSION_GROUP, 0.0);
    for step in 0..steps {
        let [x, labels] = ["x", "labels"].map(|name| validation(name).narrow(0, 16 * step, 16));
        let logits = session.forward_ts(&[x], Mode::Train).unwrap();
        optimizer
            .backward_step(&(logits.cross_entropy_for_logits(&labels) + session.loss().unwrap()));
        session.step().unwrap();
    }
}

fn probe(session: &mut Session) -> Tensor {
    session.forward_ts(&[validation("x").narrow(0, 490, 10)], Mode::Eval).unwrap()
}

#[test]
fn a_callers_loop_trains_everything_and_leaves_the_source_alone() {
    let model = model();
    let (mut trained, untouched) =
        (session(&model, &everything()), probe(&mut session(&model, &json!({}))));
    let initial: Vec<Tensor> =
        trained.var_store().trainable_variables().iter().map(|v| v.detach().copy()).collect();
    train(&mut trained, 10);
    let variables = trained.var_store().trainable_variables();
    // A zero point has no gradient while nothing is clipped.
    let unmoved = variables.iter().zip(&initial).filter(|(now, before)| now.equal(before));
    assert!(unmoved.count() <= 2);
    assert_eq!(probe(&mut session(&model, &json!({}))), untouched);

    let (compressed, file) = (trained.finish().unwrap(), tempfile::NamedTempFile::new().unwrap());
    compressed.save(&file).unwrap();
    assert!(compressed.summary().size_ratio() < 0.25);
    assert_eq!(
        CModule::load(&file)
            .unwrap()
            .forward_ts(&[validation("x").narrow(0, 0, 3)])
            .unwrap()
            .size(),
        [3, 10]
    );
}

#[test]
fn a_checkpoint_restores_a_session_and_refuses_another_config() {
    let (model, folder) = (model(), TempDir::new().unwrap());
    let (mut first, mut second) = (session(&model, &everything()), session(&model, &everything()));
    assert!(!second.load_checkpoint(&folder).unwrap());
    train(&mut first, 5);
    first.save_checkpoint(&folder).unwrap();
    assert!(second.load_checkpoint(&folder).unwrap());
    assert_eq!((second.current_step(), probe(&mut second)), (5, probe(&mut first)));

    let error = session(&model, &json!({})).load_checkpoint(&folder).unwrap_err();
    assert!(error.to_string().contains("written for another config"), "{error}");
}

#[rstest]
#[case(&[9], 0.0)]
#[case(&[29], 0.7)]
#[case(&[1000], 0.8)]
#[case(&[30, 20], 0.7)]
fn the_step_can_be_set_from_outside(#[case] steps: &[u64], #[case] sparsity: f64) {
    let params = json!({"sparsity_target": 0.8, "begin_step": 10, "end_step": 30, "frequency": 10});
    let mut session = session(
        &model(),
        &json!({"compression": {"algorithm": "magnitude_sparsity", "params": params}}),
    );
    steps.iter().for_each(|step| session.set_step(*step).unwrap());
    let masks =
        session.var_store().variables().into_iter().filter(|(name, _)| name.contains("/mask/"));
    let masks: Vec<Tensor> = masks.map(|(_, mask)| mask.flatten(0, -1)).collect();
    assert!(
        (1.0 - Tensor::cat(&masks, 0).mean(Kind::Double).double_value(&[]) - sparsity).abs() < 1e-4
    );
}

#[test]
fn training_calls_need_a_session_that_trains() {
    let mut session = Session::builder(&model(), &"{}".parse().unwrap()).build().unwrap();
    let errors = [session.step().err(), session.forward_ts(&[validation("x")], Mode::Train).err()];
    assert!(
        errors.iter().all(|error| error.as_ref().unwrap().to_string().contains("does not train"))
    );
}

/// A folder with `config` and 64 training samples.
fn workplace(config: &Value) -> TempDir {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let samples = ["x", "labels"].map(|name| (name, validation(name).narrow(0, 0, 64)));
    Tensor::write_safetensors(&samples, folder.path().join("train")).unwrap();
    folder
}

fn compress(folder: impl AsRef<Path>, flags: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tchpress"));
    command.arg("compress").arg(asset("model.pt")).current_dir(folder).stdout(Stdio::null());
    command.args(
        "--config config.json --train train --batch-size 16".split(' ').chain(flags.split(' ')),
    );
    command
}

fn stderr(mut command: Command, code: i32) -> String {
    let output = command.output().unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(code), "{message}");
    message
}

#[test]
fn a_killed_run_resumes_to_the_same_file() {
    use std::io::BufRead;
    let folder = workplace(&everything());
    stderr(compress(&folder, "--epochs 6 -o alone.pt --checkpoint alone"), 0);

    let resumable = "--epochs 6 -o resumed.pt --checkpoint saved";
    let mut child = compress(&folder, resumable).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = std::io::BufReader::new(child.stderr.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().contains("epoch 3")));
    child.kill().unwrap();
    assert!(!child.wait().unwrap().success());

    let message = stderr(compress(&folder, resumable), 0);
    assert!(message.contains("resuming from step") && !message.contains("epoch 2"), "{message}");
    assert!(
        fs::read(folder.path().join("alone.pt")).unwrap()
            == fs::read(folder.path().join("resumed.pt")).unwrap()
    );
    // The files would also be equal if both runs had kept the fitted start.
    let [alone, resumed] = ["alone", "saved"].map(|name| {
        let path = folder.path().join(name).join("checkpoint.safetensors");
        Tensor::read_safetensors(path).unwrap().into_iter().collect::<BTreeMap<_, _>>()
    });
    assert!(alone == resumed);
}

#[test]
fn a_loss_that_turns_nan_stops_the_run_and_keeps_the_checkpoint() {
    let explodes = json!({"type": "SGD", "base_lr": 1e-4, "schedule_type": "multistep", "steps": [1], "gamma": 1e30});
    let folder = workplace(&json!({"optimizer": explodes}));
    let message = stderr(compress(&folder, "--epochs 3 -o out.pt --checkpoint saved -q"), 1);
    assert!(
        message.contains("turned NaN or infinite") && message.lines().count() == 1,
        "{message}"
    );
    assert!(!folder.path().join("out.pt").exists());
    let message = stderr(compress(&folder, "--epochs 1 -o out.pt --checkpoint saved"), 0);
    // A fifth of the samples is held back, which leaves three whole batches.
    assert!(message.contains("resuming from step 3"), "{message}");
}

#[rstest]
#[case::seed("--seed 1", |_: &mut Vec<u8>| (), "written for another seed")]
#[case::cut("--seed 0", |bytes: &mut Vec<u8>| bytes.truncate(100_000), "damaged")]
#[case::version("--seed 0", |bytes: &mut Vec<u8>| {
    let key = br#""format_version":""#;
    let at = bytes.windows(key.len()).position(|window| window == key).unwrap();
    bytes[at + key.len()] = b'7';
}, "format version 7")]
fn a_checkpoint_that_does_not_fit_is_refused_and_kept(
    #[case] flag: &str,
    #[case] change: fn(&mut Vec<u8>),
    #[case] cause: &str,
) {
    let folder = workplace(&json!({}));
    stderr(compress(&folder, "--epochs 1 -o out.pt --checkpoint saved"), 0);
    let path = folder.path().join("saved/checkpoint.safetensors");
    let mut bytes = fs::read(&path).unwrap();
    change(&mut bytes);
    fs::write(&path, &bytes).unwrap();
    let message =
        stderr(compress(&folder, &format!("--epochs 2 -o out.pt --checkpoint saved {flag}")), 1);
    assert!(message.contains(cause), "{message}");
    assert!(fs::read(&path).unwrap() == bytes);
}

#[rstest]
#[case::cut_at_once(1, 3, json!([null, null, null]))]
#[case::gradual(2, 4, json!([0.0, 0.25, 0.25, 0.25]))]
fn more_epochs_keep_the_schedule(#[case] first: u64, #[case] then: u64, #[case] levels: Value) {
    let pruning = json!({"algorithm": "filter_pruning", "params": {"pruning_target": 0.25}});
    let folder = workplace(&json!({"compression": pruning}));
    let flags = "-o out.pt --checkpoint saved --report report.json";
    stderr(compress(&folder, &format!("--epochs {first} {flags}")), 0);
    let message = stderr(compress(&folder, &format!("--epochs {then} {flags}")), 0);
    assert!(message.contains("resuming from step"), "{message}");
    let report = fs::read(folder.path().join("report.json")).unwrap();
    let report: Value = serde_json::from_slice(&report).unwrap();
    let epochs = report["training"].as_array().unwrap();
    assert_eq!(epochs.iter().map(|epoch| epoch["level"].clone()).collect::<Value>(), levels);
}

#[rstest]
fn a_checkpoint_knows_its_samples_wherever_they_are(#[values("x", "labels")] changed: &str) {
    let folder = TempDir::new().unwrap();
    let samples = || ["x", "labels"].map(|name| (name, validation(name).narrow(0, 0, 48).copy()));
    let (model, config) = (model(), "{}".parse().unwrap());
    let train = |data: Dataset| {
        let builder = Session::builder(&model, &config).training_data(data).batch_size(16);
        builder.epochs(1).checkpoint(folder.path().join("saved")).build()
    };
    train(Dataset::from_tensors(samples()).unwrap()).unwrap();

    let shards = folder.path().join("shards");
    fs::create_dir(&shards).unwrap();
    for (file, start) in [("a.safetensors", 0), ("b.safetensors", 24)] {
        let half = samples().map(|(name, all)| (name, all.narrow(0, start, 24)));
        Tensor::write_safetensors(&half, shards.join(file)).unwrap();
    }
    train(Dataset::open(&shards).unwrap()).unwrap();

    let other = samples();
    let (_, column) = other.iter().find(|(name, _)| *name == changed).unwrap();
    let mut last = column.view(-1).get(-1);
    last.copy_(&(&last + 1).remainder(10));
    let error = train(Dataset::from_tensors(other).unwrap()).unwrap_err();
    assert!(error.to_string().contains("another set of training data"), "{error}");
}
