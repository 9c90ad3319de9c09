//! An identity that was written very often. Most of its attempts only add to a count, so they are
//! left out, and one that is handed to Python says how many more did just what it did.
//!
//! What that was, a new effect or none, is for `checks/effects.py` to say. All that is decided here
//! is which attempts it could not tell apart, and which ones no finding would show.

use std::cell::Cell;

use foldhash::{HashMap, HashSet};
use pyo3::prelude::*;

use crate::contract::{APPROVAL, APPROVED, FAILED, SUCCESS, WRITE};
use crate::rows::{Digest, PackedRecord, Record, SpanId, TraceId, from_hex};

#[derive(FromPyObject)]
pub struct Thinning {
    /// No list in a finding is longer.
    pub most_listed: usize,
    key_lifetime: u64,
    /// By an identity's hash and name, Python's own records of it. None if it needs every attempt.
    in_python: Py<PyAny>,
}

/// What matters of one of Python's own records: it may come between others, or share their ids.
#[derive(FromPyObject)]
struct InPython {
    run_id: String,
    environment: String,
    trace_id: String,
    span_id: String,
    start: u64,
    end: u64,
    index: Option<u64>,
    kind: String,
    status: String,
    basis: String,
    key_hash: String,
    key_lifetime: Option<u64>,
    effect_hash: String,
    replayed: bool,
    idempotent: bool,
}

impl InPython {
    fn as_record(&self) -> Option<Record<'_>> {
        Some(Record {
            run_id: &self.run_id,
            environment: &self.environment,
            trace_id: TraceId(id_of(&self.trace_id, 32)?),
            span_id: SpanId(id_of(&self.span_id, 16)?.try_into().ok()?),
            start: self.start,
            end: self.end,
            index: self.index,
            kind: &self.kind,
            status: &self.status,
            basis: &self.basis,
            key_hash: Digest(id_of(&self.key_hash, 32)?),
            key_lifetime: self.key_lifetime,
            effect_hash: Digest(id_of(&self.effect_hash, 32)?),
            replayed: self.replayed,
            idempotent: self.idempotent,
            ..Record::default()
        })
    }
}

/// None if numbers would not compare as the texts do.
fn id_of(text: &str, digits: usize) -> Option<u128> {
    let is_usual = |id: &u128| *id > 0 && format!("{id:0digits$x}") == text;
    if text.is_empty() { Some(0) } else { from_hex(text.as_bytes()).filter(is_usual) }
}

/// As little of a record as will do, since there may be millions.
struct Attempt<'a> {
    /// None for one of Python's own.
    packed: Option<PackedRecord<'a>>,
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
    service: &'a str,
    arguments: Option<&'a str>,
    has_version: bool,
    has_context: bool,
    is_shown: Cell<bool>,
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
    py: Python,
    identity: (Digest, &str),
    group: impl Iterator<Item = PackedRecord<'a>>,
    thinning: &Thinning,
) -> PyResult<Option<Vec<(Record<'a>, usize)>>> {
    let Ok(in_python) = thinning.in_python.call1(py, identity)?.extract::<Vec<InPython>>(py) else {
        return Ok(None);
    };
    // By run and environment, which are never compared with each other.
    let (mut ours, mut theirs) = (HashMap::default(), HashMap::default());
    for each in &in_python {
        let attempt = each.as_record().and_then(|record| Attempt::of(&record, None, thinning));
        let Some(attempt) = attempt else { return Ok(None) };
        theirs.entry((&*each.run_id, &*each.environment)).or_insert_with(Vec::new).push(attempt);
    }
    for packed in group {
        let record = packed.unpack()?;
        let Some(attempt) = Attempt::of(&record, Some(packed), thinning) else { return Ok(None) };
        ours.entry((record.run_id, record.environment)).or_insert_with(Vec::new).push(attempt);
    }
    let mut kept = Vec::new();
    for (place, attempts) in &ours {
        let mut ordered = Vec::from_iter(attempts);
        ordered.sort_by_cached_key(|each| each.start); // much the quicker, and leaves only ties
        ordered.sort_by_key(|each| (each.start, each.among_equals));
        mark_shown(&ordered, thinning.most_listed)?;
        let (idle, mut tries): (Vec<_>, _) =
            ordered.into_iter().partition(|each| each.made_nothing());
        let mut firsts = HashMap::default();
        for each in idle {
            each.leave_to(firsts.entry(each.outcome).or_insert(each));
        }
        tries.extend(theirs.get(place).into_iter().flatten().filter(|each| !each.made_nothing()));
        thin_runs(tries, thinning.most_listed);
        for each in attempts.iter().filter(|each| each.weight.get() > 0) {
            kept.extend(each.record()?.map(|record| (record, each.weight.get() - 1)));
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
    fn of(
        record: &Record<'a>,
        packed: Option<PackedRecord<'a>>,
        thinning: &Thinning,
    ) -> Option<Self> {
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
            service: record.service,
            arguments: record.arguments,
            has_version: !record.version.is_empty(),
            has_context: record.context.is_some(),
            is_shown: Cell::new(false),
            weight: Cell::new(1),
        })
    }

    fn record(&self) -> PyResult<Option<Record<'a>>> {
        self.packed.map(PackedRecord::unpack).transpose()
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
        if !self.is_shown.get() {
            let weight = self.weight.take();
            other.weight.set(other.weight.get() + weight);
        }
    }
}

/// Those that `finding` in Python may list or quote: the first of each outcome, the last, and each
/// that brings a new trace, service or label.
fn mark_shown(attempts: &[&Attempt], most: usize) -> PyResult<()> {
    let mut alike: HashMap<_, (usize, _)> = HashMap::default();
    let mut labels: HashMap<_, HashSet<_>> = HashMap::default();
    let mut traces = HashSet::default();
    let first_arguments = attempts.first().and_then(|first| first.arguments);
    for each in attempts {
        let flags = [each.idempotent, each.has_version, each.arguments == first_arguments];
        let (seen, last) = alike.entry((each.outcome, flags, each.service)).or_insert((0, each));
        (*seen, *last) = (*seen + 1, each);
        let mut is_shown = *seen <= most;
        is_shown |= traces.len() < most && traces.insert(each.among_equals.1);
        if each.has_context {
            for (name, value) in
                each.record()?.and_then(|record| record.context).into_iter().flatten()
            {
                let values = labels.entry((each.outcome, name)).or_default();
                is_shown |= values.len() < most && values.insert(value);
            }
        }
        each.is_shown.set(is_shown);
    }
    alike.into_values().for_each(|(_, last)| last.is_shown.set(true));
    Ok(())
}

/// Of each run of successes of one sort, keep the first, the second and the last.
fn thin_runs(mut tries: Vec<&Attempt>, most_listed: usize) {
    tries.sort_by_key(|each| (each.turn(), each.start, each.among_equals));
    let (mut sorts, mut seen) = (Sorts::among(&tries), HashMap::default());
    let mut sorted = tries.into_iter().map(|each| (sorts.next(each), each)).peekable();
    let mut run = Vec::new();
    while let Some((sort, attempt)) = sorted.next() {
        run.push(attempt);
        if sorted.peek().is_some_and(|next| next.0 == sort) {
            continue;
        }
        if let (Some(sort), [_, second, between @ .., _]) = (sort, &run[..]) {
            let seen: &mut usize = seen.entry(sort).or_default();
            // One that ends sooner may be what made the effect, or the first effect.
            for each in between.iter().filter(|x| x.start > second.turn() && x.end >= second.end) {
                *seen += 1;
                // A finding lists the earliest that made an effect, however late those come.
                if *seen > most_listed {
                    each.leave_to(second);
                }
            }
        }
        run.clear();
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
        (is_steady && attempt.outcome == Outcome::Succeeded && attempt.packed.is_some())
            .then_some(sort)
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
