//! The public interface, on the embedded model.

mod common;

use common::{asset, validation};
use rstest::rstest;
use std::sync::mpsc;
use tchpress::tch::{CModule, Device, IValue, Kind, Tensor};
use tchpress::{
    Benchmark, Compressed, Config, Dataset, Export, Mode, Model, Quality, Session, SessionBuilder,
};

fn model() -> Model {
    Model::load(asset("model.pt"), Device::Cpu).unwrap()
}

fn int8(model: &Model) -> SessionBuilder<'_> {
    let samples = Dataset::from_tensors([("images", validation("x").narrow(0, 400, 32))]).unwrap();
    Session::builder(model, &Config::recipe("int8").unwrap()).calibration(samples)
}

fn load(compressed: &Compressed) -> CModule {
    let file = tempfile::NamedTempFile::new().unwrap();
    compressed.save(file.path()).unwrap();
    CModule::load(file.path()).unwrap()
}

fn decibels(found: &Tensor, expected: &Tensor) -> f64 {
    20.0 * (expected.norm() / (found - expected).norm()).double_value(&[]).log10()
}

#[rstest]
fn stock_libtorch_runs_the_result_at_other_sizes(
    #[values(Export::Cpu, Export::Portable, Export::FakeQuantize)] export: Export,
) {
    let compressed = int8(&model()).export(export).build().unwrap().finish().unwrap();
    assert!(compressed.summary().size_ratio() < 0.28);

    let (original, result) = (CModule::load(asset("model.pt")).unwrap(), load(&compressed));
    for (batch, size) in [(1, [28, 28]), (13, [28, 28]), (3, [40, 31])] {
        let x = [validation("x").narrow(0, 0, batch).upsample_nearest2d(size, None, None)];
        assert!(
            decibels(&result.forward_ts(&x).unwrap(), &original.forward_ts(&x).unwrap()) > 30.0
        );
    }
}

#[rstest]
#[case(8, Quality::Good)]
#[case(2, Quality::Ruined)]
fn a_result_has_a_verdict(#[case] bits: u32, #[case] expected: Quality) {
    let config = format!(
        r#"{{"compression": {{"algorithm": "quantization", "weights": {{"bits": {bits}}}, "activations": {{"bits": {bits}}}}}}}"#
    );
    let samples = Dataset::from_tensors([("x", validation("x").narrow(0, 0, 64))]).unwrap();
    let model = model();
    let builder = Session::builder(&model, &config.parse().unwrap()).calibration(samples);
    let compressed = builder.build().unwrap().finish().unwrap();

    let verdict = compressed.summary().verdict();
    assert_eq!(verdict.level(), expected, "{verdict}");
    assert!(verdict.reasons()[0].contains("KL divergence"), "{verdict}");
    assert_eq!(verdict.blamed_layers().is_empty(), expected == Quality::Good);
    assert!(compressed.summary().to_string().ends_with(&verdict.to_string()));
}

#[test]
fn a_session_simulates_the_export_with_autograd() {
    let mut session = int8(&model()).build().unwrap();
    let x = validation("x").narrow(0, 0, 4).set_requires_grad(true);
    let simulated = session.forward_ts(&[&x], Mode::Eval).unwrap();
    simulated.sum(Kind::Float).backward();
    assert!(x.grad().norm().double_value(&[]) > 0.0);

    let exported = load(&session.finish().unwrap()).forward_ts(&[x.detach()]).unwrap();
    assert!(decibels(&exported, &simulated) > 40.0);
}

#[test]
fn one_model_serves_many_sessions_and_the_seed_decides_the_result() {
    let (model, x) = (model(), validation("x").narrow(0, 0, 4));
    let output =
        |seed| int8(&model).seed(seed).build().unwrap().forward_ts(&[&x], Mode::Eval).unwrap();
    assert_eq!(output(1), output(1));
    assert_ne!(output(1), output(2));
}

#[test]
fn calls_may_differ_in_shape_and_progress_is_reported() {
    let call = |side: i64| vec![IValue::Tensor(validation("x").narrow(0, 0, 4).narrow(3, 0, side))];
    let (model, (sender, receiver)) = (model(), mpsc::channel());
    let builder = int8(&model).calibration(Dataset::from_calls([call(28), call(20)]).unwrap());
    let builder =
        builder.on_progress(move |step| sender.send((step.stage, step.done, step.total)).unwrap());
    let session = builder.build().unwrap();
    // A session can move to another thread.
    let compressed = std::thread::spawn(|| session.finish().unwrap()).join().unwrap();
    assert!(compressed.summary().evaluation().snr_db().unwrap() > 30.0);
    assert!(receiver.iter().any(|step| step == ("calibrating", 2, 2)));
}

#[test]
fn evaluation_equals_a_count_by_hand() {
    let guesses = CModule::load(asset("model.pt"))
        .unwrap()
        .forward_ts(&[validation("x")])
        .unwrap()
        .argmax(1, false);
    let accuracy = guesses.eq_tensor(&validation("labels")).mean(Kind::Double).double_value(&[]);
    let (model, data) = (model(), Dataset::open(asset("validation.safetensors")).unwrap());
    let scores = model.evaluate(data).against(&model).batch_size(64).run().unwrap();
    assert_eq!((scores.accuracy(), scores.reference_accuracy()), (Some(accuracy), Some(accuracy)));
    assert_eq!((scores.agreement(), scores.kl_divergence()), (Some(1.0), Some(0.0)));
}

#[test]
fn a_benchmark_has_a_figure_for_each_batch_size_asked_for() {
    let (model, example) = (model(), Dataset::example(["1x1x28x28"]).unwrap());
    let benchmark = Benchmark::builder([&model]).data(example).batch_size(3).run().unwrap();
    assert_eq!([1, 3].map(|size| benchmark.latency_ms(0, size).is_some()), [false, true]);
}

#[test]
fn a_wrong_call_is_an_error() {
    let mut session = Session::builder(&model(), &"{}".parse().unwrap()).build().unwrap();
    let mut error =
        |inputs: &[IValue]| session.forward_is(inputs, Mode::Eval).unwrap_err().to_string();
    assert!(error(&[]).contains("needs its argument `x`"));
    assert!(error(&[IValue::Int(1)]).contains("type Tensor"));
    assert!(
        error(&[Tensor::from(1f32).into()])
            .starts_with("FashionNet/Sequential[stem]/Conv2d[0]/conv2d_0: ")
    );
}

#[test]
fn a_search_meets_a_size_and_gives_its_config() {
    let model = model();
    let compressed = int8(&model).target_size_ratio(0.2).build().unwrap().finish().unwrap();
    assert!((0.17..=0.2).contains(&compressed.summary().size_ratio()));

    let config: Config = compressed.config().to_json().parse().unwrap();
    let samples = Dataset::from_tensors([("x", validation("x").narrow(0, 400, 32))]).unwrap();
    let again = Session::builder(&model, &config).calibration(samples).build().unwrap();
    let again = again.finish().unwrap();
    let x = [validation("x").narrow(0, 0, 8)];
    assert_eq!(load(&again).forward_ts(&x).unwrap(), load(&compressed).forward_ts(&x).unwrap());
    assert_eq!(again.summary().size_ratio(), compressed.summary().size_ratio());
}

#[test]
fn a_target_out_of_reach_is_its_own_error() {
    let error = int8(&model()).target_bytes(100).build().unwrap_err();
    assert!(matches!(&error, tchpress::Error::Target(text) if text.contains("nearest")), "{error}");
}
