//! Summaries as terminal text, JSON, HTML, DOT, CSV and SVG.

mod charts;
mod dot;
mod files;
mod html;
mod layout;
mod measurements;
mod plan;
mod search;
mod summary;
mod sweep;
mod text;
mod usage;
mod verdict;

pub(crate) use files::ReportFormat;
pub(crate) use layout::wrapped;
pub(crate) use text::printable;
