//! The stack as a whole, through its public interfaces.

mod atomics;
mod auditing;
mod busy;
mod captures;
mod errors;
mod faults;
mod field_reports;
mod foreign_code;
mod framing;
mod hardware;
mod layers;
mod ledger;
mod lingering;
mod loans;
mod memory;
mod operations;
mod queues;
mod raw_memory;
mod setup;
mod speed_rules;
mod stalls;
mod stream;
mod strict_rules;
mod teardown;
mod turns;
mod waiting;
