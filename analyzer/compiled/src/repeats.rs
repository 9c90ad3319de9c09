//! An identity that was written very often. Most of its attempts only add to a count, so they are
//! left out, and one that is handed to Python says how many more did just what it did.
//!
//! What that was, a new effect or none, is for `checks/effects.py` to say. All that is decided here
//! is which attempts it could not tell apart, and which ones no finding would show.

use std::cell::Cell;
use std::hash::Hash;

use foldhash::{HashMap, HashSet};
use pyo3::prelude::*;

use crate::contract::{APPROVAL, APPROVED, FAILED, SUCCESS, WRITE};
use crate::rows::{Digest, PackedRecord, Record, SpanId, TraceId};

#[derive(FromPyObject)]
pub struct Thinning {
    /// No list in a finding is longer.
    pub most_listed: usize,
    key_lifetime: u64,
    /// Every attempt at the writes with these names is needed.
    pub but_for: HashSet<String>,
}

/// As little of a record as will do, since there may be millions.
struct Attempt<'a> {
    packed: PackedRecord<'a>,
    start: u64,
    /// With `start`, its place by `in_order` in Python.
    among_equals: (u64, TraceId, SpanId),
    end: u64,
    key: Digest,
    key_lifetime: u64,
    id: Digest,
    outcome: Outcome,
    replayed: bool,
    idempotent: bool,
    is_shown: bool,
    /// How many attempts it stands for, with itself. 0 if it is left out.
    weight: Cell<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Outcome {
    Approved,
    Failed,
    /// Python may take it as one that acted.
    PerhapsFailed,
    Unsure,
    Succeeded,
}

/// What a key or an effect id has to do with other attempts.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Tie {
    Missing,
    Fresh,
    /// For a key, also when its present lifetime began.
    Shared(Digest, u64),
}

/// Successes that are equal in this and follow each other all do what the second does.
type Sort = (Tie, Tie, bool, bool);

/// The records to hand over, each with the number that were left out for it. None if all are needed.
pub fn thinned<'a>(
    group: impl Iterator<Item = PackedRecord<'a>>,
    thinning: &Thinning,
) -> PyResult<Option<Vec<(Record<'a>, usize)>>> {
    let mut compared: HashMap<_, Vec<Attempt>> = HashMap::default();
    for packed in group {
        let record = packed.unpack()?;
        let Some(attempt) = Attempt::of(&record, packed, thinning) else { return Ok(None) };
        compared.entry((record.run_id, record.environment)).or_default().push(attempt);
    }
    let mut kept = Vec::new();
    for mut attempts in compared.into_values() {
        attempts.sort_unstable_by_key(|each| (each.start, each.among_equals));
        mark_shown(&mut attempts, thinning.most_listed)?;
        let (idle, tries): (Vec<_>, _) = attempts.iter().partition(|each| each.made_nothing());
        let mut firsts = HashMap::default();
        for each in idle {
            each.leave_to(firsts.entry(each.outcome).or_insert(each));
        }
        thin_runs(tries, thinning.most_listed);
        for each in attempts.iter().filter(|each| each.weight.get() > 0) {
            kept.push((each.packed.unpack()?, each.weight.get() - 1));
        }
    }
    Ok(Some(kept))
}

/// Whether all the other fields are empty, so that a new one is never overlooked.
macro_rules! has_only {
    ($record:ident: $($field:ident)*) => {
        *$record == Record { $($field: Clone::clone(&$record.$field),)* ..Record::default() }
    };
}

impl<'a> Attempt<'a> {
    /// None where the place of every attempt may matter, as it does beside a probe or a denial.
    fn of(record: &Record<'a>, packed: PackedRecord<'a>, thinning: &Thinning) -> Option<Self> {
        let outcome = match (record.kind, record.status, record.basis) {
            (APPROVAL, APPROVED, "") => Outcome::Approved,
            (WRITE, FAILED, "") => Outcome::Failed,
            (WRITE, FAILED, _) if record.replayed => return None,
            (WRITE, FAILED, _) => Outcome::PerhapsFailed,
            (WRITE, SUCCESS, "") => Outcome::Succeeded,
            (WRITE, ..) => Outcome::Unsure,
            _ => return None,
        };
        let is_ordinary = has_only!(record:
            trace_id span_id parent_id start end kind name status observation index invocation_id
            run_id environment process identity identity_hash ledger_id sequence file line
            delivery_id service version context key key_hash effect_id effect_hash replayed
            idempotent pending key_lifetime basis transactional fault error arguments result
        );
        is_ordinary.then(|| Self {
            packed,
            start: record.start,
            among_equals: (record.index.unwrap_or(0), record.trace_id, record.span_id),
            end: record.end,
            key: record.key_hash,
            key_lifetime: record.key_lifetime.unwrap_or(thinning.key_lifetime),
            id: record.effect_hash,
            outcome,
            replayed: record.replayed,
            idempotent: record.idempotent,
            is_shown: false,
            weight: Cell::new(1),
        })
    }

    fn made_nothing(&self) -> bool {
        matches!(self.outcome, Outcome::Approved | Outcome::Failed)
    }

    /// It may take an earlier effect that has no id for its own.
    fn seeks_an_effect(&self) -> bool {
        (self.replayed || self.idempotent) && !self.id.is_none()
    }

    /// As `turn_of` in Python.
    fn turn(&self) -> u64 {
        if self.replayed { self.start.max(self.end) } else { self.start }
    }

    fn leave_to(&self, other: &Self) {
        if !self.is_shown {
            let weight = self.weight.take();
            other.weight.set(other.weight.get() + weight);
        }
    }
}

/// Those that `finding` in Python may list or quote: the first of each outcome, the last, and each
/// that brings a new trace, service or label.
fn mark_shown(attempts: &mut [Attempt], most: usize) -> PyResult<()> {
    let (mut alike, mut last) = (HashMap::default(), HashMap::default());
    let (mut traces, mut services) = (HashSet::default(), HashSet::default());
    let mut labels: HashMap<_, HashSet<_>> = HashMap::default();
    let mut first_arguments = None;
    for each in attempts {
        let record = each.packed.unpack()?;
        let has_other_arguments =
            *first_arguments.get_or_insert(record.arguments) != record.arguments;
        each.is_shown =
            count(&mut alike, (each.outcome, each.idempotent, has_other_arguments)) <= most;
        each.is_shown |= traces.len() < most && traces.insert(record.trace_id);
        each.is_shown |= services.insert((each.outcome, record.service));
        for (name, value) in record.context.into_iter().flatten() {
            let values = labels.entry((each.outcome, name)).or_default();
            each.is_shown |= values.len() < most && values.insert(value);
        }
        last.insert((each.outcome, record.version.is_empty()), each);
    }
    last.into_values().for_each(|each| each.is_shown = true);
    Ok(())
}

/// Of each run of successes of one sort, keep the first, the second and the last.
fn thin_runs(mut tries: Vec<&Attempt>, most_listed: usize) {
    tries.sort_by_key(|each| each.turn());
    let mut sorts = Sorts::among(&tries);
    let sorted: Vec<_> = tries.into_iter().map(|each| (sorts.next(each), each)).collect();
    let mut seen = HashMap::default();
    for run in sorted.chunk_by(|one, next| one.0 == next.0) {
        let [(Some(sort), _), (_, second), between @ .., _] = run else { continue };
        // One that ends sooner may be what made the effect, or the first effect.
        let later = between.iter().filter(|(_, x)| x.start > second.turn() && x.end >= second.end);
        let seen: &mut usize = seen.entry(sort).or_default();
        for (_, each) in later {
            *seen += 1;
            // A finding lists the earliest that made an effect, however late those come.
            if *seen > most_listed {
                each.leave_to(second);
            }
        }
    }
}

struct Sorts {
    shared_keys: HashSet<Digest>,
    shared_ids: HashSet<Digest>,
    has_seekers: bool,
    /// By key: when its present lifetime began, and its length. None once that is in doubt.
    lifetimes: HashMap<Digest, Option<(u64, u64)>>,
}

impl Sorts {
    fn among(tries: &[&Attempt]) -> Self {
        Self {
            shared_keys: shared(tries.iter().map(|each| each.key)),
            shared_ids: shared(tries.iter().map(|each| each.id)),
            has_seekers: tries.iter().any(|each| each.seeks_an_effect()),
            lifetimes: HashMap::default(),
        }
    }

    /// For each attempt in its turn. None if what it does may differ from what its like did.
    fn next(&mut self, attempt: &Attempt) -> Option<Sort> {
        let key = match tie_of(attempt.key, &self.shared_keys) {
            Tie::Shared(key, _) => Tie::Shared(key, self.start_of_lifetime(attempt)?),
            other => other,
        };
        let id = tie_of(attempt.id, &self.shared_ids);
        let is_steady = match id {
            Tie::Missing => !self.has_seekers,
            Tie::Fresh => !attempt.seeks_an_effect(),
            Tie::Shared(..) => true,
        };
        let sort = (key, id, attempt.replayed, attempt.idempotent);
        (is_steady && attempt.outcome == Outcome::Succeeded).then_some(sort)
    }

    fn start_of_lifetime(&mut self, attempt: &Attempt) -> Option<u64> {
        let is_sure = attempt.outcome != Outcome::PerhapsFailed;
        let afresh = is_sure.then_some((attempt.start, attempt.key_lifetime));
        let known = self.lifetimes.entry(attempt.key).or_insert(afresh);
        if known.is_some_and(|(start, length)| attempt.start.saturating_sub(start) > length) {
            *known = afresh;
        }
        known.map(|(start, _)| start)
    }
}

fn tie_of(hash: Digest, shared: &HashSet<Digest>) -> Tie {
    match hash {
        Digest(0) => Tie::Missing,
        _ if shared.contains(&hash) => Tie::Shared(hash, 0),
        _ => Tie::Fresh,
    }
}

fn shared(hashes: impl Iterator<Item = Digest>) -> HashSet<Digest> {
    let mut hashes: Vec<_> = hashes.collect();
    hashes.sort_unstable();
    let repeated = hashes.chunk_by(Digest::eq).filter_map(|same| same.get(1));
    repeated.copied().collect()
}

/// How often the key has come, with this time.
fn count<K: Hash + Eq>(counts: &mut HashMap<K, usize>, key: K) -> usize {
    let count = counts.entry(key).or_default();
    *count += 1;
    *count
}
