//! The stack as a whole, through its public interfaces.

mod atomics;
mod busy;
mod captures;
mod faults;
mod field_reports;
mod framing;
mod hardware;
mod ledger;
mod memory;
mod operations;
mod queues;
mod setup;
mod stream;
mod teardown;
mod waiting;
