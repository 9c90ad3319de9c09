//! The writes stage. An identity that plainly took effect at most once is only counted, and a key
//! that only one write has used is passed over.

use std::hash::Hash;

use foldhash::{HashMap, HashMapExt, HashSet};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::contract::{APPROVAL, APPROVED, FAILED, OWN_ERROR, SUCCESS, WRITE};
use crate::rows::{Digest, Hashed, Record, from_hex, unpack};

#[derive(Default, IntoPyObject)]
struct Sifted<'a> {
    // These two are handed to Python.
    by_identity: Vec<Record<'a>>,
    by_key: Vec<Record<'a>>,
    // These two count what was set aside.
    identities: usize,
    writes: usize,
}

#[pyfunction]
#[pyo3(signature = (*, wanted, wanted_names, by_identity = vec![], by_key = vec![]))]
pub fn sift_writes<'py>(
    py: Python<'py>,
    wanted: HashSet<String>,
    wanted_names: HashSet<String>,
    by_identity: Vec<PyBackedBytes>,
    by_key: Vec<PyBackedBytes>,
) -> PyResult<Bound<'py, PyAny>> {
    let digests = wanted.iter().filter_map(|hash| from_hex(hash.as_bytes()));
    let wanted: HashSet<Digest> = digests.map(Digest).collect();
    let (mut sifted, mut stories) = (Sifted::default(), HashSet::default());
    each_group(
        &unpack(&by_identity)?,
        |row| (row.hash, row.name),
        |first, others| {
            let is_wanted = wanted.contains(&first.hash) || wanted_names.contains(first.name);
            if !is_wanted && others.is_empty() && first.is_plain_alone {
                sifted.set_aside(1);
                return Ok(());
            }
            let group = records_of(first, others)?;
            let mut records = Vec::from_iter(&group);
            let is_plain = !is_wanted
                && (is_plain(&records)
                    || story_of_own_errors(&mut records).is_some_and(|x| !stories.insert(x)));
            if !is_plain {
                sifted.by_identity.extend(group);
            } else {
                sifted.set_aside(group.iter().filter(|record| record.kind == WRITE).count());
            }
            Ok(())
        },
    )?;
    each_group(
        &unpack(&by_key)?,
        |row| row.hash,
        |first, others| {
            let is_wanted = wanted.contains(&first.hash);
            if is_wanted || !others.is_empty() {
                let group = records_of(first, others)?;
                if is_wanted || !is_one_write(&Vec::from_iter(&group)) {
                    sifted.by_key.extend(group);
                }
            }
            Ok(())
        },
    )?;
    sifted.into_pyobject(py).map(Bound::into_any)
}

impl Sifted<'_> {
    fn set_aside(&mut self, writes: usize) {
        self.identities += 1;
        self.writes += writes;
    }
}

/// Nearly every group is one row, so its first is given apart from the list of any others.
fn each_group<'a, K: Hash + Eq>(
    rows: &[Hashed<'a>],
    key: impl Fn(&Hashed<'a>) -> K,
    mut take: impl FnMut(&Hashed<'a>, &[&Hashed<'a>]) -> PyResult<()>,
) -> PyResult<()> {
    let mut places: HashMap<K, usize> = HashMap::with_capacity(rows.len());
    let mut groups: Vec<(&Hashed, Vec<&Hashed>)> = Vec::with_capacity(rows.len());
    for row in rows {
        let place = *places.entry(key(row)).or_insert(groups.len());
        match groups.get_mut(place) {
            Some((_, others)) => others.push(row),
            None => groups.push((row, Vec::new())),
        }
    }
    groups.iter().try_for_each(|(first, others)| take(first, others))
}

fn records_of<'a>(first: &Hashed<'a>, others: &[&Hashed<'a>]) -> PyResult<Vec<Record<'a>>> {
    [first].iter().chain(others).map(|row| row.record.unpack()).collect()
}

/// It has no finding, and nothing is taken on trust.
pub fn is_plain(group: &[&Record]) -> bool {
    is_at_most_one_effect(group) && group.iter().all(|record| record.basis.is_empty())
}

/// A failure by the write's own error has no finding, but is named among the assumptions. This is
/// all that those sentences depend on, so Python needs only one group with each story.
fn story_of_own_errors<'a>(group: &mut [&Record<'a>]) -> Option<Vec<[Option<&'a str>; 4]>> {
    group.sort_unstable_by_key(|record| record.start);
    let is_simple = is_at_most_one_effect(group)
        && group.iter().all(|x| x.basis.is_empty() || (x.status, x.basis) == (FAILED, OWN_ERROR))
        && group.is_sorted_by(|one, next| one.start < next.start)
        && all_agree(group, |x| {
            (x.per_invocation, x.delivery_id, x.invocation_id, x.parent_id == Default::default())
        });
    let told = |x: &&Record<'a>| [Some(x.name), Some(x.status), Some(x.basis), x.error];
    is_simple.then(|| group.iter().map(told).collect())
}

/// In one trace: at most one success, and else only failures and approvals that were given.
fn is_at_most_one_effect(group: &[&Record]) -> bool {
    let count =
        |kind, status| group.iter().filter(|x| (x.kind, x.status) == (kind, status)).count();
    let (successes, failures) = (count(WRITE, SUCCESS), count(WRITE, FAILED));
    successes <= 1
        && successes + failures > 0
        && successes + failures + count(APPROVAL, APPROVED) == group.len()
        && group.iter().all(|record| !record.identity_hash.is_none())
        && all_agree(group, |record| (record.trace_id, record.run_id, record.environment))
}

fn is_one_write(group: &[&Record]) -> bool {
    let may_be_several = group.iter().any(|record| record.per_invocation);
    !may_be_several && all_agree(group, |record| (record.name, record.identity_hash))
}

fn all_agree<'a, T: PartialEq>(group: &[&Record<'a>], on: impl Fn(&Record<'a>) -> T) -> bool {
    group.is_sorted_by(|one, next| on(one) == on(next))
}
