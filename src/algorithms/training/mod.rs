//! What algorithms share in training: variables, and schedules on one step counter.

mod pace;
mod schedule;
mod variables;

pub(crate) use pace::Pace;
pub(crate) use schedule::{Curve, Levels, Schedule, ScheduleKeys};
pub(crate) use variables::{Learning, Variables};

/// What is known of the training to come.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Course {
    pub steps_per_epoch: u64,
    /// The epochs that schedules have; unknown in a caller's own loop.
    pub epochs: Option<u64>,
    /// Levels will be set by accuracy, and may go down as well as up.
    pub adapts_levels: bool,
}
