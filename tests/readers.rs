//! Every reader takes its sound files, and answers damaged ones without a panic.

#[path = "common/readers.rs"]
mod readers;

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use rstest::rstest;
use serde_json::{Value, json};

fn runner() -> TestRunner {
    TestRunner::new(Config {
        cases: 150,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })
}

fn seeds(reader: &str) -> Vec<Vec<u8>> {
    let mut paths: Vec<_> = readers::fixture("seeds")
        .join(reader)
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    paths.sort();
    paths.iter().map(|path| std::fs::read(path).unwrap()).collect()
}

fn is_answered(reader: &str, bytes: &[u8]) -> Result<(), TestCaseError> {
    let message =
        readers::read(reader, bytes).err().map(|error| error.to_string()).unwrap_or_default();
    prop_assert!(!message.contains("internal error") && !message.contains("frame #"), "{message}");
    Ok(())
}

#[rstest]
fn damaged_bytes_get_an_answer(
    #[values(
        "config",
        "costs",
        "safetensors",
        "npy",
        "npz",
        "image",
        "sound",
        "preprocessor",
        "csv",
        "tsv",
        "jsonl",
        "archive"
    )]
    reader: &str,
) {
    let seeds = seeds(reader);
    seeds.iter().for_each(|seed| readers::read(reader, seed).unwrap());
    let edits = prop::collection::vec((any::<Index>(), 0..5, any::<u8>()), 1..4);
    let check = |(seed, edits): (Index, Vec<(Index, i32, u8)>)| {
        let mut bytes = seed.get(&seeds).clone();
        for (place, kind, byte) in edits {
            let at = place.index(bytes.len());
            match kind {
                0 => bytes.truncate(at + 1),
                1 => bytes.insert(at, byte),
                2 => bytes[at] = b"\"\n\t,;{[90-"[usize::from(byte) % 10],
                _ => bytes[at] = byte,
            }
        }
        is_answered(reader, &bytes)
    };
    runner().run(&(any::<Index>(), edits), check).unwrap();
}

fn pointers(json: &Value, path: &str) -> Vec<String> {
    let children: Vec<(String, &Value)> = match json {
        Value::Array(items) => {
            items.iter().enumerate().map(|(at, item)| (at.to_string(), item)).collect()
        }
        Value::Object(entries) => {
            entries.iter().map(|(key, item)| (key.replace('/', "~1"), item)).collect()
        }
        _ => Vec::new(),
    };
    children
        .iter()
        .flat_map(|(key, child)| pointers(child, &format!("{path}/{key}")))
        .chain([path.to_owned()])
        .collect()
}

#[rstest]
fn wrong_values_get_an_answer(
    #[values("config", "costs", "pt2", "graph", "preprocessor")] reader: &str,
) {
    let seed = seeds(reader).remove(0);
    readers::read(reader, &seed).unwrap();
    let whole: Value = serde_json::from_slice(&seed).unwrap();
    let (places, odd) = (
        pointers(&whole, ""),
        [json!(-1), json!(0), json!(7), json!(1u64 << 62), json!([]), json!("")],
    );
    let check = |(place, source, is_odd): (Index, Index, bool)| {
        let (mut json, place) = (whole.clone(), place.get(&places));
        // What stands under the same key elsewhere still parses, and so gets further.
        let alike: Vec<&String> = places
            .iter()
            .filter(|other| other.rsplit('/').next() == place.rsplit('/').next())
            .collect();
        *json.pointer_mut(place).unwrap() = if is_odd {
            source.get(&odd)
        } else {
            whole.pointer(alike[source.index(alike.len())]).unwrap()
        }
        .clone();
        is_answered(reader, json.to_string().as_bytes())
    };
    runner().run(&any::<(Index, Index, bool)>(), check).unwrap();
}
