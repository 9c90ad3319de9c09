//! The row of a request or of a layer of a call: what `units` needs of it, and its body.
//!
//! Python offers its own records for packing as such rows, so their traces can be set aside too.

use foldhash::HashSet;
use pyo3::prelude::*;
use pyo3::pybacked::{PyBackedBytes, PyBackedStr};
use serde::{Deserialize, Serialize};

use crate::document::Span;
use crate::layers::Layered;
use crate::rows::{Bytes, Digest, Labelled, Link, SpanId, TraceId, from_hex};
use crate::units::{Body, Part, Piece, Pieces};

/// A trace's id, a span's, and its parent's.
type Ids = (PyBackedStr, PyBackedStr, PyBackedStr);

/// `piece_of` in `engine/units.py` makes these.
#[derive(FromPyObject)]
pub struct GivenPiece(
    Ids,
    /// Its start, its end, its index, and whether it is a start record.
    (u64, u64, u64, bool),
    /// Its part, and whether it matters even if it is alone.
    (usize, bool),
    /// Its sort, and its hashes.
    PyBackedBytes,
    Vec<PyBackedStr>,
    /// Its ledger's id, its delivery id and its invocation's id.
    (PyBackedStr, PyBackedStr, PyBackedStr),
    /// The record.
    PyBackedBytes,
);

/// A start, an end, and the labels.
type GivenLabels = (u64, u64, Vec<(PyBackedStr, PyBackedStr)>);

#[derive(FromPyObject)]
pub struct GivenLink(Ids, Option<GivenLabels>);

#[derive(Serialize, Deserialize)]
pub struct Layer<'a> {
    pub trace_id: TraceId,
    ids: (SpanId, SpanId),
    place: (u64, u64, u64, bool),
    pub part: Part,
    matters_alone: bool,
    #[serde(borrow)]
    sort: Bytes<'a>,
    /// For a client span, the last is that of its address.
    hashes: Vec<Digest>,
    texts: (&'a str, &'a str, &'a str),
    pub body: Body<'a>,
}

// These two give None if an id or a hash would not come back as the same text.

impl GivenPiece {
    pub fn row(&self) -> Option<Layer<'_>> {
        let Self(ids, place, (part, matters_alone), sort, hashes, texts, record) = self;
        let (trace_id, span_id, parent_id) = numbers(ids)?;
        Some(Layer {
            trace_id,
            ids: (span_id, parent_id),
            place: *place,
            part: Part::numbered(*part)?,
            matters_alone: *matters_alone,
            sort: Bytes(sort),
            hashes: digests(hashes)?,
            texts: (&texts.0, &texts.1, &texts.2),
            body: Body::OfPython(Bytes(record)),
        })
    }
}

impl GivenLink {
    pub fn row(&self) -> Option<Link<'_>> {
        let (trace_id, span_id, parent_id) = numbers(&self.0)?;
        let labelled = self.1.as_ref().map(|&(start, end, ref values)| {
            let values = values.iter().map(|(name, value)| (&**name, &**value)).collect();
            Labelled { span_id, start, end, values }
        });
        Some(Link { trace_id, span_id, parent_id, labelled })
    }
}

impl<'a> Layer<'a> {
    pub fn layered(of: &Layered<'a>, sort: Bytes<'a>, packed: Bytes<'a>) -> Self {
        let Layered { record, more, request } = of;
        let hashes = [record.identity_hash, record.key_hash, record.effect_hash];
        Self {
            trace_id: record.trace_id,
            ids: (record.span_id, record.parent_id),
            place: (record.start, record.end, record.index.unwrap_or_default(), record.pending),
            part: if request.is_some() { Part::Request } else { Part::Hook },
            matters_alone: true,
            sort,
            hashes: hashes.into_iter().chain([more.loose_hash, more.exact_hash]).collect(),
            texts: (record.ledger_id, record.delivery_id, record.invocation_id),
            body: Body::Layered(packed),
        }
    }

    pub fn tool_call(
        span: &Span,
        sort: Bytes<'a>,
        hashes: &[PyBackedStr],
        call: Bytes<'a>,
    ) -> Option<Self> {
        Some(Self {
            trace_id: TraceId(span.trace_id),
            ids: (SpanId(span.span_id), SpanId(span.parent_id)),
            place: (span.start, span.end, 0, false),
            part: Part::ToolSpan,
            matters_alone: true,
            sort,
            hashes: digests(hashes)?,
            texts: Default::default(),
            body: Body::ToolCall(call),
        })
    }

    pub fn add_to(&self, pieces: &mut Pieces<'a>) {
        let (first_byte, first_hash) = (pieces.sorts.len(), pieces.hashes.len());
        pieces.sorts.extend(self.sort.0);
        pieces.hashes.extend(&self.hashes);
        let ((span_id, parent_id), (start, end, index, pending)) = (self.ids, self.place);
        pieces.all.push(Piece {
            span_id,
            parent_id,
            start,
            end,
            index,
            pending,
            part: self.part,
            sort: first_byte..pieces.sorts.len(),
            hashes: first_hash..pieces.hashes.len(),
            ledger_id: self.texts.0,
            delivery: (self.texts.1, self.texts.2),
            body: self.body,
        });
    }
}

/// One trace's, without its client spans unless `client_sends.could_matter` would keep those.
pub fn that_could_matter<'r, 'a>(layers: &[&'r Layer<'a>]) -> Vec<&'r Layer<'a>> {
    let mut addresses = HashSet::default();
    let mut of_clients = layers.iter().filter(|each| each.part == Part::ClientSpan);
    let keeps = of_clients.any(|each| each.matters_alone || !addresses.insert(each.hashes.last()));
    layers.iter().filter(|each| keeps || each.part != Part::ClientSpan).copied().collect()
}

fn digests(hashes: &[PyBackedStr]) -> Option<Vec<Digest>> {
    hashes.iter().map(|hash| number(hash, 32).map(Digest)).collect()
}

fn numbers((trace, span, parent): &Ids) -> Option<(TraceId, SpanId, SpanId)> {
    let (trace, span, parent) = (number(trace, 32)?, number(span, 16)?, number(parent, 16)?);
    (trace != 0 && span != 0).then_some((
        TraceId(trace),
        SpanId(span as u64),
        SpanId(parent as u64),
    ))
}

/// Empty text is 0.
fn number(text: &str, digits: usize) -> Option<u128> {
    if text.is_empty() {
        return Some(0);
    }
    let is_plain = text.len() == digits && !text.bytes().any(|digit| digit.is_ascii_uppercase());
    from_hex(text.as_bytes()).filter(|number| is_plain && *number != 0)
}
