//! The traces stage. A trace that has only our own marks has nothing to fold, so its writes go on to
//! their next stage. One with requests or layers goes on in `units`.

use foldhash::{HashMap, HashSet};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::contract::{LOST, OWN_ERROR, SUITE_DELIVERY_PREFIX, UNKNOWN, WRITE};
use crate::layer_rows::{Layer, that_could_matter};
use crate::rows::{
    Labelled, Link, Outbox, PackedByName, PackedRecord, Record, Seal, SpanId, TraceId,
    WritesOutbox, ascii, unpack,
};
use crate::tree::Tree;
use crate::units::{Body, Part, Pieces, Router};

#[derive(Default, IntoPyObject)]
struct Sifted<'a, 'py> {
    // These five are of the traces that are handed to Python.
    records: Vec<Body<'a>>,
    client_spans: Vec<Body<'a>>,
    parents: HashMap<TraceId, HashMap<SpanId, SpanId>>,
    labelled: HashMap<TraceId, Vec<Labelled<'a>>>,
    seals: Vec<Seal<'a>>,
    /// One write of each sort among the traces that have only marks.
    examples: Vec<Record<'a>>,
    /// For the others: each plan, and how many units followed it.
    plans: Vec<(&'a Py<PyAny>, usize)>,
    invocations: PackedByName<'py>,
    keys: PackedByName<'py>,
    writes: PackedByName<'py>,
}

#[derive(Default)]
struct Trace<'a> {
    records: Vec<PackedRecord<'a>>,
    links: Vec<&'a Link<'a>>,
    seals: Vec<&'a Seal<'a>>,
    layers: Vec<&'a Layer<'a>>,
}

/// Where the traces go that Python need not see.
struct Sifter<'a, 'py> {
    router: Router<'py>,
    writes: WritesOutbox,
    /// Writes that wait for the seal of their invocation, which may have a delivery id.
    waiting: Outbox,
    examples: HashMap<SortOfWrite<'a>, Record<'a>>,
    buffer: Vec<u8>,
}

/// Python has rows of the traces that are `wanted`. With None, it wants every trace.
#[pyfunction]
#[pyo3(signature = (
    *, wanted, partitions, plan_of = None,
    records = vec![], layers = vec![], links = vec![], seals = vec![],
))]
#[expect(clippy::too_many_arguments, reason = "Python gives each by its name")]
pub fn sift_traces<'py>(
    py: Python<'py>,
    wanted: Option<HashSet<String>>,
    partitions: usize,
    plan_of: Option<Bound<'py, PyAny>>,
    records: Vec<PyBackedBytes>,
    layers: Vec<PyBackedBytes>,
    links: Vec<PyBackedBytes>,
    seals: Vec<PyBackedBytes>,
) -> PyResult<Bound<'py, PyAny>> {
    let (links, seals): (Vec<Link>, Vec<Seal>) = (unpack(&links)?, unpack(&seals)?);
    let layers: Vec<Layer> = unpack(&layers)?;
    let mut traces: HashMap<TraceId, Trace> = HashMap::default();
    for (id, record) in unpack(&records)? {
        traces.entry(id).or_default().records.push(record);
    }
    for run in links.chunk_by(|one, next| one.trace_id == next.trace_id) {
        let Some(first) = run.first() else { continue };
        traces.entry(first.trace_id).or_default().links.extend(run);
    }
    for seal in &seals {
        traces.entry(seal.trace_id).or_default().seals.push(seal);
    }
    for each in &layers {
        traces.entry(each.trace_id).or_default().layers.push(each);
    }
    let mut sifter = Sifter {
        router: Router::new(plan_of.unwrap_or_else(|| py.None().into_bound(py)), partitions),
        writes: WritesOutbox::new(partitions),
        waiting: Outbox::new(partitions),
        examples: HashMap::default(),
        buffer: Vec::new(),
    };
    let mut sifted = Sifted::default();
    for (id, trace) in traces {
        let is_wanted = wanted.as_ref().is_none_or(|ids| ids.contains(ascii(&id.hex())));
        if is_wanted || !sifter.send(id, &trace)? {
            sifted.hand_over(id, &trace);
        }
    }
    let Sifter { router, writes, waiting, examples, .. } = &sifter;
    sifted.examples = examples.values().cloned().collect();
    sifted.plans = router.followed();
    sifted.invocations =
        [("records", waiting.packed(py)), ("members", router.members.packed(py))].into();
    (sifted.keys, sifted.writes) = writes.packed(py);
    sifted.keys.insert("units", router.by_key.packed(py));
    sifted.writes.insert("units", router.by_identity.packed(py));
    sifted.writes.insert("delivered_units", router.by_delivery.packed(py));
    sifted.into_pyobject(py).map(Bound::into_any)
}

impl<'a> Sifter<'a, '_> {
    /// False if Python has to see the trace, and nothing of it has been sent.
    fn send(&mut self, id: TraceId, trace: &Trace<'a>) -> PyResult<bool> {
        let layers = that_could_matter(&trace.layers);
        let has_layers = !layers.is_empty();
        if !has_layers && trace.records.is_empty() {
            return Ok(true);
        }
        let mut links = trace.links.clone();
        links.sort_unstable_by_key(|link| link.span_id);
        if !links.is_sorted_by(|one, next| one.span_id != next.span_id || one == next) {
            return Ok(false);
        }
        let mut records = Vec::with_capacity(trace.records.len());
        for &packed in &trace.records {
            records.push((packed.unpack()?, packed));
        }
        if !has_layers {
            return self.send_marked(&records, &links);
        }
        let mut pieces = Pieces::default();
        for (record, packed) in &records {
            pieces.add_marked(record, packed.0)?;
        }
        layers.iter().for_each(|each| each.add_to(&mut pieces));
        self.router.send(id, &mut pieces, &links, &trace.seals)
    }

    fn send_marked(&mut self, records: &[Row<'a>], links: &[&Link<'a>]) -> PyResult<bool> {
        let Some(passing) = plain_writes(records) else { return Ok(false) };
        for (record, _) in records.iter().filter(|(record, _)| record.kind == WRITE) {
            self.examples.entry(sort_of(record)).or_insert_with(|| record.clone());
        }
        let tree = Tree::of(links, records.iter().map(|(x, _)| (x.span_id, x.parent_id)));
        for (record, packed) in passing {
            let (record, packed) = match &tree {
                None => (record, *packed),
                Some(tree) => {
                    let context = tree.context(record.span_id, record.start, record.end);
                    let labelled = Record { context, ..*record };
                    let packed = PackedRecord::of(&labelled, &mut self.buffer)?;
                    (&{ labelled }, packed)
                }
            };
            if record.per_invocation && record.delivery_id.is_empty() {
                self.waiting.put_in_invocation((record.invocation_id, record.trace_id), record)?;
            } else {
                self.writes.put(record, packed)?;
            }
        }
        Ok(true)
    }
}

/// A record beside its packed form.
type Row<'a> = (Record<'a>, PackedRecord<'a>);
type SortOfWrite<'a> = ([&'a str; 3], [bool; 6]);

/// All that `note_writes` in Python looks at.
fn sort_of<'a>(write: &Record<'a>) -> SortOfWrite<'a> {
    let flags = [
        write.identity.is_some(),
        write.identity_hash.is_none(),
        write.per_invocation,
        write.invocation_id.is_empty(),
        write.delivery_id.is_empty(),
        write.delivery_id.starts_with(SUITE_DELIVERY_PREFIX),
    ];
    ([write.name, write.run_id, write.status], flags)
}

impl<'a> Sifted<'a, '_> {
    fn hand_over(&mut self, id: TraceId, trace: &Trace<'a>) {
        self.records.extend(trace.records.iter().map(|packed| Body::Marked(packed.0)));
        for each in &trace.layers {
            let is_a_client = each.part == Part::ClientSpan;
            (if is_a_client { &mut self.client_spans } else { &mut self.records }).push(each.body);
        }
        for link in &trace.links {
            let parent = self.parents.entry(id).or_default().entry(link.span_id).or_default();
            *parent = link.parent_id.max(*parent);
            if let Some(labelled) = &link.labelled {
                self.labelled.entry(id).or_default().push(labelled.clone());
            }
        }
        self.seals.extend(trace.seals.iter().copied().cloned());
    }
}

/// A trace's writes, probes and approvals, each span once. None if Python has to see the trace.
fn plain_writes<'r, 'a>(records: &'r [Row<'a>]) -> Option<Vec<&'r Row<'a>>> {
    let mut records = Vec::from_iter(records);
    records.sort_unstable_by_key(|(record, _)| (record.span_id, record.pending));
    let mut writes = Vec::with_capacity(records.len());
    for copies in records.chunk_by(|(one, _), (next, _)| one.span_id == next.span_id) {
        let (&row @ (kept, _), others) = copies.split_first()?;
        // After an error, a call with other arguments may be the same write reworded.
        let is_unsure =
            kept.status == UNKNOWN || kept.observation == LOST || kept.basis == OWN_ERROR;
        let may_be_reworded = kept.kind == WRITE && is_unsure && kept.identity.is_none();
        if may_be_reworded || !others.iter().all(|(copy, _)| is_copy_of(kept, copy)) {
            return None;
        }
        writes.extend(kept.is_about_a_write().then_some(row));
    }
    Some(writes)
}

/// The same again, or the start record that the journal saved before it.
fn is_copy_of<'a>(kept: &Record<'a>, copy: &Record<'a>) -> bool {
    let place = |each: &Record<'a>| {
        let texts = [each.kind, each.name, each.run_id, each.environment];
        (texts, each.identity_hash, each.start, each.parent_id)
    };
    let has_no_other_key = copy.key_hash.is_none() || copy.key_hash == kept.key_hash;
    copy == kept
        || (copy.pending && !kept.pending && has_no_other_key && place(copy) == place(kept))
}
