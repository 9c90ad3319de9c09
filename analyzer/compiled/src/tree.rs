//! The labels that a record takes from the spans around it, as `dialects/context.py` has it.

use std::collections::BTreeMap;

use foldhash::HashMap;

use crate::rows::{Labelled, Labels, Link, SpanId};

const MAX_DEPTH: usize = 1000;

/// A trace that has labelled spans.
pub struct Tree<'r, 'a> {
    parents: HashMap<SpanId, SpanId>,
    labelled: Vec<&'r Labelled<'a>>,
}

impl<'r, 'a> Tree<'r, 'a> {
    /// The links are in the order of their ids. `records` has the id and the parent of each.
    pub fn of(
        links: &[&'r Link<'a>],
        records: impl Iterator<Item = (SpanId, SpanId)>,
    ) -> Option<Self> {
        let labelled: Vec<_> = links.iter().filter_map(|link| link.labelled.as_ref()).collect();
        let of_links = links.iter().map(|link| (link.span_id, link.parent_id));
        (!labelled.is_empty())
            .then(|| Self { parents: of_links.chain(records).collect(), labelled })
    }

    pub fn context(&self, span_id: SpanId, start: u64, end: u64) -> Option<Labels<'a>> {
        let (mut values, mut at) = (Labels::new(), span_id);
        for _ in 0..MAX_DEPTH {
            let place = self.labelled.binary_search_by_key(&at, |span| span.span_id).ok();
            let labels = place.and_then(|place| self.labelled.get(place));
            for (&name, &value) in labels.iter().flat_map(|span| &span.values) {
                values.entry(name).or_insert(value);
            }
            let Some(&parent) = self.parents.get(&at) else { break };
            at = parent;
        }
        if at != SpanId(0) && self.labelled.len() <= MAX_DEPTH {
            values = self.agreed_around(start, end).chain(values).collect();
        }
        (!values.is_empty()).then_some(values)
    }

    /// The labels on which all the spans that were open throughout agree.
    fn agreed_around(&self, start: u64, end: u64) -> impl Iterator<Item = (&'a str, &'a str)> {
        let mut seen: BTreeMap<&str, Option<&str>> = BTreeMap::new();
        let around = self.labelled.iter().filter(|span| span.start <= start && end <= span.end);
        for (&name, &value) in around.flat_map(|span| &span.values) {
            seen.entry(name).or_insert(Some(value)).take_if(|known| *known != value);
        }
        seen.into_iter().filter_map(|(name, value)| Some((name, value?)))
    }
}
