//! Links: the byte streams under queue pairs.

pub(crate) mod carrier;
mod heartbeat;
pub(crate) mod linger;
pub(crate) mod tap;
mod tcp;
