//! What the operations of a store mean, on a table in memory that every store keeps.

use std::collections::{HashMap, VecDeque};

use ccl_core::{Error, ErrorKind, Result};

use crate::limits::{KEY, OVERHEAD, STORED, VALUE};

#[derive(Default)]
pub(crate) struct Table {
    values: HashMap<Vec<u8>, Vec<u8>>,
    /// PyTorch's queues. None is empty.
    queues: HashMap<Vec<u8>, VecDeque<Vec<u8>>>,
    bytes: usize,
    /// The keys written or deleted since the owner last emptied this list.
    pub(crate) changed: Vec<Vec<u8>>,
}

impl Table {
    pub(crate) fn get(&self, key: &[u8]) -> Option<&[u8]> {
        self.values.get(key).map(Vec::as_slice)
    }

    pub(crate) fn contains(&self, key: &[u8]) -> bool {
        self.values.contains_key(key) || self.queues.contains_key(key)
    }

    pub(crate) fn keys(&self) -> impl ExactSizeIterator<Item = &Vec<u8>> {
        self.values.keys()
    }

    /// Returns the counter at `key`, which is 0 if absent. A long value is no counter, and is not
    /// scanned.
    pub(crate) fn integer(&self, key: &[u8]) -> Option<i64> {
        let digits = Some(self.get(key).unwrap_or(b"0")).filter(|digits| digits.len() <= 64)?;
        str::from_utf8(digits).ok()?.trim().parse().ok()
    }

    pub(crate) fn set(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        let freed = self.get(key).map_or(0, |old| cost(key, old.len()));
        self.admit(key, value.len(), freed)?;
        self.values.insert(key.to_vec(), value.to_vec());
        Ok(())
    }

    pub(crate) fn append(&mut self, key: &[u8], more: &[u8]) -> Result<()> {
        let Some(old) = self.get(key).map(<[u8]>::len) else { return self.set(key, more) };
        self.admit(key, old + more.len(), cost(key, old))?;
        self.values.entry(key.to_vec()).or_default().extend(more);
        Ok(())
    }

    pub(crate) fn add(&mut self, key: &[u8], amount: i64) -> Result<i64> {
        let sum = self.integer(key).map(|old| old.wrapping_add(amount)).ok_or_else(|| {
            let key = String::from_utf8_lossy(key);
            Error::invalid(format!("cannot add to {key:?}: its value is not a decimal integer"))
        })?;
        self.set(key, sum.to_string().as_bytes())?;
        Ok(sum)
    }

    pub(crate) fn compare_set(&mut self, key: &[u8], old: &[u8], new: &[u8]) -> Result<Vec<u8>> {
        if self.get(key).unwrap_or_default() == old {
            self.set(key, new)?;
        }
        Ok(self.get(key).unwrap_or(old).to_vec())
    }

    pub(crate) fn delete(&mut self, key: &[u8]) -> bool {
        let Some((key, value)) = self.values.remove_entry(key) else { return false };
        self.bytes -= cost(&key, value.len());
        self.changed.push(key);
        true
    }

    pub(crate) fn push(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        self.admit(key, value.len(), 0)?;
        self.queues.entry(key.to_vec()).or_default().push_back(value.to_vec());
        Ok(())
    }

    pub(crate) fn pop(&mut self, key: &[u8]) -> Option<Vec<u8>> {
        let queue = self.queues.get_mut(key)?;
        let value = queue.pop_front()?;
        if queue.is_empty() {
            self.queues.remove(key);
        }
        self.bytes -= cost(key, value.len());
        Some(value)
    }

    pub(crate) fn queue_length(&self, key: &[u8]) -> usize {
        self.queues.get(key).map_or(0, VecDeque::len)
    }

    /// Accounts for a value of `length` bytes that is about to be written.
    fn admit(&mut self, key: &[u8], length: usize, freed: usize) -> Result<()> {
        KEY.check(key.len())?;
        VALUE.check(length)?;
        self.bytes = STORED.check(self.bytes - freed + cost(key, length))?;
        self.changed.push(key.to_vec());
        Ok(())
    }
}

fn cost(key: &[u8], length: usize) -> usize {
    key.len() + length + 2 * OVERHEAD
}

/// Returns the error of a wait for `keys` that has timed out.
pub(crate) fn timed_out(keys: &[&str]) -> Error {
    let what = match keys {
        [key] => format!("the key {key:?}"),
        [first, ..] => format!("{} keys, the first of them {first:?}", keys.len()),
        [] => "the store".to_owned(),
    };
    Error::new(ErrorKind::Timeout, format!("timed out waiting for {what}"))
}

/// Implements `Store` for a type with two methods: `update`, which runs a closure on its table,
/// and `watch`, which runs one until it gives a value or the deadline comes.
macro_rules! impl_store {
    ($store:ty) => {
        impl ccl_core::Store for $store {
            fn set(&self, key: &str, value: &[u8], deadline: Instant) -> Result<()> {
                self.update(deadline, |table| table.set(key.as_bytes(), value))
            }

            fn get(&self, key: &str, deadline: Instant) -> Result<Vec<u8>> {
                self.watch(deadline, |table| table.get(key.as_bytes()).map(<[u8]>::to_vec))?
                    .ok_or_else(|| $crate::table::timed_out(&[key]))
            }

            fn add(&self, key: &str, amount: i64, deadline: Instant) -> Result<i64> {
                self.update(deadline, |table| table.add(key.as_bytes(), amount))
            }

            fn compare_set(
                &self,
                key: &str,
                expected: &[u8],
                desired: &[u8],
                deadline: Instant,
            ) -> Result<Vec<u8>> {
                self.update(deadline, |table| table.compare_set(key.as_bytes(), expected, desired))
            }

            fn wait(&self, keys: &[&str], deadline: Instant) -> Result<()> {
                let mut missing = keys.to_vec();
                let done = self.watch(deadline, |table| {
                    missing.retain(|key| !table.contains(key.as_bytes()));
                    missing.is_empty().then_some(())
                })?;
                done.ok_or_else(|| $crate::table::timed_out(&missing))
            }

            fn check(&self, keys: &[&str], deadline: Instant) -> Result<bool> {
                self.update(deadline, |table| Ok(keys.iter().all(|k| table.contains(k.as_bytes()))))
            }

            fn delete(&self, key: &str, deadline: Instant) -> Result<bool> {
                self.update(deadline, |table| Ok(table.delete(key.as_bytes())))
            }
        }
    };
}
pub(crate) use impl_store;
