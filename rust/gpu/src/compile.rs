//! Getting kernels onto the device, before any of a program runs.
//!
//! CubeCL compiles a kernel at its first launch, unless its store has it. That store is in memory,
//! and serves us as a letter box: what is on disk goes in before the launch, and what was compiled
//! is taken out after it.

use std::hash::Hash;
use std::num::NonZero;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use burnish_ir::{DeviceKind, Error, Result, error};
use cubecl_common::bytes::Bytes;
use cubecl_environment::environment;
use cubecl_environment::persistence::{self, Namespace, Origin};
use parking_lot::Mutex;
use rustc_hash::FxHashSet;

use crate::cache::{Cache, Entry};
use crate::capabilities::is_limited;
use crate::code::{Variant, VariantKey};
use crate::device::Gpu;
use crate::discovery;
use crate::launch::Call;
use crate::sources;

/// A Vulkan device that has this many kernels gives them all up. Those in use come back from disk.
const MAX_LOADED: usize = 4096;
/// For `BURNISH_GPU_LIMITS=few-kernels`.
const FEW: usize = 4;

/// Puts a compiled kernel into the store.
pub type Install = Box<dyn FnOnce() + Send>;

/// A compiler that works ahead of CubeCL's own.
pub trait Compiler: Send + Sync {
    fn version(&self) -> (i32, i32);

    fn compile(&self, variant: &Variant) -> std::result::Result<Install, String>;
}

/// Devices of one model have one store.
static STORES: Mutex<()> = Mutex::new(());

pub struct Kernels {
    loaded: Mutex<FxHashSet<VariantKey>>,
    store: Option<Namespace>,
    cache: Option<Cache>,
    compiler: Option<Box<dyn Compiler>>,
}

impl Kernels {
    pub fn new(
        store: Option<Namespace>,
        compiler: Option<Box<dyn Compiler>>,
        target: impl Hash,
    ) -> Kernels {
        // Our own compiler reads edited sources anew. CubeCL's SPIR-V is edited in its stored entry.
        let root = match sources::folder() {
            Some(folder) => compiler.is_none().then_some(folder),
            None => crate::cache::folder(),
        };
        let cache = store.as_ref().and_then(|store| Cache::new(root, (store, target)));
        Kernels { loaded: Mutex::default(), store, cache, compiler }
    }

    /// Loads each kernel that the device does not have yet.
    pub fn load<'a>(&self, gpu: &Gpu, calls: impl Iterator<Item = &'a Call> + Clone) -> Result<()> {
        let absent = || -> Vec<&Call> {
            let loaded = self.loaded.lock();
            calls.clone().filter(|call| !loaded.contains(&call.variant.key)).collect()
        };
        let mut missing = absent();
        if !missing.is_empty() && self.evict(gpu)? {
            missing = absent();
        }
        let mut seen = FxHashSet::default();
        missing.retain(|call| seen.insert(&call.variant.key));

        let find = |call: &&Call| {
            let saved = self.cache.as_ref().and_then(|cache| cache.read(&call.variant.key));
            let compiler = self.compiler.as_ref().filter(|_| saved.is_none());
            (saved, compiler.map(|compiler| compiler.compile(&call.variant)).transpose())
        };
        for (call, (saved, compiled)) in missing.iter().zip(in_parallel(&missing, find)) {
            self.load_one(gpu, call, saved, compiled.map_err(|log| refusal(gpu, &log))?)?;
            self.loaded.lock().insert(call.variant.key.clone());
        }
        Ok(())
    }

    /// Makes room if there is none, and says whether it has.
    ///
    /// CubeCL can only forget every kernel of the process at once. It never unloads one from CUDA or
    /// Metal, so there that would free nothing.
    fn evict(&self, gpu: &Gpu) -> Result<bool> {
        let most = if is_limited("few-kernels") { FEW } else { MAX_LOADED };
        let _alone = STORES.lock();
        let is_full = self.loaded.lock().len() >= most
            && discovery::gpus().all(|gpu| gpu.device.kind == DeviceKind::Vulkan);
        if is_full {
            gpu.submit(|_| {
                environment::activate(environment::active());
                discovery::gpus().for_each(|gpu| gpu.kernels.loaded.lock().clear());
                Ok(())
            })?;
        }
        Ok(is_full)
    }

    fn load_one(
        &self,
        gpu: &Gpu,
        call: &Call,
        mut saved: Option<Entry>,
        compiled: Option<Install>,
    ) -> Result<()> {
        let _alone = STORES.lock();
        let store = self.store.as_ref().map(|store| persistence::open(store.as_str()));
        let was_saved = saved.is_some();
        self.exchange(gpu, call, &mut saved)?;
        if let Some((store, (key, value))) = store.as_ref().zip(saved) {
            store.insert(&key, Bytes::from_bytes_vec(value), Origin::Local);
        }
        compiled.into_iter().for_each(|install| install());
        let outcome = gpu.launch_idle(call);
        let mut entry = None;
        if let Some(store) = store {
            store.scan(&mut |key, value| entry = Some((key.to_vec(), value.to_vec())));
            store.purge();
        }
        outcome?;

        let counter = if was_saved { &gpu.counters.from_disk } else { &gpu.counters.compiled };
        counter.add(1);
        if let Some((cache, entry)) = self.cache.as_ref().zip(entry.as_ref()).filter(|_| !was_saved)
        {
            let _ = cache.write(&call.variant.key, entry);
        }
        self.exchange(gpu, call, &mut entry)
    }

    /// Has the SPIR-V in `entry` written out or replaced, if the user has asked for that.
    #[cfg_attr(not(feature = "vulkan"), allow(unused_variables))]
    fn exchange(&self, gpu: &Gpu, call: &Call, entry: &mut Option<Entry>) -> Result<()> {
        #[cfg(feature = "vulkan")]
        if let (None, Some(folder), Some((_, value))) = (&self.compiler, sources::folder(), entry) {
            sources::exchange_spirv(&folder, &call.variant, value)
                .map_err(|log| refusal(gpu, &log))?;
        }
        Ok(())
    }
}

fn refusal(gpu: &Gpu, log: &str) -> Error {
    let remedy = match sources::folder() {
        Some(_) => "check the files in BURNISH_KERNEL_DIR, or unset it",
        None => "please report this with the output of `burnish info`",
    };
    error!(
        Device,
        "a kernel failed to compile for {}: {}; {remedy}",
        gpu.device,
        log.trim();
        device = gpu.device.to_string()
    )
}

/// `f` of each item, on as many threads as there are cores.
fn in_parallel<T: Sync, R: Send>(items: &[T], f: impl Fn(&T) -> R + Sync) -> Vec<R> {
    if items.len() <= 1 {
        return items.iter().map(f).collect();
    }
    let (next, done) = (AtomicUsize::new(0), Mutex::new(Vec::new()));
    let work = || {
        let claims = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
        for index in claims.take_while(|&index| index < items.len()) {
            let result = f(&items[index]);
            done.lock().push((index, result));
        }
    };
    let threads = std::thread::available_parallelism().map_or(1, NonZero::get).min(items.len());
    std::thread::scope(|scope| {
        // A thread that cannot be started leaves its share to the others.
        (1..threads).for_each(|_| drop(std::thread::Builder::new().spawn_scoped(scope, work)));
        work();
    });
    let mut done = done.into_inner();
    done.sort_by_key(|&(index, _)| index);
    done.into_iter().map(|(_, result)| result).collect()
}
