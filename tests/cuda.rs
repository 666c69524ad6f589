//! Exports as a Rust service loads them on a GPU. `scripts/test_cuda` runs these.

mod common;

use common::{asset, validation};
use rstest::rstest;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;
use tchpress::tch::{self, CModule, Device, IValue, Kind, Tensor};
use tchpress::{Config, Dataset, Export, Model, Session};
use tempfile::NamedTempFile;

const GPU: Device = Device::Cuda(0);

static MODELS: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("cuda-models");
    std::fs::create_dir_all(&folder).unwrap();
    // PyTorch itself cannot start with the stand-in.
    let mut python = Command::new("python3");
    python.arg("tests/cuda/models.py").arg(&folder).env_remove("LD_LIBRARY_PATH");
    assert!(python.status().unwrap().success());
    folder
});

fn inputs(count: i64) -> Tensor {
    (Tensor::arange(count * 32, (Kind::Float, Device::Cpu)).square() * 0.37).sin().view([count, 32])
}

/// Compresses on the CPU.
fn export(form: &str, recipe: &str, export: Export) -> NamedTempFile {
    // As a program may, this has libtorch look for CUDA before tchpress is first called.
    assert!(tch::Cuda::is_available());
    let model = Model::load(MODELS.join(form), Device::Cpu).unwrap();
    let data = Dataset::from_tensors([("x", inputs(64))]).unwrap();
    let builder = Session::builder(&model, &Config::recipe(recipe).unwrap());
    let file = NamedTempFile::new().unwrap();
    let session = builder.calibration(data).export(export).build().unwrap();
    session.finish().unwrap().save(&file).unwrap();
    file
}

fn call(module: &CModule, x: Tensor) -> Result<Vec<Tensor>, tch::TchError> {
    let IValue::Tuple(parts) = tch::no_grad(|| module.forward_is(&[IValue::Tensor(x)]))? else {
        panic!("the model gives a tuple");
    };
    parts.into_iter().map(Tensor::try_from).collect()
}

fn assert_same(found: &[Tensor], expected: &[Tensor]) {
    let devices: Vec<Device> = found.iter().map(Tensor::device).collect();
    assert_eq!(devices, [GPU, GPU, Device::Cpu]);
    for (found, expected) in found.iter().zip(expected) {
        assert!(found.to(Device::Cpu).allclose(expected, 0.02, 0.02, false));
    }
}

#[rstest]
#[ignore = "needs a GPU or its stand-in"]
fn a_file_from_a_cpu_loads_on_a_gpu(
    #[values("scripted", "traced", "exported.pt2")] form: &str,
    #[values((Export::Portable, "int8"), (Export::Cuda, "int8"), (Export::Cuda, "int4"))] job: (
        Export,
        &str,
    ),
) {
    let file = export(form, job.1, job.0);
    let on_cpu = CModule::load(&file).unwrap();
    let on_gpu = CModule::load_on_device(&file, GPU).unwrap();
    for count in [1, 40, 40] {
        let expected = call(&on_cpu, inputs(count)).unwrap();
        assert_same(&call(&on_gpu, inputs(count).to(GPU)).unwrap(), &expected);
    }
}

#[rstest]
#[ignore = "needs a GPU or its stand-in"]
fn a_portable_file_follows_to(#[values("scripted", "traced", "exported.pt2")] form: &str) {
    let file = export(form, "int8", Export::Portable);
    let mut module = CModule::load(&file).unwrap();
    let expected = call(&module, inputs(3)).unwrap();
    module.to(GPU, Kind::Float, false);
    assert_same(&call(&module, inputs(3).to(GPU)).unwrap(), &expected);
}

#[test]
#[ignore = "needs a GPU or its stand-in"]
fn integer_kernels_for_cpus_refuse_a_gpu() {
    let file = export("scripted", "int8", Export::Cpu);
    assert!(CModule::load_on_device(&file, GPU).is_err());

    let model = Model::load(asset("model.pt"), GPU).unwrap();
    let data = Dataset::open(asset("calibration.safetensors")).unwrap();
    let builder = Session::builder(&model, &Config::recipe("int8-fast").unwrap());
    builder.calibration(data).build().unwrap().finish().unwrap().save(&file).unwrap();
    let mut module = CModule::load(&file).unwrap();
    module.to(GPU, Kind::Float, false);
    let error = module.forward_ts(&[validation("x").to(GPU)]).unwrap_err().to_string();
    assert!(error.contains("run only on a CPU"), "{error}");
}

#[test]
#[ignore = "needs a GPU or its stand-in"]
fn the_example_service_has_cuda() {
    let model = Model::load(asset("model.pt"), Device::Cpu).unwrap();
    let builder = Session::builder(&model, &Config::recipe("half").unwrap()).export(Export::Cuda);
    let file = NamedTempFile::new().unwrap();
    let example = Dataset::example(["1x1x28x28"]).unwrap();
    builder.example(example).build().unwrap().finish().unwrap().save(&file).unwrap();

    let program = Path::new(env!("CARGO_BIN_EXE_tchpress")).with_file_name("examples/service");
    let mut service = Command::new(program);
    service.arg(file.path()).args(["127.0.0.1:0", "cuda"]).stdout(Stdio::piped());
    let mut service = service.spawn().unwrap();
    let mut line = String::new();
    BufReader::new(service.stdout.take().unwrap()).read_line(&mut line).unwrap();
    let address = format!("http://{}/predict", line.trim().trim_start_matches("listening on "));
    let values = Vec::<f32>::try_from(validation("x").get(0).flatten(0, -1)).unwrap();
    let answer = ureq::Agent::config_builder()
        .proxy(None)
        .build()
        .new_agent()
        .post(&address)
        .send_json(serde_json::json!({"shape": [1, 1, 28, 28], "values": values}))
        .and_then(|mut answer| answer.body_mut().read_json::<serde_json::Value>());
    service.kill().and_then(|()| service.wait()).unwrap();
    assert_eq!(answer.unwrap()["shape"], serde_json::json!([1, 10]));
}
