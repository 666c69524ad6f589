//! The real binary, on the embedded model.

mod common;

use common::{asset, validation};
use rstest::{fixture, rstest};
use serde_json::Value;
use std::fs;
use std::process::{Command, Output};
use tchpress::tch::Tensor;
use tempfile::TempDir;

const EARLIER_OUTPUT: &str = "an earlier result";

struct Folder(TempDir);

/// Good and bad inputs, and an output that is already there.
#[fixture]
fn folder() -> Folder {
    let folder = TempDir::new().unwrap();
    let path = |name: &str| folder.path().join(name);
    let model = fs::read(asset("model.pt")).unwrap();
    let data = fs::read(asset("calibration.safetensors")).unwrap();
    let files: [(&str, &[u8]); 8] = [
        ("model.pt", &model),
        ("cut.pt", &model[..model.len() / 2]),
        ("data", &data),
        ("cut-data", &data[..data.len() / 2]),
        ("empty", b""),
        ("text", b"neither a model nor data"),
        ("bad.json", br#"{"compression": {"algorithm": "quantization", "preset": "mixd"}}"#),
        ("out.pt", EARLIER_OUTPUT.as_bytes()),
    ];
    files.iter().for_each(|(name, bytes)| fs::write(path(name), bytes).unwrap());
    fs::copy(asset("validation.safetensors"), path("val")).unwrap();
    let (x, labels) = (validation("x").narrow(0, 0, 8), validation("labels").narrow(0, 0, 8));
    let tensors = [
        ("no-samples", vec![("x", x.narrow(0, 0, 0))]),
        ("nan", vec![("x", &x * f64::NAN)]),
        ("infinite", vec![("x", &x * f64::INFINITY)]),
        ("colour", vec![("x", x.repeat([1, 3, 1, 1]))]),
        ("unnamed", vec![("a", x.copy()), ("b", x.copy())]),
        ("uneven", vec![("x", x.copy()), ("labels", labels.narrow(0, 0, 3))]),
        ("unlabelled", vec![("x", x.copy())]),
        ("mislabelled", vec![("x", x.copy()), ("labels", labels + 10)]),
    ];
    tensors
        .iter()
        .for_each(|(name, tensors)| Tensor::write_safetensors(tensors, path(name)).unwrap());
    Folder(folder)
}

impl Folder {
    fn run(&self, line: &str) -> Output {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tchpress"));
        command
            .args(line.split(' '))
            .current_dir(&self.0)
            .env_remove("LD_LIBRARY_PATH")
            .output()
            .unwrap()
    }

    fn stdout(&self, line: &str) -> String {
        let output = self.run(line);
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    fn json(&self, line: &str) -> Value {
        let json: Value = serde_json::from_str(&self.stdout(line)).unwrap();
        assert_eq!(json["format_version"], 1);
        json
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.0.path().join(name)).unwrap()
    }

    fn count(&self) -> usize {
        fs::read_dir(&self.0).unwrap().count()
    }
}

#[rstest]
fn the_report_describes_the_written_file(folder: Folder) {
    let table =
        folder.stdout("compress model.pt --data data --val val -o out.pt --report report.json");
    for row in ["size", "latency", "top-1", "agreement", "KL divergence"] {
        assert!(table.lines().any(|line| line.starts_with(row)), "{table}");
    }
    let report: Value = serde_json::from_slice(&folder.read("report.json")).unwrap();
    assert_eq!(report["after"]["file_bytes"], folder.read("out.pt").len());
    assert!(report["evaluation"]["kl_divergence"].as_f64().unwrap() < 0.001);

    let scores = folder.json("eval out.pt --val val --against model.pt --json");
    assert_eq!(scores["accuracy"], report["after"]["accuracy"]);
    assert_eq!(scores["kl_divergence"], report["evaluation"]["kl_divergence"]);
    let layers = folder.json("inspect out.pt --data data --json")["layers"].take();
    assert!(layers.as_array().unwrap().iter().all(|layer| layer["stored_as"] == "int7"));
}

#[rstest]
fn the_same_inputs_give_the_same_file(folder: Folder) {
    folder.stdout("compress model.pt --data unlabelled -o a.pt");
    folder.stdout("compress model.pt --data unlabelled -o b.pt");
    assert!(folder.read("a.pt") == folder.read("b.pt"));
}

#[rstest]
fn weights_alone_need_no_data(folder: Folder) {
    let output = folder.run("compress model.pt --export portable -o out.pt -q");
    assert_eq!((output.status.code(), output.stderr.len()), (Some(0), 0));
    assert!(folder.json("eval out.pt --val val --json")["accuracy"].as_f64().unwrap() > 0.93);
}

#[rstest]
fn inspect_prints_the_plan(folder: Folder) {
    let text = folder.stdout("inspect model.pt --input x=1x1x28x28");
    assert!(text.contains("FashionNet.forward(x: Tensor) -> Tensor"), "{text}");
    assert!(text.contains("/nncf_model_input_0|OUTPUT"), "{text}");
}

#[rstest]
fn bench_times_each_model_at_each_batch_size(folder: Folder) {
    let json = folder.json(
        "bench model.pt model.pt --data data --batch-size 1 --batch-size 4 --threads 1 --json",
    );
    let sizes: Vec<&Value> =
        json["timings"].as_array().unwrap().iter().map(|timing| &timing["batch_size"]).collect();
    assert_eq!(sizes, [1, 1, 4, 4]);
    assert_eq!(json["threads"], 1);
}

#[rstest]
fn config_prints_the_defaults(folder: Folder) {
    let section = folder.json("config int8")["compression"][0].take();
    assert_eq!(section["activations"]["mode"], "asymmetric");
    assert_eq!(section["overflow_fix"], "enable");
}

#[rstest]
#[case("compress missing.pt --data data -o out.pt", "missing.pt: No such file")]
#[case("compress cut.pt --data data -o out.pt", "cut.pt: the archive is truncated")]
#[case("compress empty --data data -o out.pt", "empty: the file is empty")]
#[case("compress text --data data -o out.pt", "not a TorchScript model")]
#[case("compress val --data data -o out.pt", "this is a safetensors file")]
#[case("compress model.pt -o out.pt -q", "needs calibration data")]
#[case("compress model.pt --data missing -o out.pt", "missing: No such file")]
#[case("compress model.pt --data cut-data -o out.pt", "cut-data: the file is truncated")]
#[case("compress model.pt --data empty -o out.pt", "empty: the file is empty")]
#[case("compress model.pt --data text -o out.pt", "not a safetensors, .npz or .npy file")]
#[case("compress model.pt --data no-samples -o out.pt", "`x` is empty")]
#[case("compress model.pt --data nan -o out.pt", "`x` holds NaN")]
#[case("compress model.pt --data data --val nan -o out.pt", "`x` holds NaN")]
#[case("compress model.pt --data infinite -o out.pt", "infinite or NaN")]
#[case("compress model.pt --data colour -o out.pt", "cannot run on x=1x3x28x28:f32")]
#[case("compress model.pt --data unnamed -o out.pt", "the model needs `x`")]
#[case("compress model.pt --data uneven -o out.pt", "has 3")]
#[case("compress model.pt --data unlabelled --val mislabelled -o out.pt", "has 10 classes")]
#[case("compress model.pt --data data --config bad.json -o out.pt", "did you mean `mixed`?")]
#[case("compress model.pt --data data --recipe int9 -o out.pt", "no recipe `int9`")]
#[case("compress model.pt --data data --method encode -o out.pt", "no method `encode`")]
#[case("compress model.pt --data data --device cuda:99 -o out.pt", "cuda:99 is not available")]
#[case("compress model.pt --data data -o ./model.pt", "already reads or writes")]
#[case("compress model.pt --data data -o missing/out.pt", "its folder does not exist")]
#[case("compress model.pt --data data -o .", "this is a folder")]
#[case("eval model.pt --val unlabelled", "nothing to score")]
#[case("bench model.pt --input 1x3x28x28", "cannot run on")]
#[case("config missing.json", "missing.json: No such file")]
#[case("config .", "it is a folder")]
#[case("compress model.pt --data data --config . -o out.pt", "it is a folder")]
fn bad_input_gets_one_line_and_changes_nothing(
    folder: Folder,
    #[case] line: &str,
    #[case] cause: &str,
) {
    let (files, output) = (folder.count(), folder.run(line));
    let message = String::from_utf8(output.stderr).unwrap();
    // Lines of Python may follow.
    let prose = message.lines().filter(|line| !line.is_empty() && !line.starts_with("    "));
    assert_eq!((output.status.code(), prose.count()), (Some(1), 1), "{message}");
    assert!(message.starts_with("error: ") && message.contains(cause), "{message}");
    assert_eq!((folder.read("out.pt"), folder.count()), (EARLIER_OUTPUT.into(), files));
}

#[rstest]
#[case("compress model.pt")]
#[case("compress model.pt -o out.pt --recipe int8 --config bad.json")]
#[case("compress model.pt -o out.pt --export onnx")]
#[case("compress model.pt -o out.pt --report report.txt")]
#[case("inspect model.pt --input 1,3")]
#[case("bench model.pt --batch-size 0")]
fn wrong_usage_exits_with_2(folder: Folder, #[case] line: &str) {
    assert_eq!(folder.run(line).status.code(), Some(2));
}
