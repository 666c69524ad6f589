//! Runs a graph through libtorch, with hooks and autograd.

mod executor;
mod hooks;
#[cfg(test)]
mod tests;

pub(crate) use executor::{Executor, Frame};
pub(crate) use hooks::{Hooks, InsertionPoint};
