//! The invocations stage. One that is plainly whole, or that has no id, is only counted.

use std::borrow::Cow;

use foldhash::{HashMap, HashSet};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::rows::{
    Member, PackedByName, PackedRecord, Record, Seal, SpanId, TraceId, WritesOutbox, ascii, unpack,
};

#[derive(Default, IntoPyObject)]
struct Sifted<'a, 'py> {
    /// Those that are handed to Python, by their keys.
    invocations: HashMap<Cow<'a, str>, Handed<'a>>,
    // These three count the others.
    operations: usize,
    sealed: usize,
    without_id: usize,
    keys: PackedByName<'py>,
    writes: PackedByName<'py>,
}

#[derive(IntoPyObject)]
struct Handed<'a> {
    invocation_id: &'a str,
    trace_id: TraceId,
    run_id: &'a str,
    members: Vec<HandedMember>,
    requests: Vec<HandedMember>,
    seals: Vec<Seal<'a>>,
    records: Vec<Record<'a>>,
}

/// In the order of the fields of Python's `Member`. There are too many for a dict each.
type HandedMember = (TraceId, SpanId, u64, Option<u64>, bool, bool);

#[derive(Default)]
struct Invocation<'r, 'a> {
    members: Vec<&'r Member<'a>>,
    requests: Vec<&'r Member<'a>>,
    seals: Vec<&'r Seal<'a>>,
    /// Writes that wait for the seal's delivery id.
    records: Vec<&'r Record<'a>>,
}

fn key(invocation_id: &str, trace_id: TraceId) -> Cow<'_, str> {
    if invocation_id.is_empty() {
        ascii(&trace_id.hex()).to_owned().into()
    } else {
        invocation_id.into()
    }
}

#[pyfunction]
#[pyo3(signature = (*, wanted, partitions, members = vec![], seals = vec![], records = vec![]))]
pub fn sift_invocations<'py>(
    py: Python<'py>,
    wanted: Option<HashSet<String>>,
    partitions: usize,
    members: Vec<PyBackedBytes>,
    seals: Vec<PyBackedBytes>,
    records: Vec<PyBackedBytes>,
) -> PyResult<Bound<'py, PyAny>> {
    let members: Vec<Member> = unpack(&members)?;
    let (seals, records): (Vec<Seal>, Vec<Record>) = (unpack(&seals)?, unpack(&records)?);
    let mut invocations: HashMap<Cow<str>, Invocation> = HashMap::default();
    for each in &members {
        let Invocation { members, requests, .. } =
            invocations.entry(key(each.invocation_id, each.trace_id)).or_default();
        (if each.is_request { requests } else { members }).push(each);
    }
    for each in &seals {
        invocations.entry(each.invocation_id.into()).or_default().seals.push(each);
    }
    for each in &records {
        invocations.entry(key(each.invocation_id, each.trace_id)).or_default().records.push(each);
    }
    let (mut sifted, mut writes) = (Sifted::default(), WritesOutbox::new(partitions));
    let mut buffer = Vec::new();
    for (key, mut invocation) in invocations {
        let is_wanted = wanted.as_ref().is_none_or(|keys| keys.contains(&*key));
        let Some(operations) = (!is_wanted).then(|| invocation.operations_if_plain()).flatten()
        else {
            sifted.invocations.insert(key, invocation.handed());
            continue;
        };
        sifted.operations += operations;
        *(if invocation.seals.is_empty() { &mut sifted.without_id } else { &mut sifted.sealed }) +=
            1;
        if let Some(seal) = invocation.seals.first() {
            writes.put_seal(seal)?;
        }
        for record in invocation.records {
            writes.put(record, PackedRecord::of(record, &mut buffer)?)?;
        }
    }
    (sifted.keys, sifted.writes) = writes.packed(py);
    sifted.into_pyobject(py).map(Bound::into_any)
}

impl<'a> Invocation<'_, 'a> {
    /// How many reads and writes it has. None if Python has to see it.
    fn operations_if_plain(&mut self) -> Option<usize> {
        self.members.sort_unstable_by_key(|member| (member.span_id, member.pending));
        let mut spans = Vec::with_capacity(self.members.len());
        for copies in self.members.chunk_by(|one, next| one.span_id == next.span_id) {
            let place = |each: &Member| (each.trace_id, each.start, each.index, each.is_operation);
            let (&kept, others) = copies.split_first()?;
            spans.push(others.iter().all(|copy| place(copy) == place(kept)).then_some(kept)?);
        }
        let is_plain = match self.seals.split_first() {
            None => self.members.iter().chain(&self.requests).all(|x| x.invocation_id.is_empty()),
            Some((seal, copies)) => {
                let gives_a_delivery_id = !self.records.is_empty() && !seal.delivery_id.is_empty();
                copies.iter().all(|copy| copy == seal)
                    && !gives_a_delivery_id
                    && is_whole(&mut spans, seal)
                    && has_each_request(&self.requests, seal)
            }
        };
        is_plain.then(|| spans.iter().filter(|span| span.is_operation).count())
    }

    fn handed(&self) -> Handed<'a> {
        let names = || {
            let of_members = self
                .members
                .iter()
                .chain(&self.requests)
                .map(|x| (x.invocation_id, x.trace_id, x.run_id));
            of_members.chain(self.seals.iter().map(|x| (x.invocation_id, x.trace_id, x.run_id)))
        };
        let handed =
            |x: &&Member| (x.trace_id, x.span_id, x.start, x.index, x.pending, x.is_operation);
        Handed {
            // The same of several as `Invocation.merge` takes.
            invocation_id: names().map(|each| each.0).max().unwrap_or_default(),
            trace_id: names().map(|each| each.1).min().unwrap_or_default(),
            run_id: names().map(|each| each.2).max().unwrap_or_default(),
            members: self.members.iter().map(handed).collect(),
            requests: self.requests.iter().map(handed).collect(),
            seals: self.seals.iter().copied().cloned().collect(),
            records: self.records.iter().copied().cloned().collect(),
        }
    }
}

/// Whether these spans have all finished, and are just those that the seal counts.
fn is_whole(spans: &mut [&Member], seal: &Seal) -> bool {
    spans.sort_unstable_by_key(|span| span.index);
    let has_each_index = spans.iter().zip(0..).all(|(span, index)| span.index == Some(index));
    let has_no_index = spans.iter().all(|span| span.index.is_none());
    (seal.operation_count, seal.unsettled_count) == (spans.len() as u64, 0)
        && spans.iter().all(|span| !span.pending)
        && (has_each_index || has_no_index)
}

fn has_each_request(requests: &[&Member], seal: &Seal) -> bool {
    let finished = requests.iter().filter(|request| !request.pending);
    let mut indexes: Vec<u64> = finished.filter_map(|request| request.index).collect();
    indexes.sort_unstable();
    indexes.dedup();
    indexes.partition_point(|index| *index < seal.request_count) as u64 == seal.request_count
}
