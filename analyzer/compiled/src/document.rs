//! One export request, decoded from either encoding. Its buffers are used again for the next.

use std::ops::Range;

use crate::openings::Openings;

/// How deeply a value may be nested here. Python reads what is deeper, and has the real limit.
pub const MAX_DEPTH: usize = 16;

/// An attribute's value. Text is a range of `Document::text`.
#[derive(Clone, Debug)]
pub enum Value {
    Text(Range<usize>),
    Integer(i64),
    Flag(bool),
    Real(f64),
    Other,
}

/// An attribute that the vocabulary has a role for. The others are not kept.
pub struct Attribute {
    pub role: usize,
    pub value: Value,
}

/// Times are microseconds, and an id of 0 is none.
#[derive(Default)]
pub struct Span {
    /// Where it is in the input.
    pub bytes: Range<usize>,
    /// Its place in `Document::resources`.
    pub resource: usize,
    pub trace_id: u128,
    pub span_id: u64,
    pub parent_id: u64,
    pub name: Range<usize>,
    pub start: u64,
    pub end: u64,
    pub failed: bool,
    pub is_server: bool,
    /// Its part of `Document::attributes`.
    pub attributes: Range<usize>,
    /// Whether it has any at all, kept or not.
    pub has_attributes: bool,
    pub has_events: bool,
    /// Something in it is not as the specification says.
    pub is_odd: bool,
}

#[derive(Default)]
pub struct Document {
    /// Where each resource is in the input.
    pub resources: Vec<Range<usize>>,
    pub spans: Vec<Span>,
    pub attributes: Vec<Attribute>,
    /// As JSON. A journal repeats them with every span, so they outlast `clear`.
    pub last_resource: String,
    pub last_scope: String,
    /// These outlast it too.
    pub openings: Openings,
    text: String,
}

impl Document {
    pub fn clear(&mut self) {
        self.resources.clear();
        self.spans.clear();
        self.attributes.clear();
        self.text.clear();
    }

    pub fn keep(&mut self, text: &str) -> Range<usize> {
        let start = self.text.len();
        self.text.push_str(text);
        start..self.text.len()
    }

    pub fn text(&self, range: &Range<usize>) -> &str {
        self.text.get(range.clone()).unwrap_or_default()
    }

    pub fn text_in(&self, value: &Value) -> Option<&str> {
        match value {
            Value::Text(range) => Some(self.text(range)),
            _ => None,
        }
    }

    pub fn attributes_of(&self, span: &Span) -> &[Attribute] {
        self.attributes.get(span.attributes.clone()).unwrap_or_default()
    }
}
