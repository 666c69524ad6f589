//! Gives any bytes to one reader. The property tests and the fuzz targets share this.

use std::io::{Cursor, Read, Write};
use std::path::{Path, PathBuf};
use tchpress::tch::Device;
use tchpress::{Config, DataOptions, Dataset, Model, Result, Session};
use zip::{CompressionMethod, ZipArchive, ZipWriter, write::SimpleFileOptions};

pub fn fixture(name: &str) -> PathBuf {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    root.ancestors()
        .map(|folder| folder.join("tests/fixtures").join(name))
        .find(|path| path.exists())
        .unwrap()
}

/// `reader` is the name of a folder in `tests/fixtures/seeds`.
pub fn read(reader: &str, bytes: &[u8]) -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let save = |name: &str, bytes: &[u8]| {
        std::fs::write(folder.path().join(name), bytes).unwrap();
        folder.path().join(name)
    };
    let score = |model: &str, path: &Path, options: DataOptions| {
        let (data, model) =
            (Dataset::open_with(path, &options)?, Model::load(fixture(model), Device::Cpu)?);
        model.evaluate(data).against(&model).run().map(drop)
    };
    let inspect = |path: PathBuf| {
        let model = Model::load(path, Device::Cpu)?;
        Session::builder(&model, &Config::recipe("int8")?)
            .example(Dataset::example(["2x3x4x4"])?)
            .inspect()
            .map(drop)
    };
    match reader {
        "config" => Config::open(save("config.json", bytes)).map(drop),
        "costs" => {
            let model = Model::load(fixture("images.pt2"), Device::Cpu)?;
            let samples = Dataset::open(fixture("release-1/data.safetensors"))?;
            Session::builder(&model, &"{}".parse()?)
                .calibration(samples)
                .target_speedup(1e-3)
                .costs(save("costs.json", bytes))
                .build()
                .map(drop)
        }
        "safetensors" | "npy" | "npz" => {
            score("images.pt2", &save("data", bytes), DataOptions::default())
        }
        "image" => score(
            "images.pt2",
            save("0.png", bytes).parent().unwrap(),
            DataOptions::default().crop(4),
        ),
        "sound" => {
            let file = save("0.wav", bytes);
            score("sound.pt", file.parent().unwrap(), DataOptions::default().duration(0.02))
        }
        // A file is for one kind of data, and the other kind refuses it.
        "preprocessor" => {
            let options = DataOptions::default().preprocessor(save("settings.json", bytes));
            let of_images = score("images.pt2", &fixture("seeds/image"), options.clone());
            match of_images {
                Err(error) if error.to_string().contains("no settings for images") => {
                    score("sound.pt", &fixture("seeds/sound"), options)
                }
                other => other,
            }
        }
        "csv" | "tsv" | "jsonl" => {
            let options = DataOptions::default().tokenizer(fixture("tokenizer.json"));
            score("words.pt2", &save(&format!("data.{reader}"), bytes), options)
        }
        "pt2" => inspect(save("model", &with_file("images.pt2", "models/model.json", bytes))),
        "graph" => inspect(save("model", &with_file("export.pt", "tchpress/graph.json", bytes))),
        _ => inspect(save("model", bytes)),
    }
}

/// An archive of the fixtures with other bytes in one of its files.
fn with_file(archive: &str, ending: &str, bytes: &[u8]) -> Vec<u8> {
    let mut source = ZipArchive::new(std::fs::File::open(fixture(archive)).unwrap()).unwrap();
    let mut copy = ZipWriter::new(Cursor::new(Vec::new()));
    for index in 0..source.len() {
        let (mut file, mut content) = (source.by_index(index).unwrap(), Vec::new());
        file.read_to_end(&mut content).unwrap();
        let name = file.name().unwrap().to_string();
        copy.start_file(
            &name,
            SimpleFileOptions::default().compression_method(CompressionMethod::Stored),
        )
        .unwrap();
        copy.write_all(if name.ends_with(ending) { bytes } else { &content }).unwrap();
    }
    copy.finish().unwrap().into_inner()
}
