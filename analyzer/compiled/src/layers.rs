//! The span of a request or of a framework's hook, which may be one layer of a call.
//!
//! It is read as `dialects/contract.py` reads it. What the catalogue and the rules make of it is
//! asked of Python, once for all the spans of a *sort*: see `engine/units.py`.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use serde::{Deserialize, Serialize};

use crate::decoder::Answers;
use crate::rows::{Digest, Record, append, some_text};

#[derive(Clone, Default, PartialEq, Serialize, Deserialize, IntoPyObject)]
pub struct Layered<'a> {
    #[serde(borrow)]
    pub record: Record<'a>,
    pub more: More<'a>,
    pub request: Option<Request<'a>>,
}

/// The fields of Python's `Record` that only these spans have.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize, IntoPyObject)]
pub struct More<'a> {
    pub layer: &'a str,
    pub wraps_writes: bool,
    pub currency: &'a str,
    pub loose_hash: Digest,
    pub exact_hash: Digest,
}

/// `RequestFacts` in Python, but for its `server`, which is the host and the port.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize, IntoPyObject)]
pub struct Request<'a> {
    pub kind: &'a str,
    pub method: &'a str,
    pub path: &'a str,
    pub host: &'a str,
    pub port: Option<u64>,
    pub http_status: Option<u64>,
    pub index: Option<u64>,
    pub in_operation: bool,
    pub rule: &'a str,
    pub reply_figures: &'a str,
    pub call_hash: &'a str,
    pub upsert_ids: &'a str,
    pub service: &'a str,
    pub operation: &'a str,
    pub key_place: &'a str,
}

impl Layered<'_> {
    /// As `Record::sort`.
    fn sort(&self) -> Self {
        let More { loose_hash, exact_hash, .. } = self.more;
        Self {
            record: self.record.sort(),
            more: More {
                loose_hash: loose_hash.if_any(),
                exact_hash: exact_hash.if_any(),
                ..self.more
            },
            request: self.request.as_ref().map(|request| Request {
                path: some_text(request.path),
                index: None,
                reply_figures: some_text(request.reply_figures),
                call_hash: some_text(request.call_hash),
                upsert_ids: some_text(request.upsert_ids),
                ..*request
            }),
        }
    }
}

/// Python's name for a sort, or None if it must read such spans itself; and whether that holds only
/// for this very path.
type Answer = (Option<Arc<[u8]>>, bool);

pub struct Sorts {
    ask: Py<PyAny>,
    known: Answers<Answer>,
    known_by_path: Answers<Answer>,
    question: Vec<u8>,
}

impl Sorts {
    pub fn new(ask: Py<PyAny>) -> Self {
        Self { ask, known: Answers::new(), known_by_path: Answers::new(), question: Vec::new() }
    }

    pub fn of(&mut self, py: Python, span: &Layered) -> PyResult<Option<Arc<[u8]>>> {
        let ask = || {
            let (sort, is_by_path): (Option<PyBackedBytes>, bool) =
                self.ask.call1(py, (span.clone(),))?.extract(py)?;
            Ok((sort.map(|name| Arc::from(&*name)), is_by_path))
        };
        self.question.clear();
        append(&mut self.question, &span.sort())?;
        let (sort, is_by_path) = self.known.get(&self.question, ask)?;
        let Some(request) = span.request.as_ref().filter(|_| is_by_path) else { return Ok(sort) };
        self.question.extend(request.path.as_bytes());
        Ok(self.known_by_path.get(&self.question, ask)?.0)
    }
}
