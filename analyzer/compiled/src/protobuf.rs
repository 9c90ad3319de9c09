//! OTLP protobuf. A function gives `None` for anything corrupt, and for any field that it does not
//! know: Python then reads the whole document.

use std::ops::Range;

use crate::document::{Attribute, Document, MAX_DEPTH, Span, Value};
use crate::vocabulary::Roles;
use Wire::{Bytes, Fixed32, Fixed64, Varint};

const KIND_SERVER: u64 = 2;
const STATUS_ERROR: u64 = 2;

pub fn decode(input: &[u8], roles: &mut dyn Roles, document: &mut Document) -> Option<()> {
    let mut parser = Parser { input, roles, document };
    each_field(input, |number, wire| match (number, wire) {
        (1, Bytes(resource)) => parser.resource(resource),
        _ => None,
    })?;
    // Logs and metrics have the same outer fields, and nothing like an id in these places.
    parser.document.spans.first().filter(|span| !span.is_odd).map(drop)
}

/// One span's own bytes.
pub fn decode_span(input: &[u8], roles: &mut dyn Roles, document: &mut Document) -> Option<()> {
    Parser { input, roles, document }.span(input)
}

enum Wire<'a> {
    Varint(u64),
    Fixed64(u64),
    Bytes(&'a [u8]),
    Fixed32,
}

#[inline]
fn each_field<'a>(
    mut message: &'a [u8],
    mut take: impl FnMut(u8, Wire<'a>) -> Option<()>,
) -> Option<()> {
    while let Some(&tag) = message.split_off_first() {
        // Of the fields that we know, only a span's flags have a tag of two bytes.
        if tag >= 0x80 && (tag >> 3 != 16 || message.split_off_first()? != &1) {
            return None;
        }
        let wire = match tag & 7 {
            0 => Varint(varint(&mut message)?),
            1 => Fixed64(u64::from_le_bytes(message.split_off(..8)?.try_into().ok()?)),
            2 => {
                let length = usize::try_from(varint(&mut message)?).ok()?;
                Bytes(message.split_off(..length)?)
            }
            5 => message.split_off(..4).map(|_| Fixed32)?,
            _ => return None,
        };
        take(tag >> 3, wire)?;
    }
    Some(())
}

/// Only in its shortest form, since parsers differ over padded ones.
#[inline]
fn varint(message: &mut &[u8]) -> Option<u64> {
    let mut number = 0;
    for shift in (0..64).step_by(7) {
        let byte = *message.split_off_first()?;
        number |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return (shift == 0 || (byte != 0 && (shift < 63 || byte == 1))).then_some(number);
        }
    }
    None
}

fn text(bytes: &[u8]) -> Option<&str> {
    str::from_utf8(bytes).ok()
}

struct Parser<'a> {
    input: &'a [u8],
    roles: &'a mut dyn Roles,
    document: &'a mut Document,
}

impl Parser<'_> {
    fn place_of(&self, part: &[u8]) -> Range<usize> {
        let start = part.as_ptr().addr() - self.input.as_ptr().addr();
        start..start + part.len()
    }

    fn resource(&mut self, message: &[u8]) -> Option<()> {
        let mut resource = None;
        each_field(message, |number, wire| match (number, wire) {
            // A message that is given twice would have to be merged.
            (1, Bytes(part)) => resource.replace(self.place_of(part)).is_none().then_some(()),
            (2, Bytes(scope)) => self.scope(scope),
            (3, Bytes(url)) => text(url).map(drop),
            _ => None,
        })?;
        self.document.resources.push(resource.unwrap_or_default());
        Some(())
    }

    fn scope(&mut self, message: &[u8]) -> Option<()> {
        each_field(message, |number, wire| match (number, wire) {
            (1, Bytes(scope)) => each_field(scope, |number, wire| match (number, wire) {
                (1 | 2, Bytes(name)) => text(name).map(drop),
                (3, Bytes(attribute)) => pair(attribute, 0).map(drop),
                (4, Varint(_)) => Some(()),
                _ => None,
            }),
            (2, Bytes(span)) => self.span(span),
            (3, Bytes(url)) => text(url).map(drop),
            _ => None,
        })
    }

    fn span(&mut self, message: &[u8]) -> Option<()> {
        let first_attribute = self.document.attributes.len();
        let mut span = Span::default();
        each_field(message, |number, wire| {
            match (number, wire) {
                (1, Bytes(id)) => span.trace_id = id.try_into().map_or(0, u128::from_be_bytes),
                (2, Bytes(id)) => span.span_id = id.try_into().map_or(0, u64::from_be_bytes),
                (3, Bytes(state)) => text(state).map(drop)?,
                (4, Bytes(id)) => {
                    span.parent_id = id.try_into().map_or(0, u64::from_be_bytes);
                    span.is_odd |= span.parent_id == 0 && !id.is_empty();
                }
                (5, Bytes(name)) => span.name = self.document.keep(text(name)?),
                (6, Varint(kind)) => span.is_server = kind == KIND_SERVER,
                (7, Fixed64(time)) => span.start = time / 1000,
                (8, Fixed64(time)) => span.end = time / 1000,
                (9, Bytes(attribute)) => {
                    span.has_attributes = true;
                    self.attribute(attribute)?;
                }
                (11, Bytes(event)) => span.has_events = check_event(event).map(|()| true)?,
                (13, Bytes(link)) => check_link(link)?,
                (15, Bytes(status)) => read_status(status, &mut span)?,
                (10 | 12 | 14, Varint(_)) | (16, Fixed32) => {}
                _ => return None,
            }
            Some(())
        })?;
        span.is_odd |= span.trace_id == 0 || span.span_id == 0;
        span.bytes = self.place_of(message);
        span.resource = self.document.resources.len();
        span.attributes = first_attribute..self.document.attributes.len();
        self.document.spans.push(span);
        Some(())
    }

    fn attribute(&mut self, message: &[u8]) -> Option<()> {
        let (key, given) = pair(message, 0)?;
        if let Some(role) = self.roles.look_up(key) {
            let value = match given {
                Given::Text(text) => Value::Text(self.document.keep(text)),
                Given::Plain(value) => value,
            };
            self.document.attributes.push(Attribute { role, value });
        }
        Some(())
    }
}

/// A value whose text is still in the input.
enum Given<'a> {
    Text(&'a str),
    Plain(Value),
}

fn pair(message: &[u8], depth: usize) -> Option<(&str, Given<'_>)> {
    let (mut key, mut given) = ("", None);
    each_field(message, |number, wire| match (number, wire) {
        (1, Bytes(name)) => text(name).map(|name| key = name),
        (2, Bytes(part)) => given.replace(value(part, depth)?).is_none().then_some(()),
        _ => None,
    })?;
    Some((key, given.unwrap_or(Given::Plain(Value::Other))))
}

fn value(message: &[u8], depth: usize) -> Option<Given<'_>> {
    let mut given = Given::Plain(Value::Other);
    each_field(message, |number, wire| {
        given = match (number, wire) {
            (1, Bytes(bytes)) => Given::Text(text(bytes)?),
            (2, Varint(flag)) => Given::Plain(Value::Flag(flag != 0)),
            (3, Varint(number)) => Given::Plain(Value::Integer(number as i64)),
            (4, Fixed64(bits)) => Given::Plain(Value::Real(f64::from_bits(bits))),
            (5 | 6, Bytes(list)) if depth < MAX_DEPTH => {
                each_field(list, |inner, wire| match (number, inner, wire) {
                    (5, 1, Bytes(item)) => value(item, depth + 1).map(drop),
                    (6, 1, Bytes(item)) => pair(item, depth + 1).map(drop),
                    _ => None,
                })?;
                Given::Plain(Value::Other)
            }
            (7, Bytes(_)) => Given::Plain(Value::Other),
            _ => return None,
        };
        Some(())
    })?;
    Some(given)
}

fn read_status(message: &[u8], span: &mut Span) -> Option<()> {
    each_field(message, |number, wire| match (number, wire) {
        (2, Bytes(description)) => text(description).map(drop),
        (3, Varint(code @ 0..=STATUS_ERROR)) => {
            span.failed = code == STATUS_ERROR;
            Some(())
        }
        _ => None,
    })
}

// Nothing of an event or a link is kept, but a corrupt one makes its document corrupt.

fn check_event(message: &[u8]) -> Option<()> {
    each_field(message, |number, wire| match (number, wire) {
        (1, Fixed64(_)) | (4, Varint(_)) => Some(()),
        (2, Bytes(name)) => text(name).map(drop),
        (3, Bytes(attribute)) => pair(attribute, 0).map(drop),
        _ => None,
    })
}

fn check_link(message: &[u8]) -> Option<()> {
    each_field(message, |number, wire| match (number, wire) {
        (1 | 2, Bytes(_)) | (5, Varint(_)) | (6, Fixed32) => Some(()),
        (3, Bytes(state)) => text(state).map(drop),
        (4, Bytes(attribute)) => pair(attribute, 0).map(drop),
        _ => None,
    })
}
