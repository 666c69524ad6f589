//! Runs a graph through libtorch, with hooks and autograd.

mod executor;
mod hooks;
mod large_weights;
mod layout;
mod stopwatch;
#[cfg(test)]
mod tests;

pub(crate) use executor::{Executor, Frame};
pub(crate) use hooks::{Hooks, InsertionPoint};
pub(crate) use large_weights::call_linear;
pub(crate) use layout::prefer_channels_last;
pub(crate) use stopwatch::Stopwatch;
