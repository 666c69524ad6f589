//! Makes PyTorch models smaller and faster.
mod error;
mod libtorch;
mod ops;
mod encoding;
mod graph;
mod rewrite;
mod runtime;
mod data;
mod import;
mod metrics;
mod summary;
mod algorithms;
mod testing;
mod export;
