//! What every later release must keep: the public items, the flags, and the files of this one.
//!
//! A snapshot may gain lines. One that it loses is a break.

use rstest::rstest;
use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;
use syn::{Attribute, Fields, ImplItem, Item, TraitItem, Type, UseTree, Visibility};

/// Every module, each after those that it may import. Those in one string may import each other.
const ROOMS: [&str; 28] = [
    "error limits",
    "json scratch",
    "libtorch",
    "ops",
    "weights ranks",
    "graph",
    "rewrite",
    "runtime",
    "data",
    "import",
    "metrics",
    "plan",
    "summary",
    "targets",
    "calibration",
    "search",
    "algorithms",
    "export",
    "optimize",
    "config",
    "model",
    "evaluation",
    "prepared",
    "candidate",
    "auto report training",
    "session",
    "views sweep",
    "cli",
];

fn sources() -> impl Iterator<Item = (String, String)> {
    let files = walkdir::WalkDir::new("src")
        .sort_by_file_name()
        .into_iter()
        .map(|entry| entry.unwrap().into_path());
    files.filter(|path| path.extension().is_some_and(|extension| extension == "rs")).map(|path| {
        let room = Path::new(path.iter().nth(1).unwrap())
            .file_stem()
            .unwrap()
            .to_str()
            .unwrap()
            .to_owned();
        (room, std::fs::read_to_string(&path).unwrap())
    })
}

#[test]
fn a_module_imports_only_those_before_it() {
    let row = |room: &str| ROOMS.iter().position(|rooms| rooms.split(' ').any(|name| name == room));
    let import = regex::Regex::new(r"crate::([a-z_]+)").unwrap();
    for (room, text) in
        sources().filter(|(room, _)| !["lib", "main", "testing"].contains(&room.as_str()))
    {
        let code = text
            .split("#[cfg(test)]\nmod tests {")
            .next()
            .unwrap()
            .lines()
            .filter(|line| !line.trim_start().starts_with("//"));
        if text.contains("crate::testing") && !text.contains("#[cfg(test)]") {
            continue;
        }
        for used in
            code.flat_map(|line| import.captures_iter(line)).map(|found| found[1].to_owned())
        {
            assert!(row(&used) <= Some(row(&room).unwrap()), "{room} imports {used}");
        }
    }
}

/// Such knowledge has one home, so that a new target, operator or algorithm changes nothing else.
#[rstest]
#[case::kernels(r"(?i)onednn|vnni|avx", "src", "src/targets/cpu")]
#[case::operators(r"op\.(full_)?name\(\)", "src/algorithms", "")]
#[case::algorithms_in_session(ALGORITHM_NAMES, "src/session", "")]
#[case::algorithms_in_views(ALGORITHM_NAMES, "src/views", "")]
#[case::algorithms_in_config(ALGORITHM_NAMES, "src/config", "")]
fn code_does_not_name(#[case] pattern: &str, #[case] folder: &str, #[case] home: &str) {
    let pattern = regex::Regex::new(pattern).unwrap();
    let files = walkdir::WalkDir::new(folder).into_iter().map(|entry| entry.unwrap().into_path());
    let is_checked = |path: &Path| {
        path.is_file()
            && !path.ends_with("tests.rs")
            && (home.is_empty() || !path.starts_with(home))
    };
    for path in files.filter(|path| is_checked(path)) {
        let text = std::fs::read_to_string(&path).unwrap();
        let lines = text.split("#[cfg(test)]\nmod tests {").next().unwrap().lines();
        for line in lines.filter(|line| !line.trim_start().starts_with("//")) {
            assert!(!pattern.is_match(line), "{}: {line}", path.display());
        }
    }
}

const ALGORITHM_NAMES: &str =
    "(?i)quantization|filter_pruning|_sparsity|clustering|distillation|low_rank";

fn names(tree: &UseTree) -> Vec<String> {
    match tree {
        UseTree::Path(path) => names(&path.tree),
        UseTree::Group(group) => group.items.iter().flat_map(names).collect(),
        UseTree::Name(name) => vec![name.ident.to_string()],
        _ => panic!("exports are by name"),
    }
}

fn is_public(visibility: &Visibility) -> bool {
    matches!(visibility, Visibility::Public(_))
}

fn tidy(attributes: &mut Vec<Attribute>) {
    attributes.retain(|attribute| {
        attribute.path().is_ident("derive") || attribute.path().is_ident("non_exhaustive")
    });
}

fn tidy_fields(fields: &mut Fields, keeps: impl Fn(&Visibility) -> bool) {
    let all = match fields {
        Fields::Named(fields) => &mut fields.named,
        Fields::Unnamed(fields) => &mut fields.unnamed,
        Fields::Unit => return,
    };
    *all = std::mem::take(all).into_iter().filter(|field| keeps(&field.vis)).collect();
    all.iter_mut().for_each(|field| tidy(&mut field.attrs));
}

/// The part of `item` that users see, without docs and bodies.
fn outline(mut item: Item, exported: &BTreeSet<String>) -> Option<Item> {
    let empty: syn::Block = syn::parse_quote!({});
    let (name, attributes) = match &mut item {
        Item::Struct(item) if is_public(&item.vis) => {
            tidy_fields(&mut item.fields, is_public);
            (&item.ident, &mut item.attrs)
        }
        Item::Enum(item) if is_public(&item.vis) => {
            for variant in &mut item.variants {
                tidy(&mut variant.attrs);
                tidy_fields(&mut variant.fields, |_| true);
            }
            (&item.ident, &mut item.attrs)
        }
        Item::Trait(item) if is_public(&item.vis) => {
            for member in &mut item.items {
                if let TraitItem::Fn(method) = member {
                    tidy(&mut method.attrs);
                    method.default = method.default.take().map(|_| empty.clone());
                }
            }
            (&item.ident, &mut item.attrs)
        }
        Item::Type(item) if is_public(&item.vis) => (&item.ident, &mut item.attrs),
        Item::Fn(item) if is_public(&item.vis) => {
            *item.block = empty;
            (&item.sig.ident, &mut item.attrs)
        }
        Item::Impl(item) => {
            item.items.retain_mut(|member| match member {
                ImplItem::Fn(method) => {
                    method.block = empty.clone();
                    tidy(&mut method.attrs);
                    is_public(&method.vis)
                }
                ImplItem::Const(constant) => {
                    tidy(&mut constant.attrs);
                    is_public(&constant.vis)
                }
                _ => false,
            });
            let Type::Path(owner) = &*item.self_ty else { return None };
            (item.trait_.is_some() || !item.items.is_empty()).then_some(())?;
            (&owner.path.segments.last()?.ident, &mut item.attrs)
        }
        _ => return None,
    };
    tidy(attributes);
    exported.contains(&name.to_string()).then_some(item)
}

#[test]
fn the_public_items_stay() {
    let root = syn::parse_file(include_str!("../src/lib.rs")).unwrap();
    let exported = root.items.iter().flat_map(|item| match item {
        Item::Use(item) if is_public(&item.vis) && item.attrs.is_empty() => names(&item.tree),
        _ => Vec::new(),
    });
    let exported: BTreeSet<String> = exported.collect();
    let items = sources()
        .filter(|(room, _)| room != "cli")
        .flat_map(|(_, text)| syn::parse_file(&text).unwrap().items);
    let print = |item| {
        prettyplease::unparse(&syn::File { shebang: None, attrs: Vec::new(), items: vec![item] })
    };
    let texts: BTreeSet<String> =
        items.filter_map(|item| outline(item, &exported)).map(print).collect();
    insta::assert_snapshot!(
        "public_items",
        format!("{exported:?}\n{}", texts.into_iter().collect::<String>())
    );
}

#[test]
fn the_items_that_macros_make_stay() {
    use tchpress::tch::{Kind, Tensor};
    use tchpress::{Benchmark, Evaluation, Fragment, Inspection, Summary};
    let _ = (Summary::to_json, Inspection::to_json, Evaluation::to_json, Benchmark::to_json);
    let fragments: [Fragment; 7] = [
        1i64.into(),
        0.5.into(),
        true.into(),
        "".into(),
        [1i64][..].into(),
        Kind::Float.into(),
        (&Tensor::from(1)).into(),
    ];
    assert_eq!(fragments[1].as_number(), Some(0.5));
}

fn tchpress(arguments: &[&str], folder: &Path) -> String {
    let done = Command::new(env!("CARGO_BIN_EXE_tchpress"))
        .args(arguments)
        .current_dir(folder)
        .env("COLUMNS", "999")
        .output()
        .unwrap();
    assert!(done.status.success(), "{}", String::from_utf8_lossy(&done.stderr));
    String::from_utf8([done.stdout, done.stderr].concat()).unwrap()
}

#[test]
fn the_flags_stay() {
    let commands = ["compress", "inspect", "eval", "bench", "sweep", "config", "completions"];
    let flag = regex::Regex::new(r"(?m)^Usage: .*|^ +((-\w, )?--[a-z-]+( <\S+)?)").unwrap();
    let lines = commands.map(|command| {
        let help = tchpress(&[command, "-h"], Path::new("."));
        flag.find_iter(&help)
            .map(|found| format!("{}\n", found.as_str().trim()))
            .collect::<String>()
    });
    insta::assert_snapshot!("flags", lines.join("\n"));
}

#[test]
fn the_config_keys_stay() {
    let config = tchpress::Config::open("tests/fixtures/release-1/every-key.json").unwrap();
    insta::assert_snapshot!("config_keys", config.to_json());
}

/// A copy of what the first release stored, and of the model that it came from.
fn first_release() -> tempfile::TempDir {
    let copy = tempfile::tempdir().unwrap();
    let copied = Command::new("cp")
        .args(["-r", "tests/fixtures/release-1/.", "tests/fixtures/images.pt2"])
        .arg(copy.path())
        .status();
    assert!(copied.unwrap().success());
    copy
}

#[rstest]
fn an_export_of_the_first_release_opens(
    #[values("int8.pt", "stacked.pt", "grouped.pt")] name: &str,
) {
    let folder = first_release();
    let run = |line: String| tchpress(&line.split(' ').collect::<Vec<_>>(), folder.path());
    let ratio = |file: &str, other: &str| {
        let text = run(format!("eval {file} --against {other} --val data.safetensors --json -q"));
        // A warning about the verdict may follow the report.
        let mut values = serde_json::Deserializer::from_str(&text).into_iter::<serde_json::Value>();
        let report = values.next().unwrap().unwrap();
        report["snr_db"].as_f64().unwrap()
    };
    run(format!("compress {name} --config copy.json --data data.safetensors -o again.pt"));
    assert!(ratio("again.pt", name) > 40.0);
    assert!(ratio(name, "images.pt2") > 8.0);
}

#[rstest]
#[case(
    "compress images.pt2 --config stacked.json --train data.safetensors --epochs 2 --checkpoint run -o out.pt",
    "resuming from step 4"
)]
#[case(
    "sweep images.pt2 --plan plan.json --data data.safetensors --val data.safetensors -o sweep",
    "1 of the 1 points are done"
)]
fn work_that_the_first_release_left_goes_on(#[case] command: &str, #[case] message: &str) {
    let output = tchpress(&command.split(' ').collect::<Vec<_>>(), first_release().path());
    assert!(output.contains(message), "{output}");
}

#[rstest]
#[case(
    "compress images.pt2 --config stacked.json --train data.safetensors --epochs 2 --checkpoint second/run -o out.pt",
    "resuming from step 6"
)]
#[case(
    "sweep images.pt2 --plan plan.json --data second/photos --val second/photos --preprocessor second/images.json --crop 4x4 --letterbox -o second/sweep",
    "1 of the 1 points are done"
)]
#[case(
    "compress images.pt2 --config second/searched.json --data data.safetensors -o out.pt",
    "Wrote"
)]
fn work_that_the_second_release_left_goes_on(#[case] command: &str, #[case] message: &str) {
    let folder = first_release();
    let second = folder.path().join("second");
    let copied = Command::new("cp").args(["-r", "tests/fixtures/release-2"]).arg(second).status();
    assert!(copied.unwrap().success());
    let output = tchpress(&command.split(' ').collect::<Vec<_>>(), folder.path());
    assert!(output.contains(message), "{output}");
}
