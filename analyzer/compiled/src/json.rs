//! OTLP JSON, with its keys in any order and any spacing or escaping of its text.
//!
//! A function gives `None` if the document is not valid JSON or not a plain export request. A span
//! that is valid JSON and not as the specification says is only marked as odd.

use crate::cursor::Cursor;
use crate::document::{Attribute, Document, MAX_DEPTH, Span, Value};
use crate::openings::{Kind, Opening};
use crate::rows::from_hex;
use crate::vocabulary::Roles;

pub fn decode(input: &[u8], roles: &mut dyn Roles, document: &mut Document) -> Option<()> {
    let json = input.starts_with(b"{").then(|| Cursor::new(input))??;
    let mut parser = Parser { json, roles, document, span: Span::default(), end_of_opening: None };
    parser.request()?;
    parser.json.peek().is_none().then_some(())
}

/// One span's own bytes.
pub fn decode_span(input: &[u8], roles: &mut dyn Roles, document: &mut Document) -> Option<()> {
    let json = Cursor::new(input)?;
    Parser { json, roles, document, span: Span::default(), end_of_opening: None }.span()
}

struct Parser<'a> {
    json: Cursor<'a>,
    roles: &'a mut dyn Roles,
    document: &'a mut Document,
    /// The one that is being read.
    span: Span,
    /// Where the text or the integer of the last value began, if it was either.
    end_of_opening: Option<(usize, Kind)>,
}

/// Runs the arm for each key of an object. Any other key, or one that repeats, makes the span odd.
macro_rules! object {
    ($parser:ident { $($bit:literal $key:literal => $arm:expr),* $(,)? }) => {{
        let mut seen = 0_u32;
        let mut has_more = $parser.opens(b'{', b'}')?;
        while has_more {
            if $parser.json.peek()? != b'"' {
                return None;
            } $(else if seen & (1 << $bit) == 0 && $parser.json.take_text(concat!('"', $key, '"')) {
                seen |= 1 << $bit;
                $parser.json.colon()?;
                $arm;
            })* else {
                $parser.json.skip()?;
                $parser.json.colon()?;
                $parser.skip_as_odd()?;
            }
            has_more = $parser.json.has_more(b'}')?;
        }
        seen
    }};
}

impl Parser<'_> {
    fn request(&mut self) -> Option<()> {
        object!(self { 0 "resourceSpans" => self.array(Self::resource)? });
        (!self.span.is_odd && !self.document.spans.is_empty()).then_some(())
    }

    fn resource(&mut self) -> Option<()> {
        let (mut resource, spans_before) = (0..0, self.document.spans.len());
        object!(self {
            0 "resource" => {
                self.json.peek()?;
                let start = self.json.at;
                self.json.skip_if_like(&mut self.document.last_resource)?;
                resource = start..self.json.at;
            },
            1 "scopeSpans" => self.array(Self::scope)?,
            2 "schemaUrl" => self.json.skip()?,
        });
        self.document.resources.push(resource);
        (self.document.spans.len() > spans_before).then_some(())
    }

    fn scope(&mut self) -> Option<()> {
        let spans_before = self.document.spans.len();
        object!(self {
            0 "scope" => self.json.skip_if_like(&mut self.document.last_scope)?,
            1 "spans" => self.array(Self::span)?,
            2 "schemaUrl" => self.json.skip()?,
        });
        (self.document.spans.len() > spans_before).then_some(())
    }

    fn span(&mut self) -> Option<()> {
        if self.span.is_odd {
            return None; // it is something around the spans that is odd
        }
        self.json.peek()?;
        let (start, first_attribute) = (self.json.at, self.document.attributes.len());
        let seen = object!(self {
            0 "traceId" => self.span.trace_id = self.id(32)?,
            1 "spanId" => self.span.span_id = self.id(16)? as u64,
            2 "startTimeUnixNano" => self.span.start = self.time()?,
            3 "endTimeUnixNano" => self.span.end = self.time()?,
            4 "parentSpanId" => self.span.parent_id = self.id(16)? as u64,
            5 "name" => if self.is_next(b'"')? {
                self.span.name = self.document.keep(&self.json.string()?);
            },
            6 "kind" => self.span.is_server = matches!(self.scalar()?, b"2" | br#""SPAN_KIND_SERVER""#),
            7 "attributes" => self.array(Self::attribute)?,
            8 "events" => self.array(Self::event)?,
            9 "status" => self.status()?,
            10 "flags" => self.json.scalar()?,
            11 "traceState" => self.json.skip()?,
            12 "links" => self.json.skip()?,
            13 "droppedAttributesCount" => self.json.skip()?,
            14 "droppedEventsCount" => self.json.skip()?,
            15 "droppedLinksCount" => self.json.skip()?,
        });
        let mut span = std::mem::take(&mut self.span);
        span.is_odd |= seen & 0b1111 != 0b1111;
        span.bytes = start..self.json.at;
        span.resource = self.document.resources.len();
        span.attributes = first_attribute..self.document.attributes.len();
        self.document.spans.push(span);
        Some(())
    }

    fn attribute(&mut self) -> Option<()> {
        let start = self.json.at;
        let (role, value) = match self.expected_attribute() {
            Some(found) => found,
            None => {
                self.json.at = start;
                self.any_attribute()?
            }
        };
        self.span.has_attributes = true;
        if let Some(role) = role {
            self.document.attributes.push(Attribute { role, value });
        }
        Some(())
    }

    /// None unless it has the opening that is expected, one value, and nothing more.
    #[inline(always)]
    fn expected_attribute(&mut self) -> Option<(Option<usize>, Value)> {
        let Opening { ref text, role, kind, .. } = *self.document.openings.expected()?;
        self.json.take_text(text).then_some(())?;
        let value = self.value_of(kind, role.is_some())?;
        (self.json.take(b'}') && self.json.take(b'}')).then_some(())?;
        self.document.openings.came_as_expected();
        Some((role, value))
    }

    #[inline(never)]
    fn any_attribute(&mut self) -> Option<(Option<usize>, Value)> {
        // Until the key is known, the value has to be kept.
        let (mut role, mut has_key, mut value) = (None, false, Value::Other);
        let (start, mut opening) = (self.json.at, None);
        object!(self {
            0 "key" => if self.is_next(b'"')? {
                role = self.roles.look_up(&self.json.string()?);
                has_key = true;
            },
            1 "value" => {
                value = self.value(role.is_some() || !has_key, 0)?;
                opening = self.end_of_opening.take().filter(|_| has_key);
            },
        });
        self.span.is_odd |= !has_key;
        if let Some((end, kind)) = opening.filter(|_| !self.span.is_odd) {
            self.document.openings.came_instead(self.json.text(start..end)?, role, kind);
        }
        Some((role, value))
    }

    #[inline(always)]
    fn value_of(&mut self, kind: Kind, is_wanted: bool) -> Option<Value> {
        Some(match kind {
            Kind::Text if is_wanted && self.json.peek()? == b'"' => {
                Value::Text(self.document.keep(&self.json.string()?))
            }
            Kind::Text => self.scalar().map(|_| Value::Other)?,
            Kind::Integer => integer(self.scalar()?).map_or(Value::Other, Value::Integer),
        })
    }

    fn value(&mut self, is_wanted: bool, depth: usize) -> Option<Value> {
        if depth > MAX_DEPTH {
            return None;
        }
        let (mut value, mut end_of_opening) = (Value::Other, None);
        let seen = object!(self {
            0 "stringValue" => {
                end_of_opening = Some((self.json.at, Kind::Text));
                value = self.value_of(Kind::Text, is_wanted)?;
            },
            1 "intValue" => {
                end_of_opening = Some((self.json.at, Kind::Integer));
                value = self.value_of(Kind::Integer, is_wanted)?;
            },
            2 "boolValue" => value = match self.scalar()? {
                b"true" => Value::Flag(true),
                b"false" => Value::Flag(false),
                _ => Value::Other,
            },
            3 "doubleValue" => value = real(self.scalar()?).map_or(Value::Other, Value::Real),
            4 "bytesValue" => self.scalar()?,
            5 "arrayValue" => object!(self {
                0 "values" => self.array(|parser| parser.value(false, depth + 1).map(drop))?,
            }),
            6 "kvlistValue" => object!(self {
                0 "values" => self.array(|parser| parser.unwanted_pair(depth + 1))?,
            }),
        });
        self.span.is_odd |= seen.count_ones() > 1;
        self.end_of_opening = end_of_opening;
        Some(value)
    }

    fn unwanted_pair(&mut self, depth: usize) -> Option<()> {
        object!(self { 0 "key" => self.scalar()?, 1 "value" => self.value(false, depth)? });
        Some(())
    }

    /// Nothing of an event is kept, but Python reports a span whose events are malformed.
    fn event(&mut self) -> Option<()> {
        self.span.has_events = true;
        object!(self {
            0 "timeUnixNano" => self.scalar()?,
            1 "name" => self.scalar()?,
            2 "attributes" => self.array(|parser| parser.unwanted_pair(0))?,
            3 "droppedAttributesCount" => self.scalar()?,
        });
        Some(())
    }

    fn status(&mut self) -> Option<()> {
        object!(self {
            0 "code" => match self.scalar()? {
                b"2" | br#""STATUS_CODE_ERROR""# => self.span.failed = true,
                b"0" | b"1" | br#""STATUS_CODE_UNSET""# | br#""STATUS_CODE_OK""# => {}
                _ => self.span.is_odd = true,
            },
            1 "message" => self.scalar()?,
        });
        Some(())
    }

    /// Empty text is no id. An id of zeros is odd, since emitters mean different things by it.
    fn id(&mut self, digits: usize) -> Option<u128> {
        let given = self.scalar()?;
        let id =
            unquoted(given).filter(|text| text.len() == digits).and_then(from_hex).unwrap_or(0);
        self.span.is_odd |= id == 0 && given != br#""""#;
        Some(id)
    }

    fn time(&mut self) -> Option<u64> {
        let nanoseconds = integer(self.scalar()?).and_then(|number| u64::try_from(number).ok());
        self.span.is_odd |= nanoseconds.is_none();
        Some(nanoseconds.unwrap_or(0) / 1000)
    }

    fn array(&mut self, mut item: impl FnMut(&mut Self) -> Option<()>) -> Option<()> {
        let mut has_more = self.opens(b'[', b']')?;
        while has_more {
            item(self)?;
            has_more = self.json.has_more(b']')?;
        }
        Some(())
    }

    /// Steps into an object or an array, and says whether it has any item.
    #[inline(always)]
    fn opens(&mut self, opener: u8, closer: u8) -> Option<bool> {
        Some(self.is_next(opener)? && self.json.take(opener) && !self.json.take(closer))
    }

    /// Whether a value that starts with this byte comes next. Any other is skipped.
    #[inline(always)]
    fn is_next(&mut self, first: u8) -> Option<bool> {
        let is_next = self.json.peek()? == first;
        if !is_next {
            self.skip_as_odd()?;
        }
        Some(is_next)
    }

    #[cold]
    fn skip_as_odd(&mut self) -> Option<()> {
        self.span.is_odd = true;
        self.json.skip()
    }
}

impl<'a> Parser<'a> {
    /// The next value as it is written, quotes included.
    #[inline(always)]
    fn scalar(&mut self) -> Option<&'a [u8]> {
        self.span.is_odd |= matches!(self.json.peek()?, b'{' | b'[');
        self.json.scalar()
    }
}

fn unquoted(value: &[u8]) -> Option<&[u8]> {
    value.strip_prefix(b"\"")?.strip_suffix(b"\"")
}

/// A number or its text, in the one spelling that every reader agrees on.
fn integer(value: &[u8]) -> Option<i64> {
    match unquoted(value).unwrap_or(value) {
        b"0" => Some(0),
        digits @ [b'1'..=b'9', ..] if digits.len() <= 19 => {
            let all_are_digits = digits.iter().fold(true, |so_far, x| so_far & x.is_ascii_digit());
            let add = |number: u64, digit: &u8| number * 10 + u64::from(digit & 0xf);
            all_are_digits.then(|| digits.iter().fold(0, add))?.try_into().ok()
        }
        _ => None,
    }
}

fn real(value: &[u8]) -> Option<f64> {
    str::from_utf8(value).ok()?.parse().ok()
}
