//! Summaries as terminal text and as JSON.

mod json;
mod measurements;
mod plan;
mod summary;
mod text;
mod usage;
