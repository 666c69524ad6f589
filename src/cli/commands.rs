//! What each command does. Each returns the text for stdout.

use super::flags::{Bench, Cli, Command, Compress, Eval, Inspect, Sweep};
use super::setup::With;
use super::{Result, Terminal, paths};
use crate::export::write_atomically;
use crate::ranks::Ranks;
use crate::scratch::Scratch;
use crate::views::{printable, wrapped};
use crate::{
    Benchmark, Config, EvaluationBuilder, Model, Quality, Session, SessionBuilder, Verdict, sweep,
};
use clap::CommandFactory;
use std::path::Path;

pub fn run(command: Command, ranks: Ranks, terminal: &Terminal) -> Result<String> {
    let shares_work = match &command {
        Command::Compress(flags) => flags.work.train.is_some(),
        other => matches!(other, Command::Sweep(_)),
    };
    if ranks.count > 1 && !shares_work {
        return Err(
            "only `compress --train` and `sweep` can use several ranks; run this without mpirun"
                .into(),
        );
    }
    match command {
        Command::Sweep(flags) => sweep(&flags, ranks, terminal),
        Command::Compress(flags) => compress(&flags, ranks, terminal),
        Command::Inspect(flags) => inspect(&flags),
        Command::Eval(flags) => eval(&flags, terminal),
        Command::Bench(flags) => bench(&flags, terminal),
        Command::Config { source } => {
            Ok(Config::named(&source.to_string_lossy(), Path::new(""))?.to_json())
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "tchpress", &mut script);
            Ok(String::from_utf8(script)?)
        }
    }
}

fn compress(flags: &Compress, ranks: Ranks, terminal: &Terminal) -> Result<String> {
    let Compress { plan, work, out, targets, .. } = flags;
    crate::libtorch::keep_spare_memory();
    let config = plan.config()?;
    let config_path = targets.config_path(&config, out)?;
    if ranks.is_first() {
        let inputs =
            [&plan.config, &plan.inputs.data, &flags.val, &work.train].into_iter().flatten();
        paths::check_outputs(
            [out].into_iter().chain(&flags.report).chain(&config_path).chain(&targets.costs),
            inputs.chain([&flags.model]).chain(work.run.files()),
        )?;
    }
    let model = work.load(&flags.model)?;
    let session = work
        .add_data(
            targets.add_to(work.builder(&model, &config, terminal)),
            &plan.inputs,
            flags.val.as_ref(),
        )?
        // The system's own folder may be small, or lie in memory.
        .with(ranks.is_first().then(|| Scratch::Beside(out.clone())), SessionBuilder::scratch)
        .export(plan.export)
        .with(&flags.checkpoint, SessionBuilder::checkpoint)
        .ranks(ranks)
        .build()?;
    if !ranks.is_first() {
        return Ok(String::new());
    }
    let compressed = session.finish()?;
    if flags.strict {
        require_good(compressed.summary().verdict(), "nothing is written")?;
    }
    // The model goes last, so that a failed run never replaces an earlier one.
    flags.report.iter().try_for_each(|path| compressed.summary().save(path))?;
    let mut of_config = String::new();
    if let Some(path) = &config_path {
        write_atomically(path, format!("{:#}\n", compressed.config().source()).as_bytes())?;
        of_config = format!(
            "Wrote {}, which gives the same model with --config and no target.\n",
            shown(path)
        );
    }
    compressed.save(out)?;
    let summary = compressed.summary();
    Ok(wrapped(&format!(
        "{summary}\n\n{of_config}Wrote {}, with {}",
        shown(out),
        summary.usage(out)
    )))
}

fn require_good(verdict: &Verdict, consequence: &str) -> Result<()> {
    let cause = match verdict.level() {
        Quality::Good => return Ok(()),
        // The warning has just given the reasons.
        level if verdict.warning().is_some() => format!("the result is {level}"),
        _ => verdict.in_words(),
    };
    Err(format!("with --strict, {consequence}, as {cause}").into())
}

fn shown(path: &Path) -> String {
    printable(&path.to_string_lossy())
}

fn sweep(flags: &Sweep, ranks: Ranks, terminal: &Terminal) -> Result<String> {
    let Sweep { inputs, work, .. } = flags;
    crate::libtorch::keep_spare_memory();
    let points = sweep::read_plan(&flags.plan)?;
    let model = work.load(&flags.model)?;
    let mut identity = work.settings();
    identity["--export"] = flags.export.label().into();
    identity["--input"] = inputs.input.clone().into();
    let files = [
        ("model", Some(&flags.model)),
        ("--data", inputs.data.as_ref()),
        ("--val", Some(&flags.val)),
        ("--train", work.train.as_ref()),
        ("--tokenizer", work.run.reading.tokenizer.as_ref()),
        ("--preprocessor", work.run.reading.preprocessor.as_ref()),
    ];
    for (key, path) in files {
        identity[key] = path.map(|path| crate::data::digest(path)).transpose()?.into();
    }
    let mut prepared = None;
    let table = sweep::run(&points, &flags.out, &identity, ranks, &mut |config, checkpoints| {
        work.builder(&model, config, terminal)
            .export(flags.export)
            .scratch(Scratch::In(flags.out.clone()))
            .with(work.train.as_ref().map(|_| checkpoints), SessionBuilder::checkpoint)
            .build_next(&mut prepared, |builder| work.add_data(builder, inputs, Some(&flags.val)))?
            .finish_without_warnings()
    })?;
    Ok(wrapped(&format!("{table}\n\nThe models, tables and plot are in {}.", shown(&flags.out))))
}

fn inspect(flags: &Inspect) -> Result<String> {
    let Inspect { plan, run, .. } = flags;
    let inputs = [&plan.config, &plan.inputs.data].into_iter().flatten();
    paths::check_outputs(&flags.dot, inputs.chain([&flags.model]).chain(run.files()))?;
    let config = plan.config()?;
    let model = run.load(&flags.model)?;
    let inspection = plan
        .inputs
        .add_to(Session::builder(&model, &config), run)?
        .export(plan.export)
        .inspect()?;
    flags.dot.iter().try_for_each(|path| write_atomically(path, inspection.to_dot().as_bytes()))?;
    Ok(if flags.json { inspection.to_json() } else { wrapped(&inspection.to_string()) })
}

fn eval(flags: &Eval, terminal: &Terminal) -> Result<String> {
    let model = flags.run.load(&flags.model)?;
    let reference = flags.against.as_ref().map(|path| flags.run.load(path)).transpose()?;
    let builder = model
        .evaluate(flags.run.open(&flags.val)?)
        .on_progress(terminal.progress())
        .with(&reference, EvaluationBuilder::against)
        .with(flags.skip_padding.then_some(()), |builder, ()| builder.skip_padding())
        .with(flags.batch_size, EvaluationBuilder::batch_size)
        .with(flags.scoring.metric.clone(), EvaluationBuilder::metric)
        .with(flags.scoring.output.as_deref(), EvaluationBuilder::output);
    let evaluation = builder.run()?;
    if let Some(verdict) = evaluation.verdict().filter(|_| flags.strict) {
        require_good(verdict, "the model is refused")?;
    }
    Ok(if flags.json { evaluation.to_json() } else { wrapped(&evaluation.to_string()) })
}

fn bench(flags: &Bench, terminal: &Terminal) -> Result<String> {
    let models: Vec<Model> =
        flags.models.iter().map(|path| flags.run.load(path)).collect::<crate::Result<_>>()?;
    let mut builder = Benchmark::builder(&models).on_progress(terminal.progress());
    let mut sizes = flags.batch_size.clone();
    if let Some(example) = flags.inputs.example()? {
        sizes.extend(sizes.is_empty().then(|| example.sample_count()));
        builder = builder.data(example);
    }
    if let Some(path) = &flags.inputs.data {
        builder = builder.data(flags.run.open(path)?);
    }
    let benchmark =
        sizes.into_iter().fold(builder, |builder, size| builder.batch_size(size)).run()?;
    Ok(if flags.json { benchmark.to_json() } else { wrapped(&benchmark.to_string()) })
}
