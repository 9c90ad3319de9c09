//! The map stage: documents become packed rows, and the spans that Python must see are handed back.

use std::sync::Arc;

use foldhash::HashMap;
use pyo3::exceptions::PyIndexError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::contract::Origin;
use crate::document::Document;
use crate::layer_rows::{GivenLink, GivenPiece};
use crate::mapper::{Mapped, Mapper};
use crate::{json, protobuf};

/// The spans that are left for Python, each after the `Origin` that Python made of its resource.
type Leftovers<'py> = Vec<(Py<PyAny>, Bound<'py, PyBytes>)>;

#[derive(Clone, Copy, PartialEq)]
pub enum Encoding {
    Json,
    Protobuf,
}

/// Python's answers about the texts seen lately, since a call to it costs more than a whole span.
pub struct Answers<T>(HashMap<Vec<u8>, T>);

impl<T: Clone> Answers<T> {
    const MOST_KEPT: usize = 4096;

    pub fn new() -> Self {
        Self(HashMap::default())
    }

    pub fn get(&mut self, question: &[u8], ask: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
        if let Some(answer) = self.0.get(question) {
            return Ok(answer.clone());
        }
        if self.0.len() >= Self::MOST_KEPT {
            self.0.clear();
        }
        let answer = ask()?;
        self.0.insert(question.to_vec(), answer.clone());
        Ok(answer)
    }
}

/// None for a resource that Python cannot read.
type Resource = Option<Arc<(Origin, Py<PyAny>)>>;

#[pyclass(weakref)]
pub struct Decoder {
    mapper: Mapper,
    document: Document,
    origin_of: Py<PyAny>,
    json_resources: Answers<Resource>,
    protobuf_resources: Answers<Resource>,
}

#[pymethods]
impl Decoder {
    #[new]
    fn new(settings: &Bound<PyAny>) -> PyResult<Self> {
        Ok(Self {
            mapper: Mapper::new(settings)?,
            document: Document::default(),
            origin_of: settings.getattr("origin_of")?.unbind(),
            json_resources: Answers::new(),
            protobuf_resources: Answers::new(),
        })
    }

    fn read_json<'py>(
        &mut self,
        py: Python<'py>,
        input: &[u8],
    ) -> PyResult<Option<(usize, Leftovers<'py>)>> {
        self.read(py, input, Encoding::Json)
    }

    fn read_protobuf<'py>(
        &mut self,
        py: Python<'py>,
        input: &[u8],
    ) -> PyResult<Option<(usize, Leftovers<'py>)>> {
        self.read(py, input, Encoding::Protobuf)
    }

    fn read_lines<'py>(
        &mut self,
        py: Python<'py>,
        input: &[u8],
        start: usize,
    ) -> PyResult<(usize, usize, usize, Leftovers<'py>)> {
        let mut rest = input.get(start..).unwrap_or_default();
        let (mut lines, mut spans, mut leftovers) = (0, 0, Vec::new());
        while leftovers.is_empty() {
            let split = memchr::memchr(b'\n', rest).and_then(|end| rest.split_at_checked(end + 1));
            let Some((line, after)) = split else { break };
            let Some((count, left)) = self.read(py, line, Encoding::Json)? else { break };
            (rest, lines, spans, leftovers) = (after, lines + 1, spans + count, left);
        }
        Ok((input.len() - rest.len(), lines, spans, leftovers))
    }

    /// These two are false if Python must keep the row.
    fn offer_piece(&mut self, given: GivenPiece) -> PyResult<bool> {
        let Some(row) = given.row() else { return Ok(false) };
        self.mapper.layers.put(&row.trace_id.hex(), &row).map(|()| true)
    }

    fn offer_link(&mut self, given: GivenLink) -> PyResult<bool> {
        let Some(row) = given.row() else { return Ok(false) };
        self.mapper.links.put(&row.trace_id.hex(), &row).map(|()| true)
    }

    fn finish<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        Mapped::of(&self.mapper, py).into_pyobject(py).map(Bound::into_any)
    }
}

impl Decoder {
    /// A document is taken whole or not at all, so no row is made until all of it is decoded.
    fn read<'py>(
        &mut self,
        py: Python<'py>,
        input: &[u8],
        encoding: Encoding,
    ) -> PyResult<Option<(usize, Leftovers<'py>)>> {
        let (document, vocabulary) = (&mut self.document, &mut self.mapper.vocabulary);
        document.clear();
        let (decoded, known) = match encoding {
            Encoding::Json => (json::decode(input, vocabulary, document), &mut self.json_resources),
            Encoding::Protobuf => {
                (protobuf::decode(input, vocabulary, document), &mut self.protobuf_resources)
            }
        };
        if decoded.is_none() {
            return Ok(None);
        }
        let part = |place: &std::ops::Range<usize>| input.get(place.clone()).unwrap_or_default();
        let mut resources = Vec::with_capacity(document.resources.len());
        for resource in document.resources.iter().map(part) {
            let found = known.get(resource, || {
                let arguments = (PyBytes::new(py, resource), encoding == Encoding::Json);
                let origin = self.origin_of.bind(py).call1(arguments)?;
                let readable = origin.extract::<Option<Origin>>()?;
                Ok(readable.map(|fields| Arc::new((fields, origin.unbind()))))
            })?;
            let Some(found) = found else { return Ok(None) };
            resources.push(found);
        }
        let mut leftovers = Vec::new();
        for span in &document.spans {
            let resource = resources.get(span.resource);
            let (origin, as_python) =
                &**resource.ok_or_else(|| PyIndexError::new_err("resource"))?;
            if !self.mapper.add(py, document, span, (part(&span.bytes), encoding), origin)? {
                leftovers.push((as_python.clone_ref(py), PyBytes::new(py, part(&span.bytes))));
            }
        }
        Ok(Some((document.spans.len(), leftovers)))
    }
}
