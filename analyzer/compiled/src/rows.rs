//! The rows that travel between the stages, packed so that Python never has an object for one.
//!
//! A row that is handed to Python becomes a dict with the fields of its namesake there.

use std::collections::BTreeMap;
use std::convert::Infallible;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyBytes, PyString};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::contract::{APPROVAL, PROBE, SUITE_DELIVERY_PREFIX, WRITE};
use crate::writes::is_plain;

/// Declares an id that is a number here, and lower-case hex in Python, where 0 is empty text.
macro_rules! id {
    ($name:ident, $number:ty, $digits:literal) => {
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub $number);

        // As one run of bytes. A number or an array would be packed a byte at a time.
        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                let bytes = self.0.to_le_bytes();
                serializer.serialize_bytes(if self.is_none() { &[] } else { &bytes })
            }
        }

        impl<'a> Deserialize<'a> for $name {
            fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
                Ok(Self(match <&[u8]>::deserialize(deserializer)? {
                    [] => 0,
                    bytes => <$number>::from_le_bytes(bytes.try_into().map_err(D::Error::custom)?),
                }))
            }
        }

        impl $name {
            pub fn hex(self) -> [u8; $digits] {
                std::array::from_fn(|at| hex_digit((self.0 >> (4 * ($digits - 1 - at))) as u8))
            }

            pub fn is_none(self) -> bool {
                self.0 == 0
            }
        }

        impl<'py> IntoPyObject<'py> for $name {
            type Target = PyString;
            type Output = Bound<'py, PyString>;
            type Error = Infallible;

            fn into_pyobject(self, py: Python<'py>) -> Result<Self::Output, Infallible> {
                let digits = self.hex();
                Ok(PyString::new(py, if self.is_none() { "" } else { ascii(&digits) }))
            }
        }
    };
}
id!(TraceId, u128, 32);
id!(SpanId, u64, 16);
id!(Digest, u128, 32);

/// For the lower half of the byte.
fn hex_digit(byte: u8) -> u8 {
    let half = byte & 0xf;
    half + if half < 10 { b'0' } else { b'a' - 10 }
}

/// By byte: its value as a hex digit, or `u8::MAX`.
static NIBBLES: [u8; 256] = {
    let (mut table, mut byte) = ([u8::MAX; 256], 0);
    let mut rest: &mut [u8] = &mut table;
    while let [entry, others @ ..] = rest {
        if let Some(digit) = (byte as u8 as char).to_digit(16) {
            *entry = digit as u8;
        }
        (rest, byte) = (others, byte + 1);
    }
    table
};

pub fn from_hex(digits: &[u8]) -> Option<u128> {
    // With no branch for each digit: they are random, so it would be mispredicted.
    let (mut id, mut all_bits) = (0, 0);
    for half in digits.chunks(16) {
        let nibbles = half.iter().map(|&x| NIBBLES.get(usize::from(x)).map_or(u8::MAX, |x| *x));
        let add = |number: u64, nibble| {
            all_bits |= nibble;
            number << 4 | u64::from(nibble)
        };
        id = id << 64 | u128::from(nibbles.fold(0, add));
    }
    (all_bits < 16).then_some(id)
}

pub fn ascii(digits: &[u8]) -> &str {
    str::from_utf8(digits).unwrap_or_default()
}

pub type Labels<'a> = BTreeMap<&'a str, &'a str>;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize, IntoPyObject)]
pub struct Record<'a> {
    pub trace_id: TraceId,
    pub span_id: SpanId,
    pub parent_id: SpanId,
    #[serde(with = "postcard::fixint::le")]
    pub start: u64,
    #[serde(with = "postcard::fixint::le")]
    pub end: u64,
    pub kind: &'a str,
    pub name: &'a str,
    pub status: &'a str,
    pub observation: &'a str,
    pub index: Option<u64>,
    pub invocation_id: &'a str,
    pub run_id: &'a str,
    pub environment: &'a str,
    pub process: &'a str,
    pub identity: Option<&'a str>,
    pub identity_hash: Digest,
    pub ledger_id: &'a str,
    pub sequence: Option<u64>,
    pub file: Option<&'a str>,
    pub line: Option<u64>,
    pub delivery_id: &'a str,
    pub service: &'a str,
    pub version: &'a str,
    pub context: Option<Labels<'a>>,
    pub key: Option<&'a str>,
    pub key_hash: Digest,
    pub effect_id: Option<&'a str>,
    pub effect_hash: Digest,
    pub replayed: bool,
    pub idempotent: bool,
    pub per_invocation: bool,
    pub pending: bool,
    pub key_lifetime: Option<u64>,
    pub basis: &'a str,
    pub transactional: bool,
    pub fault: Option<&'a str>,
    pub error: Option<&'a str>,
    pub arguments: Option<&'a str>,
    pub result: Option<&'a str>,
    pub count: u64,
    pub settled: bool,
    pub key_sent_in: &'a str,
}

impl Digest {
    /// One value for all but none.
    pub fn if_any(self) -> Self {
        Self(u128::from(!self.is_none()))
    }
}

/// One text for all but the empty one.
pub fn some_text(text: &str) -> &'static str {
    if text.is_empty() { "" } else { "?" }
}

pub fn sort_of_delivery(id: &str) -> &'static str {
    if id.starts_with(SUITE_DELIVERY_PREFIX) { SUITE_DELIVERY_PREFIX } else { some_text(id) }
}

impl Record<'_> {
    /// Without what differs from call to call, as `sort_of` in `engine/units.py` has it.
    pub fn sort(&self) -> Self {
        Self {
            trace_id: TraceId(0),
            span_id: SpanId(0),
            parent_id: SpanId(0),
            start: 0,
            end: 0,
            index: None,
            process: "",
            ledger_id: "",
            sequence: None,
            context: None,
            invocation_id: some_text(self.invocation_id),
            delivery_id: sort_of_delivery(self.delivery_id),
            identity: self.identity.map(some_text),
            identity_hash: self.identity_hash.if_any(),
            key: self.key.map(some_text),
            key_hash: self.key_hash.if_any(),
            key_sent_in: some_text(self.key_sent_in),
            effect_id: self.effect_id.map(some_text),
            effect_hash: self.effect_hash.if_any(),
            arguments: self.arguments.map(some_text),
            result: self.result.map(some_text),
            ..*self
        }
    }

    pub fn is_about_a_write(&self) -> bool {
        matches!(self.kind, WRITE | PROBE | APPROVAL)
    }
}

/// Something that stays packed until it is looked at, and is passed on without being packed again.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Bytes<'a>(#[serde(serialize_with = "as_bytes")] pub &'a [u8]);

pub fn from_bytes<'a, T: Deserialize<'a>>(packed: Bytes<'a>) -> PyResult<T> {
    postcard::from_bytes(packed.0).map_err(bad_rows)
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct PackedRecord<'a>(#[serde(borrow)] pub Bytes<'a>);

impl<'a> PackedRecord<'a> {
    pub fn of(record: &Record, buffer: &'a mut Vec<u8>) -> PyResult<Self> {
        buffer.clear();
        append(buffer, record)?;
        Ok(Self(Bytes(buffer)))
    }

    pub fn unpack(self) -> PyResult<Record<'a>> {
        from_bytes(self.0)
    }
}

fn as_bytes<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_bytes(bytes)
}

/// A write, a probe or an approval, beside the hash of its identity or of its key.
#[derive(Serialize, Deserialize)]
pub struct Hashed<'a> {
    pub hash: Digest,
    pub name: &'a str,
    pub is_plain_alone: bool,
    pub record: PackedRecord<'a>,
}

/// A write beside its delivery id, and what tells apart the deliveries that have that id.
#[derive(Serialize, Deserialize)]
pub struct Delivered<'a> {
    pub delivery_id: &'a str,
    pub delivery: &'a str,
    pub record: PackedRecord<'a>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize, IntoPyObject)]
pub struct Seal<'a> {
    pub invocation_id: &'a str,
    pub trace_id: TraceId,
    pub span_id: SpanId,
    pub name: &'a str,
    #[serde(with = "postcard::fixint::le")]
    pub start: u64,
    #[serde(with = "postcard::fixint::le")]
    pub end: u64,
    pub run_id: &'a str,
    pub delivery_id: &'a str,
    pub operation_count: u64,
    pub unsettled_count: u64,
    pub outcome: &'a str,
    pub request_count: u64,
}

/// A record's place in its invocation.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Member<'a> {
    pub invocation_id: &'a str,
    pub run_id: &'a str,
    pub trace_id: TraceId,
    pub span_id: SpanId,
    #[serde(with = "postcard::fixint::le")]
    pub start: u64,
    pub index: Option<u64>,
    pub pending: bool,
    pub is_operation: bool,
    /// The seal counts these apart.
    pub is_request: bool,
}

/// A span's place in its trace, and its `user.id` and the like if it has any.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Link<'a> {
    pub trace_id: TraceId,
    pub span_id: SpanId,
    pub parent_id: SpanId,
    #[serde(borrow)]
    pub labelled: Option<Labelled<'a>>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize, IntoPyObject)]
pub struct Labelled<'a> {
    pub span_id: SpanId,
    #[serde(with = "postcard::fixint::le")]
    pub start: u64,
    #[serde(with = "postcard::fixint::le")]
    pub end: u64,
    #[serde(borrow)]
    pub values: Labels<'a>,
}

/// Of one type of row, from one task.
const USUAL_BYTES: usize = 6 << 20;

/// The rows of one type that a task makes for one stage, by partition.
pub struct Outbox {
    partitions: Vec<Vec<u8>>,
}

impl Outbox {
    pub fn new(partitions: usize) -> Self {
        Self { partitions: vec![Vec::new(); partitions.max(1)] }
    }

    /// It goes to the partition that `rows.Outbox` in Python gives the same key.
    pub fn put(&mut self, key: &[u8], row: &impl Serialize) -> PyResult<()> {
        let count = self.partitions.len();
        if let Some(packed) = self.partitions.get_mut(crc32fast::hash(key) as usize % count) {
            if packed.is_empty() {
                packed.reserve(USUAL_BYTES / count); // or it would be copied each time that it grew
            }
            append(packed, row)?;
        }
        Ok(())
    }

    /// By its invocation's id, or else by its trace's.
    pub fn put_in_invocation(
        &mut self,
        (invocation_id, trace_id): (&str, TraceId),
        row: &impl Serialize,
    ) -> PyResult<()> {
        match invocation_id {
            "" => self.put(&trace_id.hex(), row),
            id => self.put(id.as_bytes(), row),
        }
    }

    pub fn packed<'py>(&self, py: Python<'py>) -> Packed<'py> {
        self.partitions.iter().map(|rows| PyBytes::new(py, rows)).collect()
    }
}

pub type Packed<'py> = Vec<Bound<'py, PyBytes>>;

/// The ways in which writes are grouped.
pub struct WritesOutbox {
    by_identity: Outbox,
    by_key: Outbox,
    by_delivery: Outbox,
    /// The delivery id and the id of each invocation that ran to its end.
    finished: Outbox,
}

impl WritesOutbox {
    pub fn new(partitions: usize) -> Self {
        Self {
            by_identity: Outbox::new(partitions),
            by_key: Outbox::new(partitions),
            by_delivery: Outbox::new(partitions),
            finished: Outbox::new(partitions),
        }
    }

    /// `packed` is the same record.
    pub fn put(&mut self, record: &Record, packed: PackedRecord) -> PyResult<()> {
        let (hash, name) = (record.identity_hash, record.name);
        let row = Hashed { hash, name, is_plain_alone: is_plain(&[record]), record: packed };
        let digits = hash.hex();
        self.by_identity.put(if hash.is_none() { name.as_bytes() } else { &digits }, &row)?;
        if !record.key_hash.is_none() {
            self.by_key.put(&record.key_hash.hex(), &Hashed { hash: record.key_hash, ..row })?;
        }
        let delivery_id = record.delivery_id;
        let is_given = !delivery_id.is_empty() && !delivery_id.starts_with(SUITE_DELIVERY_PREFIX);
        if is_given && record.kind == WRITE && !hash.is_none() {
            let trace = record.trace_id.hex();
            let delivery = match record.invocation_id {
                "" => ascii(&trace),
                id => id,
            };
            let row = Delivered { delivery_id, delivery, record: packed };
            self.by_delivery.put(delivery_id.as_bytes(), &row)?;
        }
        Ok(())
    }

    pub fn put_seal(&mut self, seal: &Seal) -> PyResult<()> {
        if seal.delivery_id.is_empty() || seal.outcome != "succeeded" {
            return Ok(());
        }
        self.finished.put(seal.delivery_id.as_bytes(), &(seal.delivery_id, seal.invocation_id))
    }

    /// For the keys stage, and for the writes stage.
    pub fn packed<'py>(&self, py: Python<'py>) -> (PackedByName<'py>, PackedByName<'py>) {
        let writes = [
            ("by_identity", self.by_identity.packed(py)),
            ("by_delivery", self.by_delivery.packed(py)),
            ("finished", self.finished.packed(py)),
        ];
        ([("by_key", self.by_key.packed(py))].into(), writes.into())
    }
}

/// By the name of the rows, which is also that of the parameter that takes them in the next stage.
pub type PackedByName<'py> = BTreeMap<&'static str, Packed<'py>>;

pub fn unpack<'a, T: Deserialize<'a>>(pieces: &'a [PyBackedBytes]) -> PyResult<Vec<T>> {
    let mut rows = Vec::new();
    for piece in pieces {
        let mut rest: &[u8] = piece;
        while !rest.is_empty() {
            let row;
            (row, rest) = postcard::take_from_bytes(rest).map_err(bad_rows)?;
            rows.push(row);
        }
    }
    Ok(rows)
}

pub fn append(packed: &mut Vec<u8>, row: &impl Serialize) -> PyResult<()> {
    postcard::serialize_with_flavor(row, Appending(packed)).map_err(bad_rows)
}

/// As postcard's own, but it calls no `memcpy` for the many lengths and empty texts.
struct Appending<'a>(&'a mut Vec<u8>);

impl postcard::ser_flavors::Flavor for Appending<'_> {
    type Output = ();

    #[inline(always)]
    fn try_push(&mut self, byte: u8) -> postcard::Result<()> {
        self.0.push(byte);
        Ok(())
    }

    #[inline(always)]
    fn try_extend(&mut self, bytes: &[u8]) -> postcard::Result<()> {
        match *bytes {
            [] => {}
            [byte] => self.0.push(byte),
            _ => self.0.extend_from_slice(bytes),
        }
        Ok(())
    }

    fn finalize(self) -> postcard::Result<()> {
        Ok(())
    }
}

fn bad_rows(error: postcard::Error) -> PyErr {
    PyValueError::new_err(format!("the rows between two stages are damaged: {error}"))
}
