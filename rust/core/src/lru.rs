//! A cache that threads share, and that drops what was used longest ago.

use std::hash::Hash;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

pub(crate) struct Lru<K, V> {
    state: Mutex<State<K, V>>,
    max_entries: usize,
    max_bytes: usize,
}

struct State<K, V> {
    entries: FxHashMap<K, Entry<V>>,
    clock: u64,
    bytes: usize,
}

struct Entry<V> {
    value: V,
    last_used: u64,
    bytes: usize,
}

impl<K: Clone + Eq + Hash, V: Clone> Lru<K, V> {
    /// It always keeps its latest entry.
    pub fn new(max_entries: usize, max_bytes: usize) -> Self {
        let state = Mutex::new(State { entries: FxHashMap::default(), clock: 0, bytes: 0 });
        Lru { state, max_entries, max_bytes }
    }

    pub fn bytes(&self) -> usize {
        self.state.lock().bytes
    }

    /// The value for `key`. If there is none, `make` gives it and its size, with no lock held.
    pub fn get_or_make<E>(
        &self,
        key: K,
        make: impl FnOnce() -> Result<(V, usize), E>,
    ) -> Result<V, E> {
        {
            let State { entries, clock, .. } = &mut *self.state.lock();
            *clock += 1;
            if let Some(entry) = entries.get_mut(&key) {
                entry.last_used = *clock;
                return Ok(entry.value.clone());
            }
        }
        let (value, bytes) = make()?;
        // These are dropped after the lock, since that may run host code.
        let mut evicted = Vec::new();
        let state = &mut *self.state.lock();
        let mut evict = |state: &mut State<K, V>, key: &K| {
            let entry = state.entries.remove(key);
            state.bytes -= entry.as_ref().map_or(0, |entry| entry.bytes);
            evicted.extend(entry);
        };
        evict(state, &key);
        while (state.entries.len() >= self.max_entries || state.bytes + bytes > self.max_bytes)
            && let Some((oldest, _)) = state.entries.iter().min_by_key(|(_, it)| it.last_used)
        {
            evict(state, &oldest.clone());
        }
        state.bytes += bytes;
        state.entries.insert(key, Entry { value: value.clone(), last_used: state.clock, bytes });
        Ok(value)
    }
}
