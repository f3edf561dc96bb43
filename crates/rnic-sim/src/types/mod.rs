//! Plain values that every layer uses: limits, ids, errors and what is known of a connection.

pub(crate) mod error;
pub(crate) mod id;
pub(crate) mod info;
pub(crate) mod limits;
