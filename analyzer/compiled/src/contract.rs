//! A span that follows the span contract to the letter, as a record or a seal.
//!
//! `dialects/contract.py` reads all the others: those with a rare attribute, or with a value of an
//! unusual type or spelling. A function gives `None` for those.

use pyo3::prelude::*;
use serde::Serialize;
use sha2::{Digest as _, Sha256};

use crate::document::{Document, Span, Value};
use crate::layers::{Layered, More, Request};
use crate::rows::{Digest, Record, Seal, SpanId, TraceId, from_hex};

pub const READ: &str = "READ";
pub const WRITE: &str = "WRITE";
pub const REQUEST: &str = "REQUEST";
pub const PROBE: &str = "PROBE";
pub const APPROVAL: &str = "APPROVAL";
pub const SUCCESS: &str = "SUCCESS";
pub const FAILED: &str = "FAILED";
pub const UNKNOWN: &str = "UNKNOWN";
pub const APPROVED: &str = "APPROVED";
pub const LOST: &str = "LOST";
pub const OWN_ERROR: &str = "own_error";
pub const SUITE_DELIVERY_PREFIX: &str = "agentidem-suite-";

const DIGEST_LENGTH: usize = 32;
const LARGEST_COUNT: u64 = 1 << 53;
const LONGEST_SECONDS: f64 = 1e12;

/// Declares the fields of `_Attributes` in Python that are read here, by their names there.
macro_rules! fields {
    ($($name:ident: $type:ty = $read:ident,)*) => {
        #[derive(Clone, Copy)]
        #[allow(non_camel_case_types)]
        pub enum Field {
            $($name,)*
            /// So a span with an attribute that is added to the contract goes to Python.
            Unknown,
        }

        impl Field {
            pub fn named(name: &str) -> Self {
                match name {
                    $(stringify!($name) => Self::$name,)*
                    _ => Self::Unknown,
                }
            }
        }

        #[derive(Default)]
        pub struct Given<'a> {
            $($name: Option<$type>,)*
        }

        impl<'a> Given<'a> {
            pub fn set(&mut self, field: Field, value: &Value, from: &'a Document) -> Option<()> {
                match field {
                    $(Field::$name => self.$name = Some($read(value, from)?),)*
                    Field::Unknown => return None,
                }
                Some(())
            }
        }
    };
}

fields! {
    kind: &'a str = text,
    name: &'a str = text,
    status: &'a str = text,
    observation: &'a str = text,
    index: u64 = count,
    invocation_id: &'a str = text,
    delivery_id: &'a str = text,
    file: &'a str = text,
    line: u64 = count,
    identity: &'a str = text,
    identity_hash: Digest = digest,
    ledger_id: &'a str = text,
    sequence: u64 = count,
    key: &'a str = text,
    key_hash: Digest = digest,
    effect_id: &'a str = text,
    effect_hash: Digest = digest,
    operation_count: u64 = count,
    unsettled_count: u64 = count,
    request_count: u64 = count,
    run_id: &'a str = text,
    replayed: bool = flag,
    idempotent: bool = flag,
    scope: &'a str = text,
    pending: bool = flag,
    key_lifetime: u64 = microseconds,
    basis: &'a str = text,
    transactional: bool = flag,
    fault: &'a str = text,
    error: &'a str = text,
    arguments: &'a str = text,
    result: &'a str = text,
    probe_count: u64 = count,
    settled: bool = flag,
    decision: &'a str = text,
    key_sent_in: &'a str = text,
    layer: &'a str = text,
    wraps_writes: bool = flag,
    currency: &'a str = text,
    loose_hash: Digest = digest,
    matching: &'a str = text,
    request_kind: &'a str = text,
    request_index: u64 = count,
    request_rule: &'a str = text,
    request_in_operation: bool = flag,
    request_reply_figures: &'a str = text,
    request_call_hash: &'a str = text,
    request_upsert_ids: &'a str = text,
    request_service: &'a str = text,
    request_operation: &'a str = text,
    request_key_place: &'a str = text,
    request_method: &'a str = text,
    request_path: &'a str = text,
    request_host: &'a str = text,
    request_port: u64 = count,
    request_http_status: u64 = count,
}

impl Field {
    /// Whether a span that has it is one of ours, however damaged.
    pub fn marks_ours(self) -> bool {
        use Field::{decision, identity_hash, kind, operation_count, probe_count, status};
        matches!(self, kind | operation_count | probe_count | decision | status | identity_hash)
    }
}

fn text<'a>(value: &Value, from: &'a Document) -> Option<&'a str> {
    from.text_in(value)
}

fn digest(value: &Value, from: &Document) -> Option<Digest> {
    let digits = text(value, from).filter(|text| text.len() == DIGEST_LENGTH)?.as_bytes();
    let has_capitals =
        digits.iter().fold(false, |so_far, digit| so_far | digit.is_ascii_uppercase());
    from_hex(digits).filter(|number| *number != 0 && !has_capitals).map(Digest)
}

fn count(value: &Value, _: &Document) -> Option<u64> {
    let Value::Integer(number) = *value else { return None };
    u64::try_from(number).ok().filter(|number| *number <= LARGEST_COUNT)
}

fn flag(value: &Value, _: &Document) -> Option<bool> {
    let Value::Flag(flag) = *value else { return None };
    Some(flag)
}

fn microseconds(value: &Value, _: &Document) -> Option<u64> {
    let seconds = match *value {
        Value::Integer(number) => number as f64,
        Value::Real(number) => number,
        _ => return None,
    };
    (0.0..=LONGEST_SECONDS).contains(&seconds).then(|| (seconds * 1e6).round_ties_even() as u64)
}

fn one_of(text: &str, words: &[&'static str]) -> Option<&'static str> {
    words.iter().copied().find(|word| *word == text || word.eq_ignore_ascii_case(text))
}

/// Where a span comes from, as its resource says.
#[derive(FromPyObject, IntoPyObjectRef, Serialize)]
pub struct Origin {
    environment: String,
    process: String,
    service: String,
    version: String,
}

/// The hashes of the identity, the key and the effect id.
pub struct Hashes([Digest; 3]);

impl<'a> Given<'a> {
    pub fn is_a_seal(&self) -> bool {
        self.kind.is_none() && self.operation_count.is_some()
    }

    /// An emitter may give only the texts. `is_scrubbed` is Python's.
    pub fn hashes(&self, is_scrubbed: &Bound<PyAny>) -> PyResult<Hashes> {
        let hash = |text: Option<&str>, given: Option<Digest>| -> PyResult<Digest> {
            Ok(match (text, given) {
                (_, Some(hash)) => hash,
                (Some(text), None) if !is_scrubbed.call1((text,))?.is_truthy()? => {
                    let first_half = Sha256::digest(text).first_chunk().copied();
                    Digest(first_half.map_or(0, u128::from_be_bytes))
                }
                _ => Digest::default(),
            })
        };
        Ok(Hashes([
            hash(self.identity, self.identity_hash)?,
            hash(non_empty(self.key), self.key_hash)?,
            hash(non_empty(self.effect_id), self.effect_hash)?,
        ]))
    }

    pub fn seal(&self, span: &Span, span_name: &'a str) -> Option<Seal<'a>> {
        Some(Seal {
            invocation_id: non_empty(self.invocation_id)?,
            trace_id: TraceId(span.trace_id),
            span_id: SpanId(span.span_id),
            name: span_name,
            start: span.start,
            end: span.end,
            run_id: self.run_id.unwrap_or_default(),
            delivery_id: self.delivery_id.unwrap_or_default(),
            operation_count: self.operation_count?,
            unsettled_count: self.unsettled_count.unwrap_or_default(),
            outcome: match (self.error, span.failed) {
                (Some("SimulatedCrash"), _) => "crashed",
                (_, true) => "failed",
                (_, false) => "succeeded",
            },
            request_count: self.request_count.unwrap_or_default(),
        })
    }

    pub fn record(
        &self,
        span: &Span,
        span_name: &'a str,
        origin: &'a Origin,
        hashes: &Hashes,
    ) -> Option<Record<'a>> {
        let (kind, status, observation) = self.outcome()?;
        let mut record = Record {
            trace_id: TraceId(span.trace_id),
            span_id: SpanId(span.span_id),
            parent_id: SpanId(span.parent_id),
            start: span.start,
            end: span.end,
            kind,
            name: non_empty(self.name).unwrap_or(span_name),
            status,
            observation,
            index: self.index,
            invocation_id: self.invocation_id.unwrap_or_default(),
            run_id: self.run_id.unwrap_or_default(),
            environment: &origin.environment,
            process: &origin.process,
            service: &origin.service,
            version: &origin.version,
            ledger_id: self.ledger_id.unwrap_or_default(),
            sequence: self.sequence,
            file: self.file,
            line: self.line,
            delivery_id: self.delivery_id.unwrap_or_default(),
            fault: self.fault,
            error: self.error,
            arguments: self.arguments,
            result: self.result,
            basis: self.basis.unwrap_or_default(),
            transactional: self.transactional.unwrap_or_default(),
            pending: self.pending.unwrap_or_default(),
            ..Record::default()
        };
        if kind == PROBE {
            (record.count, record.settled) = (self.probe_count?, self.settled.unwrap_or_default());
        }
        if self.describes_a_write(kind) {
            self.describe_write(&mut record, hashes);
        }
        Some(record)
    }

    fn describes_a_write(&self, kind: &str) -> bool {
        kind != READ || self.identity.is_some() || self.identity_hash.is_some()
    }

    /// Whether `record` is all that it says. Otherwise there is `layered`.
    pub fn is_marked(&self, record: &Record) -> bool {
        record.kind != REQUEST && non_empty(self.layer).is_none() && self.loose_hash.is_none()
    }

    /// None unless it is a request's span, or else a hook's.
    pub fn layered(&self, mut record: Record<'a>) -> Option<Layered<'a>> {
        let mut more = More::default();
        let request = match (record.kind, non_empty(self.layer)) {
            (REQUEST, None) => Some(self.request()?),
            (READ | WRITE, Some(layer)) => {
                (more.layer, more.wraps_writes) = (layer, self.wraps_writes.unwrap_or_default());
                None
            }
            _ => return None,
        };
        record.index = record.index.filter(|_| request.is_none());
        if self.describes_a_write(record.kind) {
            more.currency = self.currency.unwrap_or_default();
            match self.loose_hash {
                Some(loose) if self.matching == Some("loose") => {
                    (record.identity_hash, more.exact_hash) = (loose, record.identity_hash);
                }
                loose => more.loose_hash = loose.unwrap_or_default(),
            }
        }
        Some(Layered { record, more, request })
    }

    fn request(&self) -> Option<Request<'a>> {
        Some(Request {
            kind: one_of(self.request_kind?, &[READ, WRITE, "MODEL"])?,
            method: self.request_method.unwrap_or_default(),
            path: self.request_path.unwrap_or_default(),
            host: self.request_host.unwrap_or_default(),
            port: self.request_port,
            http_status: self.request_http_status,
            index: self.request_index,
            in_operation: self.request_in_operation.unwrap_or_default(),
            rule: self.request_rule.unwrap_or_default(),
            reply_figures: self.request_reply_figures.unwrap_or_default(),
            call_hash: self.request_call_hash.unwrap_or_default(),
            upsert_ids: self.request_upsert_ids.unwrap_or_default(),
            service: self.request_service.unwrap_or_default(),
            operation: self.request_operation.unwrap_or_default(),
            key_place: self.request_key_place.unwrap_or_default(),
        })
    }

    /// Its kind, its status and its observation.
    fn outcome(&self) -> Option<(&'static str, &'static str, &'static str)> {
        let Some(kind) = self.kind else {
            return match self.probe_count {
                Some(_) => Some((PROBE, "", "")),
                None => Some((APPROVAL, one_of(self.decision?, &[APPROVED, "DENIED"])?, "")),
            };
        };
        let status = one_of(self.status.unwrap_or(UNKNOWN), &[SUCCESS, FAILED, UNKNOWN])?;
        let observation = match (self.observation, status) {
            (Some(given), _) => one_of(given, &["RECEIVED", FAILED, "LOST"])?,
            (None, SUCCESS) => "RECEIVED",
            (None, FAILED) => FAILED,
            (None, _) => "LOST",
        };
        Some((one_of(kind, &[READ, WRITE, "COMMIT", REQUEST])?, status, observation))
    }

    fn describe_write(&self, record: &mut Record<'a>, hashes: &Hashes) {
        [record.identity_hash, record.key_hash, record.effect_hash] = hashes.0;
        record.identity = self.identity;
        record.key = non_empty(self.key);
        record.effect_id = non_empty(self.effect_id);
        if record.key.is_some() || self.key_hash.is_some() {
            record.key_sent_in = self.key_sent_in.unwrap_or_default();
            record.key_lifetime = self.key_lifetime;
        }
        record.replayed = self.replayed.unwrap_or_default();
        record.idempotent = self.idempotent.unwrap_or_default();
        record.per_invocation = self.scope == Some("invocation");
    }
}

fn non_empty(text: Option<&str>) -> Option<&str> {
    text.filter(|text| !text.is_empty())
}
