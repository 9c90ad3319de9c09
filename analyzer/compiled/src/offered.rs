//! The rows that Python has made of a trace, and offers so that the trace can be set aside whole.

use pyo3::prelude::*;
use pyo3::pybacked::{PyBackedBytes, PyBackedStr};

use crate::rows::{Bytes, Digest, Labelled, Link, SpanId, TraceId, from_hex};
use crate::units::{Body, Part, Piece, Pieces};

/// `offer` in `engine/units.py` makes these.
#[derive(FromPyObject)]
pub struct Offered(pub PyBackedStr, Vec<OfferedPiece>, Vec<Ids>, Vec<OfferedLabels>);

/// A span's own id, and its parent's.
type Ids = (PyBackedStr, PyBackedStr);

#[derive(FromPyObject)]
struct OfferedPiece(
    Ids,
    /// Its start, its end, its index, and whether it is a start record.
    (u64, u64, u64, bool),
    /// Its part, and its sort.
    usize,
    PyBackedBytes,
    Vec<PyBackedStr>,
    /// Its ledger's id, its delivery id and its invocation's id.
    (PyBackedStr, PyBackedStr, PyBackedStr),
    PyBackedBytes,
);

#[derive(FromPyObject)]
struct OfferedLabels(PyBackedStr, u64, u64, Vec<(PyBackedStr, PyBackedStr)>);

/// Each function gives None if an id or a hash would not come back as the same text.
impl Offered {
    pub fn trace_id(&self) -> Option<TraceId> {
        number(&self.0, 32).filter(|id| *id != 0).map(TraceId)
    }

    pub fn has_records(&self) -> bool {
        !self.1.is_empty()
    }

    pub fn add_to<'a>(&'a self, pieces: &mut Pieces<'a>) -> Option<()> {
        for OfferedPiece(ids, place, part, sort, hashes, texts, encoded) in &self.1 {
            let (first_byte, first_hash) = (pieces.sorts.len(), pieces.hashes.len());
            pieces.sorts.extend(&**sort);
            for hash in hashes {
                pieces.hashes.push(Digest(number(hash, 32)?));
            }
            let (start, end, index, pending) = *place;
            pieces.all.push(Piece {
                span_id: span_id(&ids.0).filter(|id| !id.is_none())?,
                parent_id: span_id(&ids.1)?,
                start,
                end,
                index,
                pending,
                part: Part::numbered(*part)?,
                sort: first_byte..pieces.sorts.len(),
                hashes: first_hash..pieces.hashes.len(),
                ledger_id: &texts.0,
                delivery: (&texts.1, &texts.2),
                body: Body::OfPython(Bytes(encoded)),
            });
        }
        Some(())
    }

    pub fn links(&self, trace_id: TraceId) -> Option<Vec<Link<'_>>> {
        let mut links = Vec::with_capacity(self.2.len());
        for (own, parent) in &self.2 {
            let (span_id, parent_id) = (span_id(own).filter(|id| !id.is_none())?, span_id(parent)?);
            links.push(Link { trace_id, span_id, parent_id, labelled: None });
        }
        links.sort_unstable_by_key(|link| link.span_id);
        for OfferedLabels(own, start, end, values) in &self.3 {
            let span_id = span_id(own)?;
            let values = values.iter().map(|(name, value)| (&**name, &**value)).collect();
            let labelled = Labelled { span_id, start: *start, end: *end, values };
            let place = links.binary_search_by_key(&span_id, |link| link.span_id).ok()?;
            let known = links.get_mut(place)?.labelled.get_or_insert_with(|| labelled.clone());
            (*known == labelled).then_some(())?;
        }
        Some(links)
    }
}

fn span_id(text: &str) -> Option<SpanId> {
    number(text, 16).map(|id| SpanId(id as u64))
}

/// Empty text is 0.
fn number(text: &str, digits: usize) -> Option<u128> {
    if text.is_empty() {
        return Some(0);
    }
    let is_plain = text.len() == digits && !text.bytes().any(|digit| digit.is_ascii_uppercase());
    from_hex(text.as_bytes()).filter(|number| is_plain && *number != 0)
}
