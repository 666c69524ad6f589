//! Names and numbers as text.

/// Paths, and names from model files, must not steer the terminal.
pub(crate) fn printable(text: &str) -> String {
    text.chars()
        .map(|c| if c.is_control() { c.escape_default().to_string() } else { c.to_string() })
        .collect()
}

pub(super) fn bytes(count: u64) -> String {
    scaled(count as f64, [" B", " kB", " MB", " GB"])
}

pub(super) fn count(count: i64) -> String {
    scaled(count as f64, ["", " k", " M", " G"])
}

fn scaled(value: f64, units: [&str; 4]) -> String {
    let power = (1..4).take_while(|power| value >= 1000f64.powi(*power)).count();
    let digits = if power == 0 { 0 } else { 2 };
    format!("{:.digits$}{}", value / 1000f64.powi(power as i32), units[power])
}

pub(super) fn milliseconds(value: f64) -> String {
    format!("{value:.2} ms")
}

pub(super) fn latency(median: f64, spread: f64) -> String {
    format!("{median:.2} ± {spread:.2} ms")
}

pub(super) fn percent(share: f64) -> String {
    format!("{:.1}%", share * 100.0)
}

pub(super) fn shape(sizes: &[i64]) -> String {
    sizes.iter().map(i64::to_string).collect::<Vec<_>>().join("x")
}

pub(super) fn decibels(ratio: f64) -> String {
    if ratio >= crate::metrics::EXACT_DB { "exact".to_owned() } else { format!("{ratio:.1} dB") }
}
