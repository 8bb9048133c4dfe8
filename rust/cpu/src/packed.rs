//! Weights that stay packed.
//!
//! A product first rearranges its right factor for the kernel. Once a buffer has been read a few
//! times with no write between, that form is kept, until the buffer is written or freed. The
//! arithmetic is the same either way, so no result depends on what has been kept.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use burnish_ir::Buffer;

use crate::block::Block;
use crate::fork::PerProcess;
use crate::memory::{self, Pooled};

/// A training step packs a weight up to twice, and an activation up to three times.
const READS_BEFORE_KEEPING: u8 = 4;
/// The most that all kept forms take. The weights of a larger model are packed for each product.
const MAX_BYTES: usize = 192 << 20;

static FORMS: PerProcess<Forms> = PerProcess::new();

#[derive(Default)]
struct Forms {
    /// By the address of their buffer's [`Reads`].
    of_buffers: BTreeMap<usize, Vec<Form>>,
    bytes: usize,
}

struct Form {
    /// Tells the rearrangement from any other.
    key: Vec<isize>,
    offset: isize,
    memory: Arc<Block>,
}

/// How often a buffer has been packed since it was last written.
#[derive(Default)]
pub struct Reads(AtomicU8);

impl Reads {
    /// Another library may write to the buffer unseen.
    const EXPOSED: u8 = u8::MAX;

    fn of(buffer: &Buffer) -> Option<&Reads> {
        (&**buffer as &dyn Any).downcast_ref::<Pooled>().map(|pooled| &pooled.reads)
    }

    fn address(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    /// Counts one, and tells whether forms are now worth keeping.
    fn count(&self) -> bool {
        let next = |count| (count < READS_BEFORE_KEEPING).then(|| count + 1);
        self.0.fetch_update(Relaxed, Relaxed, next) == Err(READS_BEFORE_KEEPING)
    }

    fn drop_forms(&self) {
        let mut forms = FORMS.lock();
        let own = forms.of_buffers.remove(&self.address()).unwrap_or_default();
        forms.bytes -= own.iter().map(|form| form.memory.size).sum::<usize>();
    }

    /// For a buffer that is about to be written or freed.
    pub fn reset(&self) {
        match self.0.load(Relaxed) {
            0 | Self::EXPOSED => return,
            READS_BEFORE_KEEPING => self.drop_forms(),
            _ => {}
        }
        self.0.store(0, Relaxed);
    }

    pub fn is_exposed(&self) -> bool {
        self.0.load(Relaxed) == Self::EXPOSED
    }

    pub fn expose(&self) {
        self.0.store(Self::EXPOSED, Relaxed);
        self.drop_forms();
    }
}

/// For a buffer that is about to be written.
pub fn forget(buffer: &Buffer) {
    Reads::of(buffer).inspect(|reads| reads.reset());
}

pub fn forget_all() {
    *FORMS.lock() = Forms::default();
}

pub fn bytes() -> usize {
    FORMS.lock().bytes
}

/// The form of `buffer`'s elements from `offset` that `key` names, if it is worth keeping. The first
/// time, `fill` makes it in `bytes` of zeroed memory.
pub fn form(
    (buffer, offset): (&Buffer, isize),
    key: &[isize],
    bytes: usize,
    fill: impl FnOnce(*mut u8),
) -> Option<Arc<Block>> {
    let reads = Reads::of(buffer).filter(|reads| reads.count())?;
    let limit = MAX_BYTES.min(usize::try_from(memory::capacity() / 16).unwrap_or(MAX_BYTES));
    let find = |forms: &Forms| {
        let own = forms.of_buffers.get(&reads.address())?;
        own.iter().find(|it| it.offset == offset && it.key == key).map(|it| it.memory.clone())
    };
    // A buffer that is read in ever new ways, such as slice by slice, is no weight.
    let has_room = |forms: &Forms| {
        let own = forms.of_buffers.get(&reads.address()).map_or(0, Vec::len);
        own < 64 && bytes <= limit - forms.bytes
    };
    match &*FORMS.lock() {
        forms if let Some(found) = find(forms) => return Some(found),
        forms => has_room(forms).then_some(())?,
    }
    let memory = Arc::new(Block::new(bytes)?);
    fill(memory.start);
    let mut forms = FORMS.lock();
    if find(&forms).is_none() && has_room(&forms) && !reads.is_exposed() {
        forms.bytes += bytes;
        let form = Form { key: key.to_vec(), offset, memory: memory.clone() };
        forms.of_buffers.entry(reads.address()).or_default().push(form);
    }
    Some(memory)
}
