//! From scores to one word. `docs/verdict.md` explains the thresholds.

use super::fidelity::{OutputKind, OutputScore};
use super::{Score, Unit};
use serde::{Deserialize, Serialize};
use std::fmt;

/// Scores on fewer samples say too little.
pub(crate) const MIN_SCORED_SAMPLES: usize = 8;
/// The messages of the verdict have this `tracing` target, and are printed even under `-q`.
pub(crate) const VERDICT_TARGET: &str = "tchpress::verdict";
const MAX_REASONS: usize = 3;

/// Where a figure stops being good, and where it starts being ruinous.
#[derive(Clone, Copy)]
struct Limits {
    good: f64,
    ruined: f64,
}

const CLASS_DIVERGENCE: Limits = Limits { good: 0.04, ruined: 0.4 };
const TOKEN_DIVERGENCE: Limits = Limits { good: 0.1, ruined: 0.7 };
const VALUES_DB: Limits = Limits { good: 20.0, ruined: 10.0 };
/// A backstop, in case the rows are no class scores after all.
const LIKELY_CLASSES_DB: Limits = Limits { good: 14.0, ruined: 4.0 };
const AGREEMENT_PERCENT: Limits = Limits { good: 90.0, ruined: 60.0 };
const ACCURACY_POINTS: Limits = Limits { good: 1.0, ruined: 10.0 };
const METRIC_POINTS: Limits = Limits { good: 10.0, ruined: 40.0 };
const PERPLEXITY_RATIO: Limits = Limits { good: 1.1, ruined: 2.0 };

/// How well a result keeps the original's answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Quality {
    /// Close enough to stand in for the original.
    Good,
    /// Measurably worse; whether it will do depends on the task.
    Degraded,
    /// Too far from the original to use.
    Ruined,
    /// There were no fair samples to tell by.
    Unmeasured,
}

/// How good a result is, and why.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Verdict {
    pub(crate) level: Quality,
    pub(crate) reasons: Vec<String>,
    pub(crate) blamed_layers: Vec<String>,
    /// What to try next.
    pub(crate) advice: Vec<String>,
}

/// What a verdict goes by.
pub(crate) struct Evidence<'a> {
    pub samples: usize,
    pub outputs: &'a [OutputScore],
    pub metric: Option<&'a Score>,
    pub accuracy: Option<AccuracyChange>,
}

/// Shares from 0 to 1.
#[derive(Clone, Copy)]
pub(crate) struct AccuracyChange {
    pub drop: f64,
    pub agreement: f64,
}

struct Finding {
    /// 0 at the limit of good, and 1 at that of ruin.
    severity: f64,
    text: String,
}

impl Verdict {
    /// The verdict in a word.
    pub fn level(&self) -> Quality {
        self.level
    }

    /// The findings that decided it, the gravest first.
    pub fn reasons(&self) -> &[String] {
        &self.reasons
    }

    /// The layers that do the most harm to a degraded or ruined result, the worst first.
    pub fn blamed_layers(&self) -> &[String] {
        &self.blamed_layers
    }

    pub(crate) fn of(evidence: &Evidence) -> Self {
        let mut findings: Vec<Finding> = evidence
            .outputs
            .iter()
            .flat_map(|output| output_findings(output, evidence.samples))
            .collect();
        findings.extend(evidence.metric.and_then(metric_finding));
        findings.extend(evidence.accuracy.map(|change| change.finding(evidence.samples)));
        findings.sort_by(|a, b| b.severity.total_cmp(&a.severity));
        let level = match findings.first().map(|worst| worst.severity) {
            None => return Self::unmeasured("no output could be compared with the original's"),
            Some(..=0.0) => Quality::Good,
            Some(..=1.0) => Quality::Degraded,
            Some(_) => Quality::Ruined,
        };
        let faults = findings.iter().filter(|finding| finding.severity > 0.0).count();
        let shown = findings.into_iter().take(faults.clamp(1, MAX_REASONS));
        let mut reasons: Vec<String> = shown.map(|finding| finding.text).collect();
        if faults > MAX_REASONS {
            reasons.push(format!("further figures past their limits: {}", faults - MAX_REASONS));
        }
        Self { level, reasons, blamed_layers: Vec::new(), advice: Vec::new() }
    }

    pub(crate) fn unmeasured(reason: impl Into<String>) -> Self {
        Self {
            level: Quality::Unmeasured,
            reasons: vec![reason.into()],
            blamed_layers: Vec::new(),
            advice: Vec::new(),
        }
    }

    /// For scores that may flatter: they can show that a result is bad, but not that it is good.
    pub(crate) fn doubted(mut self, doubt: String) -> Self {
        if self.level == Quality::Good {
            return Self::unmeasured(doubt);
        }
        self.reasons.push(doubt);
        self
    }

    pub(crate) fn is_bad(&self) -> bool {
        matches!(self.level, Quality::Degraded | Quality::Ruined)
    }

    /// All of it in one line.
    pub(crate) fn in_words(&self) -> String {
        let level = match self.level {
            Quality::Unmeasured => "of unmeasured quality".to_owned(),
            level => level.to_string(),
        };
        format!("the result is {level}: {}.{}", self.reasons.join("; "), self.remedies())
    }

    pub(crate) fn warning(&self) -> Option<String> {
        self.is_bad().then(|| self.in_words())
    }

    /// The layers to blame and the advice, as sentences that each start with a space.
    pub(crate) fn remedies(&self) -> String {
        let sentence = |start: &str, items: &[String], separator: &str| match items {
            [] => String::new(),
            _ => format!(" {start}: {}.", items.join(separator)),
        };
        sentence("Most to blame", &self.blamed_layers, ", ")
            + &sentence("To try next", &self.advice, "; ")
    }
}

impl fmt::Display for Quality {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Good => "good",
            Self::Degraded => "degraded",
            Self::Ruined => "ruined",
            Self::Unmeasured => "unmeasured",
        })
    }
}

impl Limits {
    /// `found` says what the figure is, and `unit` follows the limit.
    fn finding(self, figure: f64, found: String, unit: &str) -> Finding {
        let severity = (figure - self.good) / (self.ruined - self.good);
        let bound = if self.good < self.ruined { "at most" } else { "at least" };
        Finding {
            severity: if severity.is_nan() { f64::INFINITY } else { severity },
            text: format!("{found} (good is {bound} {}{unit})", self.good),
        }
    }
}

fn output_findings(output: &OutputScore, samples: usize) -> Vec<Finding> {
    let name = output.label();
    let divergence = |limits: Limits| {
        let kl = output.kl_divergence?;
        Some(limits.finding(kl, format!("`{name}` has a KL divergence of {kl:.4}"), ""))
    };
    let noise = |limits: Limits| {
        let ratio = output.centred_snr_db.or(output.snr_db)?;
        let found = match ratio >= super::EXACT_DB {
            true => format!("`{name}` has no noise"),
            false => format!("`{name}` has {ratio:.1} dB of signal to noise"),
        };
        Some(limits.finding(ratio, found, " dB"))
    };
    let agreement = |share: Option<f64>, what: &str| {
        let share = share?;
        let benefit = doubt(share * (1.0 - share), samples);
        let found = format!("`{name}` agrees with the original to {:.1}% {what}", 100.0 * share);
        Some(AGREEMENT_PERCENT.finding(100.0 * (share + benefit), found, "%"))
    };
    let mut findings = match output.judged_as {
        OutputKind::Values => vec![noise(VALUES_DB)],
        OutputKind::Classes => vec![divergence(CLASS_DIVERGENCE)],
        OutputKind::LikelyClasses => vec![
            divergence(CLASS_DIVERGENCE),
            noise(LIKELY_CLASSES_DB).filter(|finding| finding.severity > 0.0),
        ],
        OutputKind::Tokens => vec![divergence(TOKEN_DIVERGENCE)],
        OutputKind::Integers => vec![agreement(output.agreement, "in its values")],
    };
    findings.push(agreement(output.size_agreement, "in its size"));
    findings.into_iter().flatten().collect()
}

/// Top-1 and the noise have findings of their own, and a custom metric has no known scale.
fn metric_finding(metric: &Score) -> Option<Finding> {
    let name = &metric.name;
    let was = metric.reference_score?;
    match metric.unit {
        Unit::Perplexity => {
            let ratio = metric.score / was;
            let found = format!("the perplexity is {ratio:.3} times the original's");
            Some(PERPLEXITY_RATIO.finding(ratio, found, ""))
        }
        Unit::Percent if name != "top1" => {
            let drop = was - metric.score;
            Some(METRIC_POINTS.finding(drop, format!("{name} drops by {drop:.1} points"), ""))
        }
        Unit::Percent | Unit::Points | Unit::Decibels => None,
    }
}

impl AccuracyChange {
    /// Only an answer that changes can be lost or won, so those set how far chance moves the drop.
    fn finding(self, samples: usize) -> Finding {
        let sure_drop = self.drop - doubt(1.0 - self.agreement, samples);
        let found = format!("top-1 drops by {:.1} points", 100.0 * self.drop);
        ACCURACY_POINTS.finding(100.0 * sure_drop, found, " beyond chance")
    }
}

/// Two standard errors of a mean over `samples`, so that one unlucky sample decides nothing.
fn doubt(variance: f64, samples: usize) -> f64 {
    2.0 * (variance / samples.max(1) as f64).sqrt()
}

#[cfg(test)]
mod tests {
    use super::*;
    use rstest::rstest;

    fn output(judged_as: OutputKind, kl_divergence: f64, decibels: f64) -> OutputScore {
        OutputScore {
            name: "output".to_owned(),
            kl_divergence: Some(kl_divergence),
            centred_snr_db: Some(decibels),
            judged_as,
            ..OutputScore::default()
        }
    }

    fn verdict(outputs: &[OutputScore]) -> Verdict {
        Verdict::of(&Evidence { samples: 100, outputs, metric: None, accuracy: None })
    }

    #[rstest]
    #[case(OutputKind::Classes, 0.01, 5.0, Quality::Good)]
    #[case(OutputKind::Classes, 0.07, 30.0, Quality::Degraded)]
    #[case(OutputKind::Classes, 0.68, 30.0, Quality::Ruined)]
    #[case(OutputKind::Classes, f64::NAN, 30.0, Quality::Ruined)]
    #[case(OutputKind::LikelyClasses, 0.01, 17.0, Quality::Good)]
    #[case(OutputKind::LikelyClasses, 0.01, 9.0, Quality::Degraded)]
    #[case(OutputKind::Tokens, 0.07, 5.0, Quality::Good)]
    #[case(OutputKind::Values, 0.0, 20.0, Quality::Good)]
    #[case(OutputKind::Values, 0.0, 14.0, Quality::Degraded)]
    #[case(OutputKind::Values, 0.0, -4.0, Quality::Ruined)]
    fn figures_give_levels(
        #[case] kind: OutputKind,
        #[case] divergence: f64,
        #[case] decibels: f64,
        #[case] expected: Quality,
    ) {
        assert_eq!(verdict(&[output(kind, divergence, decibels)]).level, expected);
    }

    #[test]
    fn the_worst_output_decides() {
        let mut outputs = [60.0, 3.0].map(|decibels| output(OutputKind::Values, 0.0, decibels));
        outputs[1].part = Some("[:, 4:9]".to_owned());
        let Verdict { level, reasons, .. } = verdict(&outputs);
        assert_eq!(level, Quality::Ruined);
        assert_eq!(
            reasons,
            ["`output[:, 4:9]` has 3.0 dB of signal to noise (good is at least 20 dB)"]
        );
    }

    #[rstest]
    #[case(25, Quality::Good)]
    #[case(2500, Quality::Degraded)]
    fn a_drop_must_be_more_than_chance(#[case] samples: usize, #[case] expected: Quality) {
        let accuracy = Some(AccuracyChange { drop: 0.04, agreement: 0.96 });
        let evidence = Evidence { samples, outputs: &[], metric: None, accuracy };
        assert_eq!(Verdict::of(&evidence).level, expected);
    }

    #[rstest]
    #[case(40.0, Quality::Unmeasured)]
    #[case(0.0, Quality::Ruined)]
    fn doubtful_scores_can_only_condemn(#[case] decibels: f64, #[case] expected: Quality) {
        let found = verdict(&[output(OutputKind::Values, 0.0, decibels)]).doubted("few".to_owned());
        assert_eq!((found.level, found.reasons.last().unwrap().as_str()), (expected, "few"));
    }
}
