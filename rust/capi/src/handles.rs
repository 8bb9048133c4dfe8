//! Handles. Each is a number in a pointer's clothes, which is looked up and never followed, so no
//! value of one can do harm. A call works on its own share of the object, so another thread may
//! free the handle meanwhile.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use burnish_core::Value;
use parking_lot::RwLock;

use crate::entry::{BN_ERROR_HANDLE, Failure, Outcome};
use crate::programs::Loaded;

/// An array on a device. It never changes.
pub struct bn_tensor;

/// A loaded `.burnish` file.
pub struct bn_program;

pub static TENSORS: Table<bn_tensor, Value> = Table::new("tensor");
pub static PROGRAMS: Table<bn_program, Arc<Loaded>> = Table::new("program");

/// All tables share it. Handles are aligned, since some languages keep tags in a pointer's low bits.
static NEXT: AtomicUsize = AtomicUsize::new(FIRST);
const FIRST: usize = 1 << 16;
const STEP: usize = 16;
const _: () = assert!(usize::BITS == 64, "with fewer bits, handles would repeat");

pub struct Table<H, T> {
    kind: &'static str,
    objects: RwLock<BTreeMap<usize, T>>,
    handle: std::marker::PhantomData<fn() -> H>,
}

impl<H, T: Clone> Table<H, T> {
    const fn new(kind: &'static str) -> Self {
        Table { kind, objects: RwLock::new(BTreeMap::new()), handle: std::marker::PhantomData }
    }

    pub fn add(&self, object: T) -> *mut H {
        let number = NEXT.fetch_add(STEP, Relaxed);
        self.objects.write().insert(number, object);
        std::ptr::without_provenance_mut(number)
    }

    pub fn get(&self, handle: *const H) -> Outcome<T> {
        self.objects.read().get(&handle.addr()).cloned().ok_or_else(|| self.unknown(handle))
    }

    pub fn remove(&self, handle: *const H) -> Outcome<T> {
        self.objects.write().remove(&handle.addr()).ok_or_else(|| self.unknown(handle))
    }

    fn unknown(&self, handle: *const H) -> Failure {
        let got = match handle.addr() {
            0 => "NULL",
            number if (FIRST..NEXT.load(Relaxed)).contains(&number) && number % STEP == 0 => {
                "one that has been freed, or is of another kind"
            }
            _ => "a pointer that is no handle",
        };
        Failure(BN_ERROR_HANDLE, format!("expected the handle of a {}, got {got}", self.kind))
    }
}
