//! Makes PyTorch models smaller and faster.
mod error;
mod libtorch;
