//! Whose kernel does each large matmul, convolution and attention, and how much time may go to finding out.

use std::fmt;
use std::time::{Duration, Instant};

use burnish_burn::Strategy;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::cache::Cache;
use crate::capabilities::is_limited;
use crate::discovery::Found;

const VARIABLE: &str = "BURNISH_GPU_KERNELS";
/// Timing earns one second in this many, saves up to [`SAVINGS`], and begins with half of that.
const SHARE: f64 = 10.0;
const SAVINGS: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Candidate {
    Own,
    Nvidia,
    Burn(Strategy),
}

impl fmt::Display for Candidate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Candidate::Own => f.write_str("Burnish"),
            Candidate::Nvidia => f.write_str("NVIDIA"),
            Candidate::Burn(strategy) => write!(f, "Burn {strategy}"),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Policy {
    /// The rule's choice, until the candidates have been timed.
    Timed,
    /// NVIDIA's libraries where they are in use, and otherwise our own kernel.
    Rule,
    Burn,
    Own,
}

impl Policy {
    pub fn chosen() -> Found<Policy> {
        match &*std::env::var(VARIABLE).unwrap_or_default() {
            "" | "timed" => Ok(Policy::Timed),
            "rule" => Ok(Policy::Rule),
            "burn" => Ok(Policy::Burn),
            "burnish" => Ok(Policy::Own),
            other => Err(format!("{VARIABLE} is {other:?}; it takes timed, rule, burn or burnish")),
        }
    }
}

/// A task with all that its best candidate depends on.
#[derive(Clone)]
pub struct Contest {
    pub key: u128,
    /// The rule's choice comes first.
    pub candidates: Vec<Candidate>,
}

pub struct Choices {
    pub policy: Policy,
    cache: Option<Cache>,
    known: Mutex<FxHashMap<u128, Candidate>>,
    /// The moment from which the time that is left has been earned. `None` is no limit.
    budget: Mutex<Option<Instant>>,
}

impl Choices {
    pub fn new(software: bool, cache: Option<Cache>) -> Found<Choices> {
        let is_eager = is_limited("eager-timing");
        let policy = match Policy::chosen()? {
            // A software driver takes longer to compile a candidate than any would save.
            Policy::Timed if software && !is_eager => Policy::Rule,
            policy => policy,
        };
        let budget = Mutex::new((!is_eager).then(Instant::now));
        Ok(Choices { policy, cache, known: Mutex::default(), budget })
    }

    /// That of this process or of an earlier one.
    pub fn winner(&self, contest: &Contest) -> Option<Candidate> {
        let known = self.known.lock().get(&contest.key).copied();
        known.or_else(|| {
            let (_, name) = self.cache.as_ref()?.read(contest.key)?;
            let winner = *contest.candidates.iter().find(|it| it.to_string().as_bytes() == name)?;
            self.known.lock().insert(contest.key, winner);
            Some(winner)
        })
    }

    /// With no `winner`, this process keeps the rule's choice, and another may try again.
    pub fn settle(&self, contest: &Contest, winner: Option<Candidate>) {
        self.known.lock().insert(contest.key, winner.unwrap_or(contest.candidates[0]));
        if let Some((cache, winner)) = self.cache.as_ref().zip(winner) {
            let _ = cache.write(contest.key, &(Vec::new(), winner.to_string().into_bytes()));
        }
    }

    /// Calls `f`, unless another thread is timing or the budget is spent. `f` gets a function that
    /// says whether there is still time.
    pub fn within_budget(&self, f: impl FnOnce(&dyn Fn() -> bool)) {
        let Some(mut budget) = self.budget.try_lock() else { return };
        let Some(since) = *budget else { return f(&|| true) };
        let (start, saved) = (Instant::now(), since.elapsed().div_f64(SHARE).min(SAVINGS));
        if saved >= SAVINGS / 2 {
            f(&|| start.elapsed() < saved);
            *budget = Some(start - saved.mul_f64(SHARE) + start.elapsed().mul_f64(SHARE));
        }
    }
}
