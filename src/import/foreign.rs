//! Files that people take for models, and the Python that makes a usable file from each. They are
//! told by their bytes alone, and never unpickled.

use crate::error::Error;
use std::path::Path;

const EXPORT: &str = "\
example = torch.randn(2, 3, 224, 224)  # two samples of your own input
program = torch.export.export(model.eval(), (example,), dynamic_shapes=({0: torch.export.Dim.AUTO},))
torch.export.save(program, \"model.pt2\")";
const BUILD: &str = "model = MyModel()  # built by its own code";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Foreign {
    StateDict,
    PickledModule,
    Safetensors,
    Onnx,
    LfsPointer,
    OldExport,
    Unknown,
}

impl Foreign {
    /// From the start of a file that is no archive.
    pub fn of_bytes(start: &[u8]) -> Self {
        match start {
            _ if start.starts_with(b"version https://git-lfs") => Self::LfsPointer,
            [_, _, _, _, 0, 0, 0, 0, b'{', ..] => Self::Safetensors,
            [0x80, 2..=5, ..] => Self::of_pickle(start),
            // Protobuf: a small `ir_version`, and then a string or a message.
            [0x08, 1..=30, tag, ..] if tag & 7 == 2 => Self::Onnx,
            _ => Self::Unknown,
        }
    }

    /// Every `nn.Module` pickles its hooks under these names.
    pub fn of_pickle(pickle: &[u8]) -> Self {
        let has = |word: &[u8]| pickle.windows(word.len()).any(|window| window == word);
        if has(b"_backward_hooks") || has(b"_forward_hooks") {
            Self::PickledModule
        } else {
            Self::StateDict
        }
    }

    pub fn error(self, path: &Path) -> Error {
        let quoted = serde_json::Value::from(path.to_string_lossy())
            .to_string()
            .replace(char::is_control, "?");
        let (what, setup) = match self {
            Self::StateDict => (
                "this is a state_dict or a checkpoint, with weights but no code",
                format!("{BUILD}\nmodel.load_state_dict(torch.load({quoted}))"),
            ),
            Self::PickledModule => (
                "this is a pickled module, which needs its Python code",
                format!("model = torch.load({quoted}, weights_only=False)  # only if you trust it"),
            ),
            Self::Safetensors => (
                "this is a safetensors file, with weights but no code",
                format!(
                    "import safetensors.torch\n{BUILD}\nsafetensors.torch.load_model(model, {quoted})"
                ),
            ),
            Self::Onnx => (
                "this is an ONNX file, and tchpress needs the PyTorch model that it came from",
                BUILD.to_owned(),
            ),
            Self::LfsPointer => (
                "this is a Git LFS pointer, not the model; run `git lfs pull`, and see that it gives TorchScript or a .pt2 file",
                BUILD.to_owned(),
            ),
            Self::OldExport => (
                "this export has pickled weights, as PyTorch 2.8 and older wrote them",
                format!(
                    "model = MyModel()  # in PyTorch 2.9 or later; or keep torch.export.load({quoted}) and save that"
                ),
            ),
            Self::Unknown => ("this is not a TorchScript model or a .pt2 file", BUILD.to_owned()),
        };
        let lines: Vec<String> = ["import torch", &setup, EXPORT]
            .join("\n")
            .lines()
            .map(|line| format!("    {line}"))
            .collect();
        Error::ModelFormat {
            path: path.to_owned(),
            reason: format!("{what}. This Python writes a usable file"),
            python: lines.join("\n"),
        }
    }
}
