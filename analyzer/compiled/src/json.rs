//! OTLP JSON, with its keys in any order and any spacing or escaping of its text.
//!
//! A function gives `None` if the document is not valid JSON or not a plain export request. A span
//! that is valid JSON and not as the specification says is only marked as odd.

use jiter::{Jiter, Peek};

use crate::document::{Attribute, Document, MAX_DEPTH, Span, Value};
use crate::vocabulary::Vocabulary;

pub fn decode(input: &[u8], vocabulary: &Vocabulary, document: &mut Document) -> Option<()> {
    // The parser does not check the text that it skips.
    if !input.starts_with(b"{") || str::from_utf8(input).is_err() {
        return None;
    }
    let json = Jiter::new(input);
    let mut parser = Parser { input, json, vocabulary, document, span: Span::default() };
    parser.request()?;
    parser.json.finish().ok()
}

struct Parser<'a> {
    input: &'a [u8],
    json: Jiter<'a>,
    vocabulary: &'a Vocabulary,
    document: &'a mut Document,
    /// The one that is being read.
    span: Span,
}

/// Runs the arm for each key of an object. Any other key, or one that repeats, makes the span odd.
macro_rules! object {
    ($parser:ident { $($bit:literal $key:pat => $arm:expr),* $(,)? }) => {{
        let mut seen = 0_u32;
        if $parser.is_next(Peek::Object)? {
            let mut next = $parser.json.next_object_bytes().ok()?;
            while let Some(key) = next {
                match key {
                    $($key if seen & (1 << $bit) == 0 => {
                        seen |= 1 << $bit;
                        $arm;
                    })*
                    _ => $parser.skip_as_odd()?,
                }
                next = $parser.json.next_key_bytes().ok()?;
            }
        }
        seen
    }};
}

impl Parser<'_> {
    fn request(&mut self) -> Option<()> {
        object!(self { 0 b"resourceSpans" => self.array(Self::resource)? });
        (!self.span.is_odd && !self.document.spans.is_empty()).then_some(())
    }

    fn resource(&mut self) -> Option<()> {
        let (mut resource, spans_before) = (0..0, self.document.spans.len());
        object!(self {
            0 b"resource" => {
                self.json.peek().ok()?;
                let start = self.json.current_index();
                self.skip()?;
                resource = start..self.json.current_index();
            },
            1 b"scopeSpans" => self.array(Self::scope)?,
            2 b"schemaUrl" => self.skip()?,
        });
        self.document.resources.push(resource);
        (self.document.spans.len() > spans_before).then_some(())
    }

    fn scope(&mut self) -> Option<()> {
        let spans_before = self.document.spans.len();
        object!(self {
            0 b"scope" => self.skip()?,
            1 b"spans" => self.array(Self::span)?,
            2 b"schemaUrl" => self.skip()?,
        });
        (self.document.spans.len() > spans_before).then_some(())
    }

    fn span(&mut self) -> Option<()> {
        if self.span.is_odd {
            return None; // it is something around the spans that is odd
        }
        let (start, first_attribute) = (self.json.current_index(), self.document.attributes.len());
        let seen = object!(self {
            0 b"traceId" => self.span.trace_id = self.id(32)?,
            1 b"spanId" => self.span.span_id = self.id(16)? as u64,
            2 b"startTimeUnixNano" => self.span.start = self.time()?,
            3 b"endTimeUnixNano" => self.span.end = self.time()?,
            4 b"parentSpanId" => self.span.parent_id = self.id(16)? as u64,
            5 b"name" => if self.is_next(Peek::String)? {
                self.span.name = self.document.keep(self.json.known_str().ok()?);
            },
            6 b"kind" => self.span.is_server = matches!(self.scalar()?, b"2" | br#""SPAN_KIND_SERVER""#),
            7 b"attributes" => self.array(Self::attribute)?,
            8 b"events" => self.array(Self::event)?,
            9 b"status" => self.status()?,
            10 b"flags" => self.skip()?,
            11 b"traceState" => self.skip()?,
            12 b"links" => self.skip()?,
            13 b"droppedAttributesCount" => self.skip()?,
            14 b"droppedEventsCount" => self.skip()?,
            15 b"droppedLinksCount" => self.skip()?,
        });
        let mut span = std::mem::take(&mut self.span);
        span.is_odd |= seen & 0b1111 != 0b1111;
        span.bytes = start..self.json.current_index();
        span.resource = self.document.resources.len();
        span.attributes = first_attribute..self.document.attributes.len();
        self.document.spans.push(span);
        Some(())
    }

    fn attribute(&mut self) -> Option<()> {
        // Until the key is known, the value has to be kept.
        let (mut role, mut is_wanted, mut value) = (None, true, Value::Other);
        let seen = object!(self {
            0 b"key" => if self.is_next(Peek::String)? {
                role = self.vocabulary.look_up(self.json.known_str().ok()?);
                is_wanted = role.is_some();
            },
            1 b"value" => value = self.value(is_wanted, 0)?,
        });
        self.span.is_odd |= seen & 1 == 0;
        self.span.has_attributes = true;
        if let Some(role) = role {
            self.document.attributes.push(Attribute { role, value });
        }
        Some(())
    }

    fn value(&mut self, is_wanted: bool, depth: usize) -> Option<Value> {
        if depth > MAX_DEPTH {
            return None;
        }
        let mut value = Value::Other;
        let seen = object!(self {
            0 b"stringValue" => if is_wanted && self.json.peek().ok()? == Peek::String {
                value = Value::Text(self.document.keep(self.json.known_str().ok()?));
            } else {
                self.scalar()?;
            },
            1 b"intValue" => value = integer(self.scalar()?).map_or(Value::Other, Value::Integer),
            2 b"boolValue" => value = match self.scalar()? {
                b"true" => Value::Flag(true),
                b"false" => Value::Flag(false),
                _ => Value::Other,
            },
            3 b"doubleValue" => value = real(self.scalar()?).map_or(Value::Other, Value::Real),
            4 b"bytesValue" => self.scalar()?,
            5 b"arrayValue" => object!(self {
                0 b"values" => self.array(|parser| parser.value(false, depth + 1).map(drop))?,
            }),
            6 b"kvlistValue" => object!(self {
                0 b"values" => self.array(|parser| parser.unwanted_pair(depth + 1))?,
            }),
        });
        self.span.is_odd |= seen.count_ones() > 1;
        Some(value)
    }

    fn unwanted_pair(&mut self, depth: usize) -> Option<()> {
        object!(self { 0 b"key" => self.scalar()?, 1 b"value" => self.value(false, depth)? });
        Some(())
    }

    /// Nothing of an event is kept, but Python reports a span whose events are malformed.
    fn event(&mut self) -> Option<()> {
        object!(self {
            0 b"timeUnixNano" => self.scalar()?,
            1 b"name" => self.scalar()?,
            2 b"attributes" => self.array(|parser| parser.unwanted_pair(0))?,
            3 b"droppedAttributesCount" => self.scalar()?,
        });
        Some(())
    }

    fn status(&mut self) -> Option<()> {
        object!(self {
            0 b"code" => match self.scalar()? {
                b"2" | br#""STATUS_CODE_ERROR""# => self.span.failed = true,
                b"0" | b"1" | br#""STATUS_CODE_UNSET""# | br#""STATUS_CODE_OK""# => {}
                _ => self.span.is_odd = true,
            },
            1 b"message" => self.scalar()?,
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
        if self.is_next(Peek::Array)? {
            let mut next = self.json.known_array().ok()?;
            while next.is_some() {
                item(self)?;
                next = self.json.array_step().ok()?;
            }
        }
        Some(())
    }

    /// Whether a value of this kind comes next. One of any other kind is skipped.
    #[inline]
    fn is_next(&mut self, kind: Peek) -> Option<bool> {
        let is_next = self.json.peek().ok()? == kind;
        if !is_next {
            self.skip_as_odd()?;
        }
        Some(is_next)
    }

    fn skip(&mut self) -> Option<()> {
        self.json.next_skip().ok()
    }

    #[cold]
    fn skip_as_odd(&mut self) -> Option<()> {
        self.span.is_odd = true;
        self.skip()
    }
}

impl<'a> Parser<'a> {
    /// The next value as it is written, quotes included.
    #[inline]
    fn scalar(&mut self) -> Option<&'a [u8]> {
        let (kind, start) = (self.json.peek().ok()?, self.json.current_index());
        match kind {
            Peek::String => self.json.known_bytes().map(drop).ok()?,
            Peek::Object | Peek::Array => self.skip_as_odd()?,
            _ => self.json.known_skip(kind).ok()?,
        }
        self.input.get(start..self.json.current_index())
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
            let number = digits.iter().try_fold(0_u64, |number, digit| {
                digit.is_ascii_digit().then(|| number * 10 + u64::from(digit - b'0'))
            });
            number?.try_into().ok()
        }
        _ => None,
    }
}

fn real(value: &[u8]) -> Option<f64> {
    str::from_utf8(value).ok()?.parse().ok()
}

fn from_hex(digits: &[u8]) -> Option<u128> {
    // With no branch for each digit: they are random, so it would be mispredicted.
    let all_are_hex = digits.iter().fold(true, |so_far, digit| so_far & digit.is_ascii_hexdigit());
    let nibble = |digit: &u8| u128::from((digit & 0xf) + 9 * (digit >> 6));
    all_are_hex.then(|| digits.iter().fold(0, |id, digit| id << 4 | nibble(digit)))
}
