//! Completion queues, and the three ways to wait on them.

pub(crate) mod queue;
mod reactors;
mod sleeper;
