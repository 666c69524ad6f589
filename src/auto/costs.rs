//! Every timing that a search goes by, and the file that keeps them. `docs/formats.md` describes it.

use crate::data::read_text;
use crate::error::{Error, Result};
use crate::export::write_atomically;
use crate::json::{parse_json, typed};
use crate::limits;
use crate::summary::versioned_json;
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};
use sysinfo::{CpuRefreshKind, System};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct CostTable {
    pub machine: Machine,
    #[serde(flatten)]
    pub subject: Subject,
    /// Of the starting config's file over the original.
    pub speedup: f64,
    /// In that file. The operators between layers count for the layer before them.
    pub layers: IndexMap<String, LayerTime>,
    /// The speed-up of each file that a search has written, by a digest of its config.
    pub files: IndexMap<String, f64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Machine {
    pub processor: String,
    pub threads: i32,
}

/// What was timed. Timings of anything else are of no use.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Subject {
    /// A digest of the layers' names and shapes.
    pub model: String,
    /// A digest of the starting config.
    pub config: String,
    pub export: String,
    pub device: String,
    pub inputs: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct LayerTime {
    pub milliseconds: f64,
    /// The share of that time which a smaller layer would take too.
    pub fixed_share: f64,
}

/// A table, and where it is kept.
pub(super) struct Costs {
    pub table: CostTable,
    path: Option<PathBuf>,
}

impl LayerTime {
    /// With this `share` of its weights, in this many kernels.
    pub fn at(self, share: f64, kernels: f64) -> f64 {
        self.milliseconds * (kernels * self.fixed_share + share * (1.0 - self.fixed_share))
    }
}

impl Machine {
    pub fn this() -> Self {
        let brand = System::new().ok().and_then(|mut system| {
            system.refresh_cpu_specifics(CpuRefreshKind::nothing());
            Some(system.cpus().first()?.brand().trim().to_owned())
        });
        Self { processor: brand.unwrap_or_default(), threads: tch::get_num_threads() }
    }
}

impl CostTable {
    /// Nothing if there is no such file yet.
    pub fn read(path: &Path, subject: &Subject) -> Result<Option<Self>> {
        if !path.exists() {
            return Ok(None);
        }
        let text = read_text(path, limits::CONFIG_BYTES)?;
        let table = Self::parse(&text)
            .map_err(|cause| Error::file(path, format!("it is not a file of costs: {cause}")))?;
        let timed = &table.subject;
        let differences = [
            (timed.model != subject.model, "another model".to_owned()),
            (timed.export != subject.export, format!("the export `{}`", timed.export)),
            (timed.device != subject.device, format!("the device `{}`", timed.device)),
            (timed.inputs != subject.inputs, format!("the inputs {}", timed.inputs.join(", "))),
            (timed.config != subject.config, "another config".to_owned()),
        ];
        match differences.into_iter().find(|(differs, _)| *differs) {
            Some((_, other)) => {
                Err(Error::file(path, format!("its timings are for {other}; name another file")))
            }
            None => Ok(Some(table)),
        }
    }

    fn parse(text: &str) -> Result<Self> {
        let json = parse_json(text)?;
        if json["format_version"] != 1 {
            let version = &json["format_version"];
            return Err(Error::Config(format!(
                "format_version is {version}, and this tchpress reads 1"
            )));
        }
        let table: Self = typed(json, "")?;
        let is_sound = table.files.values().chain([&table.speedup]).all(|speedup| *speedup > 0.0)
            && table
                .layers
                .values()
                .all(|time| time.milliseconds >= 0.0 && (0.0..=1.0).contains(&time.fixed_share))
            && table.layers.values().any(|time| time.milliseconds > 0.0);
        is_sound
            .then_some(table)
            .ok_or_else(|| Error::Config("a time or a share is out of range".to_owned()))
    }
}

impl Costs {
    pub fn new(table: CostTable, path: Option<PathBuf>) -> Self {
        Self { table, path }
    }

    /// The speed-up of the file with this `key`. If it is not known, `time` measures it, unless the
    /// table is of another machine.
    pub fn speedup(
        &mut self,
        key: String,
        time: impl FnOnce() -> Result<f64>,
    ) -> Result<Option<f64>> {
        if !self.table.files.contains_key(&key) && self.is_of_this_machine() {
            self.table.files.insert(key.clone(), time()?);
            self.save()?;
        }
        Ok(self.table.files.get(&key).copied())
    }

    pub fn is_of_this_machine(&self) -> bool {
        self.table.machine == Machine::this()
    }

    pub fn save(&self) -> Result<()> {
        let text = versioned_json(&self.table) + "\n";
        self.path.iter().try_for_each(|path| write_atomically(path, text.as_bytes()))
    }
}
