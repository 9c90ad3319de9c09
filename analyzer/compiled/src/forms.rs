//! Other instrumentations' tool spans. Python reads one of each *form*, and says which attributes
//! it looked at. Of the spans that agree in those, it is shown only the arguments and the result.
//!
//! `engine/forms.py` has the other half.

use std::sync::Arc;

use foldhash::HashMap;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::pybacked::{PyBackedBytes, PyBackedStr};
use serde::{Deserialize, Serialize};

use crate::contract::Origin;
use crate::decoder::{Answers, Encoding};
use crate::document::{Document, Span, Value};
use crate::layer_rows::Layer;
use crate::rows::{Bytes, Outbox, SpanId, TraceId, append};
use crate::vocabulary::Roles;
use crate::{json, protobuf};

const MOST_KEYS: usize = 4096;

/// Every key gets a number, so that all of a span's attributes are kept.
#[derive(Default)]
struct Keys {
    numbers: HashMap<String, usize>,
    names: Vec<String>,
}

impl Roles for Keys {
    fn look_up(&mut self, key: &str) -> Option<usize> {
        self.numbers.get(key).copied().or_else(|| {
            self.numbers.insert(key.into(), self.names.len());
            self.names.push(key.into());
            Some(self.names.len() - 1)
        })
    }
}

/// `Form` in Python describes these.
#[derive(FromPyObject)]
struct Form {
    fixed: Vec<usize>,
    arguments: Option<usize>,
    result: Option<usize>,
    record: PyBackedBytes,
    glance: Option<Py<PyAny>>,
}

/// What Python needs to make the span's record.
#[derive(Serialize, Deserialize, IntoPyObject)]
pub struct ToolCall<'a>(
    &'a [u8],
    (TraceId, SpanId, SpanId),
    (u64, u64),
    Option<&'a str>,
    Option<&'a str>,
);

#[derive(PartialEq)]
pub enum Taken {
    /// It is left for Python.
    No,
    WithARecord,
    WithNone,
}

/// Beside the values that its example had in the `fixed` places.
type Known = Arc<(Form, Vec<u8>)>;

pub struct Forms {
    ask: Py<PyAny>,
    keys: Keys,
    document: Document,
    known: Answers<Option<Known>>,
    buffer: Vec<u8>,
}

impl Forms {
    pub fn new(ask: Py<PyAny>) -> Self {
        let (keys, document, buffer) = Default::default();
        Self { ask, keys, document, known: Answers::new(), buffer }
    }

    /// False if the span cannot be read again with all of its attributes.
    pub fn open(&mut self, bytes: &[u8], encoding: Encoding) -> bool {
        if self.keys.names.len() > MOST_KEYS {
            (self.keys, self.document, self.known) =
                (Keys::default(), Document::default(), Answers::new());
        }
        self.document.clear();
        let decode = match encoding {
            Encoding::Json => json::decode_span,
            Encoding::Protobuf => protobuf::decode_span,
        };
        decode(bytes, &mut self.keys, &mut self.document).is_some()
    }

    /// For the span that is open. `deciding` has its attributes that mean something to the mapper.
    pub fn take(
        &mut self,
        py: Python,
        origin: &Origin,
        deciding: impl Iterator<Item = impl Serialize>,
        outbox: &mut Outbox,
    ) -> PyResult<Taken> {
        let Self { document, buffer, keys, .. } = self;
        let Some(span) = document.spans.first() else { return Ok(Taken::No) };
        let (name, attributes) = (document.text(&span.name), document.attributes_of(span));
        buffer.clear();
        append(buffer, &(name, span.is_server, origin, attributes.len()))?;
        attributes.iter().try_for_each(|each| append(buffer, &each.role))?;
        deciding.into_iter().try_for_each(|each| append(buffer, &each))?;
        let ask = || {
            let pair = |each: &crate::document::Attribute| {
                Ok((keys.names.get(each.role), as_python(py, document, &each.value)?))
            };
            let pairs = attributes.iter().map(pair).collect::<PyResult<Vec<_>>>()?;
            let example = (name, span.is_server, origin, pairs);
            let form: Option<Form> = self.ask.call1(py, example)?.extract(py)?;
            let mut values = Vec::new();
            let form =
                form.filter(|form| fixed_values(form, document, span, &mut values).is_some());
            Ok(form.map(|form| Arc::new((form, values))))
        };
        let Some(known) = self.known.get(buffer, ask)? else { return Ok(Taken::No) };
        let (form, values) = &*known;
        let text_at = |place: Option<usize>| match place {
            Some(place) => document.text_in(&attributes.get(place)?.value).map(Some),
            None => Some(None),
        };
        let agrees = fixed_values(form, document, span, buffer).is_some() && buffer == values;
        let texts = text_at(form.arguments).zip(text_at(form.result)).filter(|_| agrees);
        let Some((arguments, result)) = texts else { return Ok(Taken::No) };
        let Some(glance) = &form.glance else { return Ok(Taken::WithNone) };
        let seen: Option<(PyBackedBytes, Vec<PyBackedStr>)> =
            glance.call1(py, (arguments, result))?.extract(py)?;
        let Some((sort, hashes)) = seen else { return Ok(Taken::No) };
        let ids = (TraceId(span.trace_id), SpanId(span.span_id), SpanId(span.parent_id));
        buffer.clear();
        let call = (Bytes(&form.record), ids, (span.start, span.end), arguments, result);
        append(buffer, &call)?;
        let Some(row) = Layer::tool_call(span, Bytes(&sort), &hashes, Bytes(buffer)) else {
            return Ok(Taken::No);
        };
        outbox.put(&row.trace_id.hex(), &row).map(|()| Taken::WithARecord)
    }
}

/// None if one is of a type that is not kept.
fn fixed_values(form: &Form, document: &Document, span: &Span, into: &mut Vec<u8>) -> Option<()> {
    into.clear();
    form.fixed.iter().try_for_each(|&place| match &document.attributes_of(span).get(place)?.value {
        Value::Text(range) => append(into, &(0_u8, document.text(range))).ok(),
        Value::Integer(number) => append(into, &(1_u8, number)).ok(),
        Value::Flag(flag) => append(into, &(2_u8, flag)).ok(),
        Value::Real(_) | Value::Other => None,
    })
}

fn as_python(py: Python, document: &Document, value: &Value) -> PyResult<Py<PyAny>> {
    match value {
        Value::Text(range) => document.text(range).into_py_any(py),
        Value::Integer(number) => number.into_py_any(py),
        Value::Flag(flag) => flag.into_py_any(py),
        Value::Real(_) | Value::Other => Ok(py.None()),
    }
}
