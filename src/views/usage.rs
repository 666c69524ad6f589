//! A few lines of Rust that call an export.

use super::text::printable;
use crate::data::InputSpec;
use crate::libtorch::{Literal, Signature, Type};
use crate::summary::Summary;
use crate::targets::Export;
use std::path::Path;

/// A longer list gets a line for each item.
const MOST_LIST_WIDTH: usize = 60;

impl Summary {
    /// The signature of the method that was calibrated, and Rust that calls it in the file at `path`.
    pub(crate) fn usage(&self, path: &Path) -> String {
        if self.after.generation.is_some() {
            let register = match self.export == Export::Native.label() {
                true => " Call tchpress_kernels::register() before loading it.",
                false => "",
            };
            let signature = printable(&self.signature.to_string());
            return format!(
                "{signature}\n\ndocs/generation.md shows how to call such a model for each token.{register}"
            );
        }
        let mut lines = code(&self.signature, &self.example, path);
        if self.float_type.is_some() {
            lines = on_gpu(&lines, path);
        }
        if self.export == Export::Native.label() {
            let register = "tchpress_kernels::register(); // once; from the crate tchpress-kernels";
            lines.insert(0, register.to_owned());
        }
        let lines: Vec<String> = lines
            .iter()
            .flat_map(|line| line.lines())
            .map(|line| format!("    {}", printable(line)))
            .collect();
        format!("{}\n\n{}", printable(&self.signature.to_string()), lines.join("\n"))
    }
}

/// The same `lines`, with the model and its inputs on a GPU.
fn on_gpu(lines: &[String], path: &Path) -> Vec<String> {
    let start = [
        "let device = tch::Device::cuda_if_available(); // needs a linker flag: see docs/gpu.md"
            .to_owned(),
        format!("let model = tch::CModule::load_on_device({path:?}, device)?;"),
    ];
    let rest = lines.iter().skip(1).map(|line| line.replace("tch::Device::Cpu", "device"));
    start.into_iter().chain(rest).collect()
}

fn code(
    Signature { name, arguments, result }: &Signature,
    example: &[InputSpec],
    path: &Path,
) -> Vec<String> {
    let is_needed = |argument: &crate::libtorch::Argument| {
        argument.default.is_none()
            || !children(&argument.name, example).is_empty()
            || spec(&argument.name, example).is_some()
    };
    let given = &arguments[..arguments.iter().rposition(is_needed).map_or(0, |last| last + 1)];
    let is_plain =
        *result == Type::Tensor && given.iter().all(|argument| argument.ty == Type::Tensor);
    let mut lines =
        vec![format!("let model = tch::CModule::load({path:?})?;"), "let inputs = [".to_owned()];
    for argument in given {
        let text = if is_plain {
            zeros(&argument.name, example)
        } else {
            value(&argument.name, &argument.ty, argument.default.as_ref(), example)
        };
        lines.push(format!("    {text}, // {}", printable(&argument.name)));
    }
    let call = if is_plain { "method_ts" } else { "method_is" };
    lines.extend([
        "];".to_owned(),
        format!("let output = tch::no_grad(|| model.{call}({name:?}, &inputs))?;"),
    ]);
    lines
}

fn spec<'a>(name: &str, example: &'a [InputSpec]) -> Option<&'a InputSpec> {
    example.iter().find(|spec| spec.name.as_deref() == Some(name))
}

/// The keys or positions in the container of this dotted name.
fn children<'a>(name: &str, example: &'a [InputSpec]) -> Vec<&'a str> {
    let rests = example
        .iter()
        .filter_map(|spec| spec.name.as_deref()?.strip_prefix(name)?.strip_prefix('.'));
    let mut keys: Vec<&str> = rests.filter_map(|rest| rest.split('.').next()).collect();
    keys.dedup();
    keys
}

fn zeros(name: &str, example: &[InputSpec]) -> String {
    let (shape, kind) =
        spec(name, example).map_or((&[1][..], tch::Kind::Float), |spec| (&spec.shape, spec.kind));
    let shape = if shape.is_empty() { "[0i64; 0]".to_owned() } else { format!("{shape:?}") };
    format!("tch::Tensor::zeros({shape}, (tch::Kind::{kind:?}, tch::Device::Cpu))")
}

fn value(name: &str, ty: &Type, default: Option<&Literal>, example: &[InputSpec]) -> String {
    let keys = children(name, example);
    let child =
        |key: &dyn std::fmt::Display, ty| value(&format!("{name}.{key}"), ty, None, example);
    let (variant, items): (&str, Vec<String>) = match (ty, default) {
        (Type::Optional(inner), _) if spec(name, example).is_some() || !keys.is_empty() => {
            return value(name, inner, None, example);
        }
        (Type::Tensor, _) => return format!("tch::IValue::Tensor({})", zeros(name, example)),
        (Type::Int, _) => {
            return format!("tch::IValue::Int({})", default.and_then(Literal::as_int).unwrap_or(1));
        }
        (Type::Float | Type::Number, _) => {
            return format!(
                "tch::IValue::Double({:?})",
                default.and_then(Literal::as_number).unwrap_or(1.0)
            );
        }
        (Type::Bool, _) => {
            return format!(
                "tch::IValue::Bool({})",
                default.and_then(Literal::as_bool).unwrap_or(false)
            );
        }
        (Type::Str, _) => {
            return format!(
                "tch::IValue::String({:?}.into())",
                default.and_then(Literal::as_str).unwrap_or("")
            );
        }
        (Type::List(item), _) if **item == Type::Tensor => (
            "TensorList",
            keys.iter().map(|key| zeros(&format!("{name}.{key}"), example)).collect(),
        ),
        (Type::List(item), _) if **item == Type::Int => (
            "IntList",
            default.and_then(Literal::as_ints).unwrap_or(&[1]).iter().map(i64::to_string).collect(),
        ),
        (Type::List(item), _) => ("GenericList", keys.iter().map(|key| child(key, item)).collect()),
        (Type::Tuple { items, .. }, _) => {
            ("Tuple", items.iter().enumerate().map(|(at, ty)| child(&at, ty)).collect())
        }
        (Type::Dict(_, item), _) => (
            "GenericDict",
            keys.iter().map(|key| format!("({key:?}.into(), {})", child(key, item))).collect(),
        ),
        _ => return "tch::IValue::None".to_owned(),
    };
    let list = items.join(", ");
    if items.len() < 2 || list.len() <= MOST_LIST_WIDTH {
        return format!("tch::IValue::{variant}(vec![{list}])");
    }
    let lines = textwrap::indent(&items.join(",\n"), "        ");
    format!("tch::IValue::{variant}(vec![\n{lines},\n    ])")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::libtorch::Argument;

    /// Gives the text of statements that the compiler has checked.
    macro_rules! compiled {
        ($($code:tt)*) => {{
            #[allow(unused_variables)]
            let _ = || -> Result<(), tch::TchError> { $($code)* Ok(()) };
            stringify!($($code)*).replace(char::is_whitespace, "")
        }};
    }

    #[test]
    fn the_printed_code_compiles() {
        let expected = compiled! {
            let model = tch::CModule::load("out.pt")?;
            let inputs = [
                tch::IValue::GenericDict(vec![("ids".into(), tch::IValue::Tensor(tch::Tensor::zeros([1, 8], (tch::Kind::Int64, tch::Device::Cpu))))]),
                tch::IValue::Int(1),
            ];
            let output = tch::no_grad(|| model.method_is("encode", &inputs))?;
        };
        let arguments = vec![
            Argument::required("x", Type::Dict(Type::Str.into(), Type::Tensor.into())),
            Argument::required("count", Type::Int),
            Argument {
                default: Some(Literal::None),
                ..Argument::required("mask", Type::optional(Type::Tensor))
            },
        ];
        let signature = Signature { name: "encode".to_owned(), arguments, result: Type::Tensor };
        let lines = code(&signature, &["x.ids=1x8:i64".parse().unwrap()], Path::new("out.pt"));
        let text: String = lines.iter().filter_map(|line| line.split("//").next()).collect();
        assert_eq!(text.replace(' ', ""), expected);
    }
}
