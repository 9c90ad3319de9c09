//! What one decoded span adds to the rows and the totals, as `engine/mapping.py` has it.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use pyo3::prelude::*;

use crate::contract::{Given, Origin, READ, WRITE};
use crate::decoder::{Answers, Encoding};
use crate::document::{Document, Span, Value};
use crate::forms::{Forms, Taken};
use crate::layer_rows::Layer;
use crate::layers::{Layered, Sorts};
use crate::rows::{
    Bytes, Labelled, Link, Member, Outbox, PackedByName, PackedRecord, Record, SpanId, TraceId,
    append,
};
use crate::vocabulary::{Role, Vocabulary};

/// `Settings` in `engine/decoding.py` describes these.
#[derive(FromPyObject)]
struct Settings {
    partitions: usize,
    keeps_reads: bool,
    keeps_parents: bool,
    is_scrubbed: Py<PyAny>,
    label_text: Py<PyAny>,
    may_write: Py<PyAny>,
    has_a_rule: Py<PyAny>,
}

/// The least and the greatest of some times, leaving out those that are 0.
#[derive(Clone, Copy, Default)]
struct Extent(Option<(u64, u64)>);

impl Extent {
    fn add(&mut self, time: u64) {
        if time > 0 {
            let (least, greatest) = self.0.unwrap_or((time, time));
            self.0 = Some((least.min(time), greatest.max(time)));
        }
    }
}

/// Sequence numbers with no gap: the first, the last, and the start times of those two.
type SequenceRange = (u64, u64, u64, u64);

pub struct Mapper {
    pub vocabulary: Vocabulary,
    settings: Settings,
    label_texts: Answers<Arc<str>>,
    writing_requests: Answers<bool>,
    ruled_names: Answers<bool>,
    sorts: Sorts,
    forms: Option<Forms>,
    buffer: Vec<u8>,
    records: Outbox,
    pub layers: Outbox,
    pub links: Outbox,
    members: Outbox,
    seals: Outbox,
    /// The tool spans inside an invocation take its delivery id.
    seals_of_traces: Outbox,
    period: Extent,
    end_times: Extent,
    /// By ledger and run: each write's sequence number and start.
    ledgers: HashMap<String, HashMap<String, Vec<(u64, u64)>>>,
    operations: HashMap<String, u64>,
    writes: HashSet<String>,
}

impl Mapper {
    pub fn new(given: &Bound<PyAny>) -> PyResult<Self> {
        let settings: Settings = given.extract()?;
        Ok(Self {
            vocabulary: Vocabulary::new(given.getattr("vocabulary")?.extract()?),
            label_texts: Answers::new(),
            writing_requests: Answers::new(),
            ruled_names: Answers::new(),
            sorts: Sorts::new(given.getattr("sort_of")?.unbind()),
            forms: given.getattr("form_of")?.extract::<Option<_>>()?.map(Forms::new),
            buffer: Vec::new(),
            records: Outbox::new(settings.partitions),
            layers: Outbox::new(settings.partitions),
            links: Outbox::new(settings.partitions),
            members: Outbox::new(settings.partitions),
            seals: Outbox::new(settings.partitions),
            seals_of_traces: Outbox::new(settings.partitions),
            period: Extent::default(),
            end_times: Extent::default(),
            ledgers: HashMap::default(),
            operations: HashMap::default(),
            writes: HashSet::default(),
            settings,
        })
    }

    /// False if the span is left for Python, and nothing of it has been added.
    pub fn add(
        &mut self,
        py: Python,
        document: &Document,
        span: &Span,
        (bytes, encoding): (&[u8], Encoding),
        origin: &Origin,
    ) -> PyResult<bool> {
        if span.is_odd || span.trace_id == 0 || span.span_id == 0 {
            return Ok(false);
        }
        let (mut given, mut is_ours, mut is_well_typed) = (Given::default(), false, true);
        // By rank. Of an attribute that is given twice, the later counts.
        let (mut labels, mut has_a_sign) = (BTreeMap::new(), false);
        for (role, value) in roles_of(&self.vocabulary, document, span) {
            if let Some(field) = role.field {
                is_ours |= field.marks_ours();
                is_well_typed &= given.set(field, value, document).is_some();
            }
            if let Some(harmless) = &role.sign_unless {
                has_a_sign |= !is_among(document.text_in(value), harmless);
            }
            if let Some((rank, called)) = &role.label {
                let text = match value {
                    Value::Integer(number) => &number.to_string(),
                    Value::Text(range) => document.text(range),
                    _ => return Ok(false),
                };
                let ask =
                    || Ok(self.settings.label_text.call1(py, (text,))?.extract::<&str>(py)?.into());
                labels.insert(*rank, (called.clone(), self.label_texts.get(text.as_bytes(), ask)?));
            }
        }
        let name = document.text(&span.name);
        let mut has_a_record = is_ours;
        if has_a_sign {
            let is_plain = !(is_ours || span.failed || span.has_events);
            let Some(forms) = self.forms.as_mut().filter(|_| is_plain) else { return Ok(false) };
            let deciding = roles_of(&self.vocabulary, document, span)
                .filter(|(role, _)| role.is_name || role.sign_unless.is_some())
                .map(|(_, value)| document.text_in(value));
            let taken = match forms.open(bytes, encoding) {
                true => forms.take(py, origin, deciding, &mut self.layers)?,
                false => Taken::No,
            };
            if taken == Taken::No {
                return Ok(false);
            }
            has_a_record = taken == Taken::WithARecord;
        } else if !is_ours {
            if self.may_interest_python(py, document, span, bytes)? {
                return Ok(false);
            }
        } else if !is_well_typed {
            return Ok(false);
        } else if given.is_a_seal() {
            let Some(seal) = given.seal(span, name) else { return Ok(false) };
            self.seals.put(seal.invocation_id.as_bytes(), &seal)?;
            if self.vocabulary.has_rules && !seal.delivery_id.is_empty() {
                self.seals_of_traces.put(&seal.trace_id.hex(), &seal)?;
            }
        } else {
            let hashes = given.hashes(self.settings.is_scrubbed.bind(py))?;
            let Some(record) = given.record(span, name, origin, &hashes) else { return Ok(false) };
            if given.is_marked(&record) {
                self.add_marked(&record)?;
            } else {
                let Some(layered) = given.layered(record) else { return Ok(false) };
                let Some(sort) = self.sorts.of(py, &layered)? else { return Ok(false) };
                self.add_layered(&layered, &sort)?;
            }
        }
        if has_a_record {
            self.period.add(span.start);
            self.period.add(span.end);
        }
        self.end_times.add(span.end);
        if self.settings.keeps_parents || !labels.is_empty() || (is_ours && given.is_a_seal()) {
            self.add_link(span, &labels)?;
        }
        Ok(true)
    }

    /// For a span that is not ours: whether it could be a tool's, a request that writes, or damage.
    fn may_interest_python(
        &mut self,
        py: Python,
        document: &Document,
        span: &Span,
        bytes: &[u8],
    ) -> PyResult<bool> {
        let vocabulary = &self.vocabulary;
        if !span.has_attributes {
            // Some tools' spans are known by name alone. Python also looks for misplaced attributes.
            let marks = [&b"agentidem."[..], b"gen_ai."];
            let has_a_mark = marks.iter().any(|mark| memchr::memmem::find(bytes, mark).is_some());
            return Ok(has_a_mark || vocabulary.has_rules);
        }
        let mut has_a_rule = |name: &str| {
            let ask = || self.settings.has_a_rule.call1(py, (name,))?.extract(py);
            self.ruled_names.get(name.as_bytes(), ask)
        };
        if vocabulary.has_rules && has_a_rule(document.text(&span.name))? {
            return Ok(true);
        }
        for (role, value) in roles_of(vocabulary, document, span) {
            let text = document.text_in(value);
            if role.is_name && text.map_or(Ok(true), &mut has_a_rule)? {
                return Ok(true);
            }
            if !role.is_method || span.is_server {
                continue;
            }
            let is_harmless = is_among(text, &vocabulary.harmless_methods);
            for (_, url) in roles_of(vocabulary, document, span).filter(|(role, _)| role.is_url) {
                let Some((method, url)) = text.zip(document.text_in(url)) else { return Ok(true) };
                if is_harmless && !vocabulary.mentions_a_writing_host(url) {
                    continue;
                }
                let ask = || self.settings.may_write.call1(py, (method, url))?.extract(py);
                if self.writing_requests.get(format!("{method}\0{url}").as_bytes(), ask)? {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    fn add_marked(&mut self, record: &Record) -> PyResult<()> {
        if self.settings.keeps_reads || record.is_about_a_write() {
            let packed = PackedRecord::of(record, &mut self.buffer)?;
            self.records.put(&record.trace_id.hex(), &(record.trace_id, packed))?;
        }
        self.count(record)
    }

    fn add_layered(&mut self, layered: &Layered, sort: &[u8]) -> PyResult<()> {
        let Layered { record, request, .. } = layered;
        if request.as_ref().is_none_or(|request| request.kind != READ || request.in_operation) {
            self.buffer.clear();
            append(&mut self.buffer, layered)?;
            let row = Layer::layered(layered, Bytes(sort), Bytes(&self.buffer));
            self.layers.put(&record.trace_id.hex(), &row)?;
        }
        let Some(request) = request else { return self.count(record) };
        self.note_in_ledger(record);
        match request.index {
            None => Ok(()),
            index => self.add_member(Member { index, is_request: true, ..member_of(record) }),
        }
    }

    /// For a record that is no request.
    fn count(&mut self, record: &Record) -> PyResult<()> {
        let member = member_of(record);
        if member.is_operation && self.vocabulary.has_rules {
            with_entry(&mut self.operations, record.name, |count| *count += 1);
        }
        if record.kind == WRITE {
            if !self.writes.contains(record.name) {
                self.writes.insert(record.name.into());
            }
            self.note_in_ledger(record);
        }
        self.add_member(member)
    }

    fn add_member(&mut self, member: Member) -> PyResult<()> {
        self.members.put_in_invocation((member.invocation_id, member.trace_id), &member)
    }

    fn note_in_ledger(&mut self, write: &Record) {
        if let Some(sequence) = write.sequence.filter(|_| !write.ledger_id.is_empty()) {
            with_entry(&mut self.ledgers, write.ledger_id, |runs| {
                with_entry(runs, write.run_id, |writes| writes.push((sequence, write.start)));
            });
        }
    }

    fn add_link(
        &mut self,
        span: &Span,
        labels: &BTreeMap<usize, (String, Arc<str>)>,
    ) -> PyResult<()> {
        let (trace_id, span_id) = (TraceId(span.trace_id), SpanId(span.span_id));
        let values = labels.values().map(|(called, text)| (&**called, &**text));
        let labelled = (!labels.is_empty()).then(|| Labelled {
            span_id,
            start: span.start,
            end: span.end,
            values: values.filter(|(_, text)| !text.is_empty()).collect(),
        });
        let link = Link { trace_id, span_id, parent_id: SpanId(span.parent_id), labelled };
        self.links.put(&trace_id.hex(), &link)
    }
}

fn member_of<'a>(record: &Record<'a>) -> Member<'a> {
    Member {
        invocation_id: record.invocation_id,
        run_id: record.run_id,
        trace_id: record.trace_id,
        span_id: record.span_id,
        start: record.start,
        index: record.index,
        pending: record.pending,
        is_operation: matches!(record.kind, READ | WRITE),
        is_request: false,
    }
}

fn roles_of<'a>(
    vocabulary: &'a Vocabulary,
    document: &'a Document,
    span: &Span,
) -> impl Iterator<Item = (&'a Role, &'a Value)> {
    let attributes = document.attributes_of(span).iter();
    attributes.filter_map(|attribute| Some((vocabulary.role(attribute.role)?, &attribute.value)))
}

fn is_among(text: Option<&str>, words: &[String]) -> bool {
    text.is_some_and(|text| words.iter().any(|word| word == text))
}

/// As `entry(key).or_default()`, without a copy of the key for each look.
fn with_entry<T: Default>(map: &mut HashMap<String, T>, key: &str, change: impl FnOnce(&mut T)) {
    match map.get_mut(key) {
        Some(value) => change(value),
        None => change(map.entry(key.into()).or_default()),
    }
}

/// All that a mapper has made.
#[derive(IntoPyObject)]
pub struct Mapped<'a, 'py> {
    traces: PackedByName<'py>,
    invocations: PackedByName<'py>,
    period: Option<(u64, u64)>,
    end_times: Option<(u64, u64)>,
    ledgers: Vec<(&'a str, &'a str, Vec<SequenceRange>)>,
    operations: &'a HashMap<String, u64>,
    writes: &'a HashSet<String>,
}

impl<'a, 'py> Mapped<'a, 'py> {
    pub fn of(mapper: &'a Mapper, py: Python<'py>) -> Self {
        let ledgers = mapper.ledgers.iter().flat_map(|(ledger, runs)| {
            runs.iter().map(move |(run, writes)| (&**ledger, &**run, ranges_of(writes.clone())))
        });
        Self {
            traces: [
                ("records", mapper.records.packed(py)),
                ("layers", mapper.layers.packed(py)),
                ("links", mapper.links.packed(py)),
                ("seals", mapper.seals_of_traces.packed(py)),
            ]
            .into(),
            invocations: [
                ("members", mapper.members.packed(py)),
                ("seals", mapper.seals.packed(py)),
            ]
            .into(),
            period: mapper.period.0,
            end_times: mapper.end_times.0,
            ledgers: ledgers.collect(),
            operations: &mapper.operations,
            writes: &mapper.writes,
        }
    }
}

fn ranges_of(mut writes: Vec<(u64, u64)>) -> Vec<SequenceRange> {
    writes.sort_unstable();
    writes.dedup_by_key(|(sequence, _)| *sequence);
    let runs = writes.chunk_by(|before, after| after.0 == before.0 + 1);
    let ends = runs.filter_map(|run| run.first().zip(run.last()));
    ends.map(|(first, last)| (first.0, last.0, first.1, last.1)).collect()
}
