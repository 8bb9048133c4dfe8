//! The one thread pool. It starts at the first parallel job, and again after `fork`.

use std::any::Any;
use std::cell::Cell;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering::*};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use crate::fork::PerProcess;
use crate::{placement, simd};

/// How long an idle worker watches for a job before it sleeps. Waking it takes longer than many
/// kernels run, and this spans the Python code between two training steps.
const SPIN: Duration = Duration::from_micros(400);
/// The same while jobs keep coming within this time, as a server's requests or a text's tokens do.
const LONG_SPIN: Duration = Duration::from_millis(2);

static COUNT: AtomicUsize = AtomicUsize::new(0);
static WORKERS: PerProcess<Workers> = PerProcess::new();

thread_local! {
    static IN_JOB: Cell<bool> = const { Cell::new(false) };
}

/// How many threads share a job, the caller included.
pub fn thread_count() -> usize {
    if COUNT.load(Relaxed) == 0 {
        let _ = COUNT.compare_exchange(0, default_count(), Relaxed, Relaxed);
    }
    COUNT.load(Relaxed)
}

/// One for each core that the process may use, within its container's quota, or as few as
/// `OMP_NUM_THREADS` says. That may be a list, whose first number is for the outermost level.
fn default_count() -> usize {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let setting = std::env::var("OMP_NUM_THREADS").unwrap_or_default();
    let asked = setting.split(',').next().and_then(|first| first.trim().parse().ok());
    asked.filter(|&count: &usize| count > 0).map_or(cores, |count| count.min(cores))
}

/// How many threads would share a job that this one posted now.
pub fn available() -> usize {
    if IN_JOB.get() { 1 } else { thread_count() }
}

pub fn set_thread_count(count: usize) {
    COUNT.store(count, Relaxed);
}

/// Ends the workers, once any job is done. The next job starts others.
pub fn stop_threads() {
    *WORKERS.lock() = Workers::default();
}

/// The `index`th of `parts` near-equal ranges that cover `0..total`.
pub fn share(total: usize, parts: usize, index: usize) -> Range<usize> {
    let start = |index: usize| total / parts * index + index.min(total % parts);
    start(index)..start(index + 1)
}

/// How many tasks to make of `items` that take `work` in all, where a simple vectorised step on
/// one element is 1. Less than two tasks' worth stays on the calling thread.
pub fn task_count(items: usize, work: usize) -> usize {
    const WORK_PER_TASK: usize = 48 << 10;
    if work < 2 * WORK_PER_TASK {
        return 1;
    }
    match available() {
        1 => 1,
        threads => (work / WORK_PER_TASK).min(items).clamp(1, 8 * threads),
    }
}

/// Lets tasks share raw pointers. The `unsafe` code that follows them keeps their writes apart.
#[derive(Clone, Copy)]
pub struct Shared<T>(T);

// SAFETY: holding a pointer is harmless; each use of one states why it does not race.
unsafe impl<T> Sync for Shared<T> {}

impl<T> Shared<T> {
    pub fn new(pointers: T) -> Self {
        Shared(pointers)
    }

    pub fn get(&self) -> &T {
        &self.0
    }
}

/// Calls `task` once for each index below `tasks`, and returns when all have finished.
pub fn for_each(tasks: usize, task: &(dyn Fn(usize) + Sync)) {
    let threads = thread_count();
    // While another thread has the pool, this one works alone: the cores are busy either way.
    let pool = if tasks > 1 && threads > 1 { WORKERS.get().try_lock().ok() } else { None };
    let Some(mut workers) = pool else { return (0..tasks).for_each(task) };
    if workers.wanted != threads {
        *workers = Workers::start(threads);
    }
    let queues = (0..threads).map(|thread| {
        let range = share(tasks, threads, thread);
        Apart(Queue { next: AtomicUsize::new(range.start), end: range.end })
    });
    let queues: SmallVec<[_; 4]> = queues.collect();
    let job = Job { task, queues: &queues, panic: Mutex::new(None) };
    workers.run(&job);
    drop(workers);
    if let Some(panic) = job.panic.into_inner().unwrap_or_else(PoisonError::into_inner) {
        resume_unwind(panic);
    }
}

/// Calls `task` with ranges that cover `0..items`: as many as [`task_count`] makes of `work`.
pub fn share_out(items: usize, work: usize, task: &(dyn Fn(Range<usize>) + Sync)) {
    let tasks = task_count(items, work);
    for_each(tasks, &|index| task(share(items, tasks, index)));
}

/// On a cache line of its own. A line takes up to 250 ns from one core to another, so the time to
/// share out a job is that of the longest chain of such moves.
#[derive(Default)]
#[repr(align(128))]
struct Apart<T>(T);

/// One thread's tasks.
struct Queue {
    next: AtomicUsize,
    end: usize,
}

impl Queue {
    /// Finding it empty leaves its line where it is.
    fn claim(&self) -> Option<usize> {
        (self.next.load(Relaxed) < self.end)
            .then(|| self.next.fetch_add(1, Relaxed))
            .filter(|&it| it < self.end)
    }
}

#[repr(align(64))]
struct Job<'a> {
    task: &'a (dyn Fn(usize) + Sync),
    queues: &'a [Apart<Queue>],
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Job<'_> {
    /// Drains this thread's own queue, then the others'. Successive kernels thus give a thread the
    /// same part of a tensor, which is still in its cache.
    fn work(&self, thread: usize) {
        let drain = || {
            for Apart(queue) in self.queues[thread..].iter().chain(&self.queues[..thread]) {
                std::iter::from_fn(|| queue.claim()).for_each(self.task);
            }
        };
        IN_JOB.set(true);
        let outcome = catch_unwind(AssertUnwindSafe(drain));
        IN_JOB.set(false);
        if let Err(panic) = outcome {
            *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(panic);
        }
    }
}

#[derive(Default)]
struct Posting {
    /// Counts the jobs posted.
    count: AtomicUsize,
    job: AtomicPtr<Job<'static>>,
    /// Where the job's queues and its task lie, so that a worker can ask for all at once.
    parts: [AtomicPtr<u8>; 2],
}

#[derive(Default)]
struct Board {
    posting: Apart<Posting>,
    /// For each thread, whether it may be reading the job.
    inside: Vec<Apart<AtomicBool>>,
    stop: AtomicBool,
    /// For each thread, whether it has gone to sleep since it was last woken.
    asleep: Vec<AtomicBool>,
    /// The core that workers were last woken from, and whether one has ever come to share it.
    waker: AtomicUsize,
    is_crowded: AtomicBool,
}

#[derive(Default)]
struct Workers {
    board: Arc<Board>,
    threads: Vec<JoinHandle<()>>,
    wanted: usize,
}

impl Workers {
    /// A worker that the system refuses to start costs only speed: the others take its tasks.
    fn start(wanted: usize) -> Workers {
        let asleep = (0..wanted).map(|_| AtomicBool::new(false)).collect();
        let inside = (0..wanted).map(|_| Apart::default()).collect();
        let board = Arc::new(Board { asleep, inside, ..Board::default() });
        let spawn = |index| {
            let board = board.clone();
            let builder = thread::Builder::new().name(format!("burnish-{index}"));
            builder.spawn(move || board.serve(index)).ok()
        };
        Workers { threads: (1..wanted).map_while(spawn).collect(), board, wanted }
    }

    fn run(&self, job: &Job) {
        let (board, posting) = (&*self.board, &self.board.posting.0);
        posting.parts[0].store(job.queues.as_ptr().cast_mut().cast(), Relaxed);
        posting.parts[1].store(std::ptr::from_ref(job.task).cast_mut().cast(), Relaxed);
        posting.job.store(std::ptr::from_ref(job).cast_mut().cast(), Release);
        posting.count.fetch_add(1, SeqCst);
        let tasks = job.queues.last().map_or(0, |queue| queue.0.end);
        for (handle, asleep) in self.threads.iter().zip(&board.asleep[1..]).take(tasks - 1) {
            let was_asleep = asleep.load(Relaxed) && asleep.swap(false, Relaxed);
            let core = was_asleep.then(placement::current_core).flatten();
            core.inspect(|&core| board.waker.store(core, Relaxed));
            match core.filter(|_| board.is_crowded.load(Relaxed)) {
                Some(core) => placement::wake_away_from(handle, core),
                None => handle.thread().unpark(),
            }
        }
        job.work(0);
        // Every task is claimed now, so nobody waits for a worker that is still waking.
        board.inside.iter().for_each(|it| simd::prefetch(std::ptr::from_ref(it).cast()));
        posting.job.store(std::ptr::null_mut(), SeqCst);
        for Apart(inside) in &board.inside {
            while !spin_until(|| !inside.load(SeqCst)) {}
        }
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.board.stop.store(true, SeqCst);
        self.board.posting.0.count.fetch_add(1, SeqCst);
        self.threads.iter().for_each(|handle| handle.thread().unpark());
        self.threads.drain(..).for_each(|handle| drop(handle.join()));
    }
}

impl Posting {
    fn prefetch(&self, thread: usize) {
        let [queues, task] = self.parts.each_ref().map(|it| it.load(Relaxed));
        simd::prefetch(self.job.load(Relaxed).cast());
        simd::prefetch(queues.wrapping_add(thread * size_of::<Apart<Queue>>()));
        // What a task refers to is mostly near it, in its caller's frame.
        (-3..4).for_each(|line| simd::prefetch(task.wrapping_offset(64 * line)));
    }
}

impl Board {
    fn serve(&self, thread: usize) {
        let (posting, inside) = (&self.posting.0, &self.inside[thread].0);
        let (mut seen, mut spin) = (0, SPIN);
        while !self.stop.load(SeqCst) {
            let idle_since = Instant::now();
            while !spin_until(|| posting.count.load(SeqCst) != seen) {
                if idle_since.elapsed() > spin {
                    self.asleep[thread].store(true, Relaxed);
                    thread::park();
                    self.asleep[thread].store(false, Relaxed);
                    if posting.count.load(Relaxed) != seen {
                        spin = if idle_since.elapsed() < LONG_SPIN { LONG_SPIN } else { SPIN };
                    }
                    if placement::current_core() == Some(self.waker.load(Relaxed)) {
                        self.is_crowded.store(true, Relaxed);
                    }
                }
            }
            seen = posting.count.load(SeqCst);
            posting.prefetch(thread);
            inside.store(true, SeqCst);
            // SAFETY: `run` withdraws the job and then waits for `inside` to be cleared, so a job that
            // is seen after setting `inside` lives until then.
            if let Some(job) = unsafe { posting.job.load(SeqCst).as_ref() } {
                job.work(thread);
            }
            inside.store(false, Release);
        }
    }
}

/// Spins for some microseconds. If that is not enough, it offers the core to other threads.
fn spin_until(done: impl Fn() -> bool) -> bool {
    for _ in 0..256 {
        if done() {
            return true;
        }
        std::hint::spin_loop();
    }
    thread::yield_now();
    false
}
