//! Finds the config that meets a user's goal. `docs/targets.md` describes the search.
//!
//! It runs the starting config, has the algorithms measure what else they could do, and lets the
//! allocator choose. Each choice is written as a config and run, and the file corrects the estimates.

mod allocation;
mod configs;
mod costs;
mod goal;
mod menu;
mod offers;
mod profile;
mod report;
mod rounds;
mod trial;

pub(crate) use goal::{Goal, SizeTarget};

use crate::calibration::Context;
use crate::candidate::Candidate;
use crate::config::{Config, SearchMethod};
use crate::error::{Error, Result};
use crate::evaluation::timed_batch;
use crate::libtorch::device_name;
use crate::summary::SearchReport;
use configs::Configs;
use costs::{CostTable, Costs, Machine, Subject};
use menu::Menu;
use offers::Offers;
use rounds::Rounds;
use sha2::{Digest, Sha256};
use trial::{Trial, Trials};

/// `unfitted` has the user's config. The candidate that comes back is fitted, with the chosen one.
pub(crate) fn search(mut unfitted: Candidate, goal: &Goal) -> Result<(Candidate, SearchReport)> {
    let config = unfitted.settings.config.clone();
    let feed =
        unfitted.context().require_calibration("a search", "a recipe with no target")?.clone();
    let batch_size = goal.batch_size.unwrap_or(feed.batch_of(0, 1).size);
    if feed.batch_of(0, batch_size).size != batch_size {
        return Err(Error::Config(format!(
            "{} cannot run at the target batch size {batch_size}; try {}",
            unfitted.prepared.name,
            feed.batch_of(0, 1).size
        )));
    }
    unfitted.prepared.keep_original_results();
    let trials = Trials { unfitted, batch_size };

    let mut methods = config.search().cloned().unwrap_or_default().methods;
    if goal.size.is_none() {
        // These make a file smaller, and leave its kernels as they are.
        methods.retain(|method| {
            !matches!(method, SearchMethod::Bits | SearchMethod::Clusters | SearchMethod::Sparsity)
        });
    }
    let mut configs = Configs::new(&config, &methods);
    let start_config = configs.start()?;
    let subject = subject(&trials, &start_config)?;
    let stored =
        goal.costs.as_ref().map(|path| CostTable::read(path, &subject)).transpose()?.flatten();

    let start = trials.run(start_config)?;
    let mut widths: Vec<(String, u32)> = start
        .weights
        .iter()
        .filter_map(|(name, weight)| Some((name.clone(), weight.bits?)))
        .collect();
    widths.sort();
    configs.settle(start.repair.as_ref(), &widths);
    let costs = match stored {
        Some(table) => Some(Costs::new(table, goal.costs.clone())),
        None if goal.needs_timings(&config) => {
            let costs =
                Costs::new(time_layers(&trials, &configs, &start, subject)?, goal.costs.clone());
            costs.save()?;
            Some(costs)
        }
        None => None,
    };
    if let Some(Machine { processor, threads }) =
        costs.as_ref().filter(|costs| !costs.is_of_this_machine()).map(|costs| &costs.table.machine)
    {
        tracing::info!(
            "the search aims at `{processor}` with {threads} threads, and times nothing on this machine"
        );
    }

    let wants_fastest = goal.wants_fastest(&config);
    let mut rounds = Rounds::new(&trials, &configs, goal, costs, &start);
    let menu = match rounds.has_use_for_a_menu(&start, wants_fastest)? {
        true => {
            let context = Context { weighs_classes: true, ..trials.unfitted.context() };
            let graph = &trials.unfitted.graph;
            Offers {
                graph,
                context: &context,
                feed: &feed,
                configs: &configs,
                methods: &methods,
                start: &start,
            }
            .measure(rounds.cost_table())?
        }
        false => Menu::new(Vec::new(), Vec::new()),
    };
    rounds.run(&menu, start, wants_fastest)
}

/// Times the start's file and its layers, and those layers again at half their width.
fn time_layers(
    trials: &Trials,
    configs: &Configs,
    start: &Trial,
    subject: Subject,
) -> Result<CostTable> {
    let speedup = trials.speedup(&start.written, None)?;
    let [whole, halved] = trials.profile([&start.written, &trials.draft(&configs.halved()?)?])?;
    let layers = whole.lines(&halved);
    Ok(CostTable { machine: Machine::this(), subject, speedup, layers, files: Default::default() })
}

fn subject(trials: &Trials, start: &Config) -> Result<Subject> {
    let Candidate { graph, prepared, settings, .. } = &trials.unfitted;
    let layers = offers::layers(graph, &trials.unfitted.context()).into_iter();
    let shapes: String = layers
        .map(|layer| format!("{} {:?}\n", graph.node(layer.node).name, layer.shape))
        .collect();
    let feed = prepared.feeds.example()?;
    Ok(Subject {
        model: digest(&shapes),
        config: digest(&start.source()["compression"].to_string()),
        export: settings.target.name().to_owned(),
        device: device_name(trials.unfitted.export_device()),
        inputs: feed.describe(timed_batch(feed, trials.batch_size))?,
    })
}

fn digest(text: &str) -> String {
    Sha256::digest(text)[..8].iter().map(|byte| format!("{byte:02x}")).collect()
}
