//! A trace that has requests or layers, divided into *units*: the records that folding could join.
//!
//! Nothing here knows how to fold. Python folds one unit of each sort, and its `Plan` says where the
//! rows of all such units would go. Each then goes there as it is, and is folded only if it meets
//! something. `engine/units.py` has the other half.

use std::ops::Range;
use std::rc::Rc;

use foldhash::{HashMap, HashSet};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use serde::{Deserialize, Serialize};

use crate::forms::ToolCall;
use crate::layers::Layered;
use crate::rows::{
    Bytes, Digest, Labels, Link, Member, Outbox, Record, Seal, SpanId, TraceId, append, ascii,
    from_bytes,
};
use crate::tree::Tree;

/// Larger units are so unlike each other that an example would save nothing.
const MOST_PIECES: usize = 24;
const MOST_ANCESTORS: usize = 200;

/// A record, in the form in which it came.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Body<'a> {
    #[serde(borrow)]
    Marked(Bytes<'a>),
    Layered(Bytes<'a>),
    ToolCall(Bytes<'a>),
    OfPython(Bytes<'a>),
}

/// `_record_of` in `engine/sifting.py` takes each of these.
impl<'py> IntoPyObject<'py> for Body<'_> {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        match self {
            Self::Marked(packed) => from_bytes::<Record>(packed)?.into_bound_py_any(py),
            Self::Layered(packed) => from_bytes::<Layered>(packed)?.into_bound_py_any(py),
            Self::ToolCall(packed) => from_bytes::<ToolCall>(packed)?.into_bound_py_any(py),
            Self::OfPython(encoded) => encoded.0.into_bound_py_any(py),
        }
    }
}

/// What a record is to folding. Python gives these as numbers.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Part {
    Marked,
    Hook,
    ToolSpan,
    Request,
    ClientSpan,
}

impl Part {
    pub fn numbered(number: usize) -> Option<Self> {
        use Part::{ClientSpan, Hook, Marked, Request, ToolSpan};
        [Marked, Hook, ToolSpan, Request, ClientSpan].get(number).copied()
    }
}

/// One record of a trace.
pub struct Piece<'a> {
    pub span_id: SpanId,
    pub parent_id: SpanId,
    pub start: u64,
    pub end: u64,
    pub index: u64,
    pub pending: bool,
    pub part: Part,
    /// Its part of `Pieces::sorts`, and of `Pieces::hashes`.
    pub sort: Range<usize>,
    pub hashes: Range<usize>,
    pub ledger_id: &'a str,
    /// Its delivery id and its invocation's id.
    pub delivery: (&'a str, &'a str),
    pub body: Body<'a>,
}

#[derive(Default)]
pub struct Pieces<'a> {
    pub all: Vec<Piece<'a>>,
    pub sorts: Vec<u8>,
    pub hashes: Vec<Digest>,
}

impl<'a> Pieces<'a> {
    pub fn add_marked(&mut self, of: &Record<'a>, packed: Bytes<'a>) -> PyResult<()> {
        let (sort, first_hash) = (self.sorts.len(), self.hashes.len());
        append(&mut self.sorts, &of.sort())?;
        self.hashes.extend([of.identity_hash, of.key_hash, of.effect_hash]);
        self.all.push(Piece {
            span_id: of.span_id,
            parent_id: of.parent_id,
            start: of.start,
            end: of.end,
            index: of.index.unwrap_or_default(),
            pending: of.pending,
            part: Part::Marked,
            sort: sort..self.sorts.len(),
            hashes: first_hash..self.hashes.len(),
            ledger_id: of.ledger_id,
            delivery: (of.delivery_id, of.invocation_id),
            body: Body::Marked(packed),
        });
        Ok(())
    }

    /// As `in_order` in Python. None if two records with one id are not plainly one span.
    fn put_in_order(&mut self) -> Option<()> {
        self.all.sort_unstable_by_key(|piece| (piece.span_id, piece.pending));
        let mut are_copies = true;
        self.all.dedup_by(|copy, kept| {
            let is_its_start = copy.pending && !kept.pending;
            let is_in_place =
                (copy.start, copy.parent_id, copy.part) == (kept.start, kept.parent_id, kept.part);
            let has_its_id = copy.span_id == kept.span_id;
            are_copies &= !has_its_id || (is_in_place && (is_its_start || copy.body == kept.body));
            has_its_id
        });
        self.all.sort_unstable_by_key(|piece| (piece.start, piece.index, piece.span_id));
        are_copies.then_some(())
    }

    fn hashes_of(&self, piece: &Piece) -> &[Digest] {
        self.hashes.get(piece.hashes.clone()).unwrap_or_default()
    }
}

/// All that Python needs to fold a unit.
#[derive(Default, Serialize, Deserialize)]
struct Unit<'a> {
    #[serde(borrow)]
    records: Vec<(Body<'a>, Option<Labels<'a>>)>,
    parents: Vec<(SpanId, SpanId)>,
    seals: Vec<Seal<'a>>,
    /// Of its whole trace.
    has_layers: bool,
    has_tool_spans: bool,
}

#[pyfunction]
pub fn open_unit<'py>(py: Python<'py>, packed: &[u8]) -> PyResult<Bound<'py, PyAny>> {
    let unit: Unit = from_bytes(Bytes(packed))?;
    let layers = (unit.has_layers, unit.has_tool_spans);
    (unit.records, unit.parents, unit.seals, layers).into_pyobject(py).map(Bound::into_any)
}

/// `Plan` in `engine/units.py` describes these.
#[derive(FromPyObject)]
struct Routes {
    keys: Vec<usize>,
    writes: Vec<(usize, u8)>,
    deliveries: Vec<(usize, Vec<(String, usize)>)>,
    members: Vec<(usize, bool)>,
}

struct Plan {
    routes: Routes,
    of_python: Py<PyAny>,
    times_followed: std::cell::Cell<usize>,
}

/// A piece's place in its trace.
struct Placed<'r, 'a> {
    piece: &'r Piece<'a>,
    /// The nearest piece around it.
    inside: Option<SpanId>,
    seal: Option<&'r Seal<'a>>,
    /// The least number of the pieces that are known to be in its unit.
    unit: usize,
}

impl<'a> Placed<'_, 'a> {
    /// Another instrumentation's span has the delivery of the invocation around it.
    fn delivery(&self) -> (&'a str, &'a str) {
        let is_foreign = matches!(self.piece.part, Part::ToolSpan | Part::ClientSpan);
        let seal = self.seal.filter(|_| is_foreign);
        seal.map_or(self.piece.delivery, |seal| (seal.delivery_id, seal.invocation_id))
    }
}

/// One trace, with its pieces in order, and its links and seals in the order of their ids.
struct Trace<'r, 'a> {
    id: TraceId,
    pieces: &'r Pieces<'a>,
    by_id: HashMap<SpanId, usize>,
    links: &'r [&'r Link<'a>],
    seals: &'r [&'r Seal<'a>],
    tree: Option<Tree<'r, 'a>>,
    has_layers: bool,
    has_tool_spans: bool,
}

impl<'r, 'a> Trace<'r, 'a> {
    fn link(&self, id: SpanId) -> Option<&'r Link<'a>> {
        self.links.get(self.links.binary_search_by_key(&id, |link| link.span_id).ok()?).copied()
    }

    fn seal(&self, id: SpanId) -> Option<&'r Seal<'a>> {
        self.seals.iter().find(|seal| seal.span_id == id).copied()
    }

    fn ancestors(&self, piece: &Piece) -> impl Iterator<Item = SpanId> {
        let parent_of = |id: &SpanId| match self.by_id.get(id) {
            Some(&number) => self.pieces.all.get(number).map(|piece| piece.parent_id),
            None => self.link(*id).map(|link| link.parent_id),
        };
        std::iter::successors(Some(piece.parent_id), parent_of).take(MOST_ANCESTORS + 1)
    }

    /// By unit, and in order within each. None for a loop of parents, or two views of a parent.
    fn placed(&self) -> Option<Vec<Placed<'r, 'a>>> {
        let all = &self.pieces.all;
        let mut placed = Vec::with_capacity(all.len());
        let mut units = Partition((0..all.len()).collect());
        let mut first_with: HashMap<Digest, usize> = HashMap::default();
        // The call that ends last, of those so far.
        let mut in_flight: Option<(u64, usize)> = None;
        for (number, piece) in all.iter().enumerate() {
            let (mut inside, mut seal, mut depth) = (None, None, 0);
            for id in self.ancestors(piece) {
                inside = inside.or_else(|| self.by_id.contains_key(&id).then_some(id));
                (seal, depth) = (seal.or_else(|| self.seal(id)), depth + 1);
            }
            let has_two_parents =
                self.link(piece.span_id).is_some_and(|link| link.parent_id != piece.parent_id);
            if depth > MOST_ANCESTORS || has_two_parents || self.seal(piece.span_id).is_some() {
                return None;
            }
            units.join(number, inside.and_then(|id| self.by_id.get(&id).copied()));
            for hash in self.pieces.hashes_of(piece).iter().filter(|hash| !hash.is_none()) {
                units.join(number, Some(*first_with.entry(*hash).or_insert(number)));
            }
            if self.has_layers && !matches!(piece.part, Part::Request | Part::ClientSpan) {
                let overlapped = in_flight.filter(|(end, _)| piece.start <= *end);
                units.join(number, overlapped.map(|(_, other)| other));
                in_flight = in_flight.max(Some((piece.end.max(piece.start), number)));
            }
            placed.push(Placed { piece, inside, seal, unit: number });
        }
        for each in &mut placed {
            each.unit = units.least(each.unit);
        }
        placed.sort_by_key(|each| each.unit);
        Some(placed)
    }

    /// All of a unit but the values of its ids, hashes and times. Of those it has only which are
    /// equal, and the order of the times.
    fn sort_of(&self, unit: &[Placed<'r, 'a>], sort: &mut Vec<u8>) -> PyResult<()> {
        sort.clear();
        sort.extend([u8::from(self.has_layers), u8::from(self.has_tool_spans)]);
        let pieces = || unit.iter().map(|each| each.piece);
        let hashes = || pieces().flat_map(|piece| self.pieces.hashes_of(piece));
        let times = || pieces().flat_map(|piece| [piece.start, piece.end]);
        for each in unit {
            let (piece, (delivery_id, invocation_id)) = (each.piece, each.delivery());
            let first = |is_alike: &dyn Fn(&Placed) -> bool| unit.iter().position(is_alike);
            let alike = [
                first(&|other| Some(other.piece.span_id) == each.inside),
                first(&|other| other.piece.parent_id == piece.parent_id),
                first(&|other| other.piece.ledger_id == piece.ledger_id),
                first(&|other| other.delivery().0 == delivery_id),
                first(&|other| other.delivery().1 == invocation_id),
            ];
            let flags = [
                each.inside == Some(piece.parent_id),
                piece.parent_id.is_none(),
                self.link(piece.span_id).is_some(),
                self.link(piece.parent_id).is_some(),
                invocation_id.is_empty(),
            ];
            let own = Bytes(self.pieces.sorts.get(piece.sort.clone()).unwrap_or_default());
            let delivery = crate::rows::sort_of_delivery(delivery_id);
            append(sort, &(own, alike, flags, delivery, piece.hashes.len()))?;
        }
        for hash in hashes() {
            append(sort, &hashes().position(|other| other == hash).filter(|_| !hash.is_none()))?;
        }
        sort.extend(times().map(|time| times().filter(|other| *other < time).count() as u8));
        Ok(())
    }

    fn pack(&self, unit: &[Placed<'r, 'a>], packed: &mut Vec<u8>) -> PyResult<()> {
        let Self { has_layers, has_tool_spans, .. } = *self;
        let mut whole = Unit { has_layers, has_tool_spans, ..Unit::default() };
        for Placed { piece, seal, .. } in unit {
            let context = |tree: &Tree<'r, 'a>| tree.context(piece.span_id, piece.start, piece.end);
            whole.records.push((piece.body, self.tree.as_ref().and_then(context)));
            let around = self.ancestors(piece).take_while(|id| !self.by_id.contains_key(id));
            let links = [piece.span_id].into_iter().chain(around).filter_map(|id| self.link(id));
            whole.parents.extend(links.map(|link| (link.span_id, link.parent_id)));
            whole.seals.extend(seal.filter(|seal| !whole.seals.contains(seal)).cloned());
        }
        packed.clear();
        append(packed, &whole)
    }

    fn hashes_in(&self, unit: &[Placed]) -> Vec<Digest> {
        unit.iter().flat_map(|each| self.pieces.hashes_of(each.piece)).copied().collect()
    }
}

/// Sets of numbers that only ever merge.
struct Partition(Vec<usize>);

impl Partition {
    fn least(&self, mut number: usize) -> usize {
        while let Some(&less) = self.0.get(number).filter(|less| **less < number) {
            number = less;
        }
        number
    }

    fn join(&mut self, one: usize, other: Option<usize>) {
        let ends = [self.least(one), self.least(other.unwrap_or(one))];
        let least = ends.into_iter().min().unwrap_or(one);
        for number in ends.into_iter().chain([one]).chain(other) {
            if let Some(entry) = self.0.get_mut(number) {
                *entry = least;
            }
        }
    }
}

/// A unit beside a hash that it has rows for, and how many writes it would count there.
#[derive(Serialize, Deserialize)]
pub struct HashedUnit<'a> {
    pub hash: Digest,
    pub writes: u8,
    #[serde(borrow)]
    pub unit: Bytes<'a>,
}

/// As `Delivered`, with the name and the identity of each write that it would have there.
#[derive(Serialize, Deserialize)]
pub struct DeliveredUnit<'a> {
    pub delivery_id: &'a str,
    pub delivery: &'a str,
    pub calls: Vec<(&'a str, Digest)>,
    pub unit: Bytes<'a>,
}

/// Sends units on, by the plans for their sorts.
pub struct Router<'py> {
    plan_of: Bound<'py, PyAny>,
    plans: HashMap<Vec<u8>, Option<Rc<Plan>>>,
    sort: Vec<u8>,
    packed: Vec<u8>,
    pub by_key: Outbox,
    pub by_identity: Outbox,
    pub by_delivery: Outbox,
    pub members: Outbox,
}

impl<'py> Router<'py> {
    pub fn new(plan_of: Bound<'py, PyAny>, partitions: usize) -> Self {
        Self {
            plan_of,
            plans: HashMap::default(),
            sort: Vec::new(),
            packed: Vec::new(),
            by_key: Outbox::new(partitions),
            by_identity: Outbox::new(partitions),
            by_delivery: Outbox::new(partitions),
            members: Outbox::new(partitions),
        }
    }

    /// False if Python has to see the trace, and nothing of it has been sent.
    pub fn send<'r, 'a>(
        &mut self,
        id: TraceId,
        pieces: &'r mut Pieces<'a>,
        links: &'r [&'r Link<'a>],
        seals: &'r [&'r Seal<'a>],
    ) -> PyResult<bool> {
        let mut seal_ids = HashSet::default();
        let has_one_of_each = seals.len() <= MOST_PIECES
            && seals
                .iter()
                .all(|seal| seal_ids.insert(seal.span_id) || seals.first() == Some(seal));
        if pieces.put_in_order().is_none() || !has_one_of_each {
            return Ok(false);
        }
        let (pieces, all) = (&*pieces, &pieces.all);
        let has = |part| all.iter().any(|piece| piece.part == part);
        let trace = Trace {
            id,
            pieces,
            by_id: all.iter().map(|piece| piece.span_id).zip(0..).collect(),
            links,
            seals,
            tree: Tree::of(links, all.iter().map(|piece| (piece.span_id, piece.parent_id))),
            has_layers: has(Part::Hook) || has(Part::ToolSpan),
            has_tool_spans: has(Part::ToolSpan),
        };
        let Some(placed) = trace.placed() else { return Ok(false) };
        let mut planned = Vec::new();
        for unit in placed.chunk_by(|one, next| one.unit == next.unit) {
            let Some(plan) = self.plan_for(&trace, unit)? else { return Ok(false) };
            planned.push((unit, plan));
        }
        for (unit, plan) in planned {
            plan.times_followed.set(plan.times_followed.get() + 1);
            self.follow(&plan.routes, &trace, unit)?;
        }
        Ok(true)
    }

    fn plan_for<'r, 'a>(
        &mut self,
        trace: &Trace<'r, 'a>,
        unit: &[Placed<'r, 'a>],
    ) -> PyResult<Option<Rc<Plan>>> {
        if unit.len() > MOST_PIECES {
            return Ok(None);
        }
        trace.sort_of(unit, &mut self.sort)?;
        if let Some(known) = self.plans.get(&self.sort) {
            return Ok(known.clone());
        }
        trace.pack(unit, &mut self.packed)?;
        let deliveries: Vec<_> = unit.iter().map(Placed::delivery).collect();
        let example = (&*self.sort, &*self.packed, trace.hashes_in(unit), deliveries);
        let given = self.plan_of.call1(example)?;
        let plan = given.extract::<Option<Routes>>()?.map(|routes| {
            Rc::new(Plan { routes, of_python: given.unbind(), times_followed: 0.into() })
        });
        self.plans.insert(self.sort.clone(), plan.clone());
        Ok(plan)
    }

    fn follow<'r, 'a>(
        &mut self,
        routes: &Routes,
        trace: &Trace<'r, 'a>,
        unit: &[Placed<'r, 'a>],
    ) -> PyResult<()> {
        let trace_id = trace.id.hex();
        for &(number, is_operation) in &routes.members {
            let Some(&Placed { piece, .. }) = unit.get(number) else { continue };
            let (trace_id, span_id, start) = (trace.id, piece.span_id, piece.start);
            let member = Member { trace_id, span_id, start, is_operation, ..Member::default() };
            self.members.put_in_invocation(("", trace_id), &member)?;
        }
        if routes.keys.is_empty() && routes.writes.is_empty() && routes.deliveries.is_empty() {
            return Ok(());
        }
        trace.pack(unit, &mut self.packed)?;
        let (hashes, packed) = (trace.hashes_in(unit), Bytes(&self.packed));
        let put = |outbox: &mut Outbox, number: usize, writes| match hashes.get(number) {
            Some(&hash) => outbox.put(&hash.hex(), &HashedUnit { hash, writes, unit: packed }),
            None => Ok(()),
        };
        for &number in &routes.keys {
            put(&mut self.by_key, number, 0)?;
        }
        for &(number, writes) in &routes.writes {
            put(&mut self.by_identity, number, writes)?;
        }
        for (number, calls) in &routes.deliveries {
            let Some((delivery_id, invocation_id)) = unit.get(*number).map(Placed::delivery) else {
                continue;
            };
            let delivery = if invocation_id.is_empty() { ascii(&trace_id) } else { invocation_id };
            let calls =
                calls.iter().filter_map(|(name, hash)| Some((&**name, *hashes.get(*hash)?)));
            let row = DeliveredUnit { delivery_id, delivery, calls: calls.collect(), unit: packed };
            self.by_delivery.put(delivery_id.as_bytes(), &row)?;
        }
        Ok(())
    }

    /// Each plan that was followed, and how often.
    pub fn followed(&self) -> Vec<(&Py<PyAny>, usize)> {
        let plans = self.plans.values().flatten();
        let counted = plans.map(|plan| (&plan.of_python, plan.times_followed.get()));
        counted.filter(|(_, times)| *times > 0).collect()
    }
}
