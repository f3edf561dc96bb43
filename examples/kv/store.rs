//! The service itself, which knows nothing of the transport.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};

pub(crate) const MAX_VALUE: usize = 1 << 20;
/// The longest request or answer.
pub(crate) const MAX_MESSAGE: usize = 2 + u8::MAX as usize + MAX_VALUE;
const CAPACITY: usize = 1 << 30;
/// What an entry is charged beyond its key and value.
const ENTRY_COST: usize = 128;

/// On the wire: `G` or `P`, the key's length in a byte, the key, the value.
#[derive(Clone, Copy)]
pub(crate) enum Request<'a> {
    Get(&'a [u8]),
    Put(&'a [u8], &'a [u8]),
}

impl<'a> Request<'a> {
    pub(crate) fn to_bytes(self) -> Result<Vec<u8>> {
        let (kind, key, value) = match self {
            Self::Get(key) => (b'G', key, &[][..]),
            Self::Put(key, value) => (b'P', key, value),
        };
        let key_len = u8::try_from(key.len()).ok().context("a key is at most 255 bytes")?;
        ensure!(value.len() <= MAX_VALUE, "a value is at most 1 MiB");
        Ok([&[kind, key_len], key, value].concat())
    }

    fn from_bytes(bytes: &'a [u8]) -> Option<Self> {
        let (&[kind, key_len], rest) = bytes.split_first_chunk()?;
        match (kind, rest.split_at_checked(key_len.into())?) {
            (b'G', (key, [])) => Some(Self::Get(key)),
            (b'P', (key, value)) if value.len() <= MAX_VALUE => Some(Self::Put(key, value)),
            _ => None,
        }
    }
}

/// An answer is `+` and a value, or `-` and what went wrong.
pub(crate) fn read_answer(answer: &[u8]) -> Result<Vec<u8>> {
    match answer {
        [b'+', value @ ..] => Ok(value.to_vec()),
        [b'-', why @ ..] => bail!("{}", why.escape_ascii()),
        _ => bail!("the answer is malformed"),
    }
}

#[derive(Default)]
pub(crate) struct Store {
    values: HashMap<Vec<u8>, Vec<u8>>,
    used: usize,
}

impl Store {
    pub(crate) fn answer(&mut self, request: &[u8]) -> Vec<u8> {
        let outcome = match Request::from_bytes(request) {
            Some(Request::Get(key)) => self.values.get(key).map(Vec::as_slice).ok_or("no such key"),
            Some(Request::Put(key, value)) => self.put(key, value).map(|()| &[][..]),
            None => Err("the request is malformed"),
        };
        outcome.map_or_else(|why| format!("-{why}").into(), |value| [b"+", value].concat())
    }

    fn put(&mut self, key: &[u8], value: &[u8]) -> Result<(), &'static str> {
        let cost = |value: &[u8]| ENTRY_COST + key.len() + value.len();
        let used = self.used + cost(value) - self.values.get(key).map_or(0, |old| cost(old));
        if used > CAPACITY {
            return Err("the store is full: it holds 1 GiB");
        }
        self.used = used;
        self.values.insert(key.to_vec(), value.to_vec());
        Ok(())
    }
}
