//! The keys stage and the writes stage. An identity that plainly took effect at most once is only
//! counted. A key that only one write has used is passed over, and so is a delivery id that came
//! only once, or always with the same writes.

use std::hash::Hash;
use std::iter::once;

use foldhash::{HashMap, HashMapExt, HashSet};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::contract::{APPROVAL, APPROVED, FAILED, OWN_ERROR, SUCCESS, WRITE};
use crate::repeats::{Thinning, thinned};
use crate::rows::{Delivered, Digest, Hashed, PackedRecord, Record, from_hex, unpack};

#[derive(Default, IntoPyObject)]
struct Sifted<'a> {
    // These three are handed to Python.
    by_identity: Vec<Record<'a>>,
    by_delivery: Vec<Record<'a>>,
    finished: Vec<&'a str>,
    /// By a record's place in `by_identity`: how many like it were left out.
    left_out: Vec<(usize, usize)>,
    // These two count what was set aside.
    identities: usize,
    writes: usize,
}

#[pyfunction]
#[pyo3(signature = (*, wanted, by_key = vec![]))]
pub fn sift_keys<'py>(
    py: Python<'py>,
    wanted: HashSet<String>,
    by_key: Vec<PyBackedBytes>,
) -> PyResult<Bound<'py, PyAny>> {
    let (wanted, mut handed) = (digests(&wanted), Vec::new());
    each_group(
        &unpack(&by_key)?,
        |row| row.hash,
        |first, others| {
            let is_wanted = wanted.contains(&first.hash);
            if is_wanted || !(others.is_empty() || is_one_write(packed_of(first, others))?) {
                handed.extend(records_of(first, others)?);
            }
            Ok(())
        },
    )?;
    handed.into_pyobject(py)
}

/// `deliveries` are those that Python has a write of, each after its delivery id.
#[pyfunction]
#[pyo3(signature = (
    *, wanted, wanted_names, deliveries, thinning,
    by_identity = vec![], by_delivery = vec![], finished = vec![]
))]
#[expect(clippy::too_many_arguments)]
pub fn sift_writes<'py>(
    py: Python<'py>,
    wanted: HashSet<String>,
    wanted_names: HashSet<String>,
    deliveries: HashSet<(String, String)>,
    thinning: Thinning,
    by_identity: Vec<PyBackedBytes>,
    by_delivery: Vec<PyBackedBytes>,
    finished: Vec<PyBackedBytes>,
) -> PyResult<Bound<'py, PyAny>> {
    let (wanted, mut sifted) = (digests(&wanted), Sifted::default());
    each_group(
        &unpack(&by_identity)?,
        |row| (row.hash, row.name),
        |first, others| {
            let is_wanted = wanted.contains(&first.hash) || wanted_names.contains(first.name);
            if !is_wanted && others.is_empty() && first.is_plain_alone {
                sifted.set_aside(1);
                return Ok(());
            }
            if others.len() > thinning.most_listed
                && !(first.hash.is_none() || wanted_names.contains(first.name))
                && let Some(kept) =
                    thinned(py, (first.hash, first.name), packed_of(first, others), &thinning)?
            {
                sifted.hand_over_thinned(kept);
                return Ok(());
            }
            let group = records_of(first, others)?;
            if is_wanted || !is_plain(&Vec::from_iter(&group)) {
                sifted.by_identity.extend(group);
            } else {
                sifted.set_aside(group.iter().filter(|record| record.kind == WRITE).count());
            }
            Ok(())
        },
    )?;
    let rows: Vec<Delivered> = unpack(&by_delivery)?;
    let of_python = deliveries.iter().map(|(id, delivery)| (&**id, &**delivery));
    let of_ours = rows.iter().map(|row| (row.delivery_id, row.delivery));
    let ids = with_several(of_ours.chain(of_python.clone()));
    let mut again = Vec::new();
    for row in rows.iter().filter(|row| ids.contains(row.delivery_id)) {
        let Record { name, identity_hash, .. } = row.record.unpack()?;
        again.push(((row.delivery_id, name), identity_hash, row));
    }
    // A call can be doubted only if its name came in several deliveries, with several identities.
    let repeated = with_several(again.iter().map(|&(call, _, row)| (call, row.delivery)));
    let varied = with_several(again.iter().map(|&(call, identity, _)| (call, identity)));
    let in_python: HashSet<_> = of_python.map(|(id, _)| id).collect();
    for (call, _, row) in again {
        if in_python.contains(call.0) || (repeated.contains(&call) && varied.contains(&call)) {
            sifted.by_delivery.push(row.record.unpack()?);
        }
    }
    let finished: Vec<(&str, &str)> = unpack(&finished)?;
    let ids: HashSet<_> =
        sifted.by_delivery.iter().map(|x| x.delivery_id).chain(in_python).collect();
    sifted.finished = finished.iter().filter(|x| ids.contains(x.0)).map(|x| x.1).collect();
    sifted.into_pyobject(py).map(Bound::into_any)
}

pub fn digests(hashes: &HashSet<String>) -> HashSet<Digest> {
    hashes.iter().filter_map(|hash| from_hex(hash.as_bytes())).map(Digest).collect()
}

/// The keys that come with more than one value.
pub fn with_several<K: Copy + Hash + Eq, V: Copy + Eq>(
    pairs: impl Iterator<Item = (K, V)>,
) -> HashSet<K> {
    let mut first = HashMap::new();
    let others = pairs.filter(|&(key, value)| *first.entry(key).or_insert(value) != value);
    others.map(|(key, _)| key).collect()
}

impl<'a> Sifted<'a> {
    fn hand_over_thinned(&mut self, kept: Vec<(Record<'a>, usize)>) {
        for (record, left_out) in kept {
            self.left_out.extend((left_out > 0).then_some((self.by_identity.len(), left_out)));
            self.by_identity.push(record);
        }
    }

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
    packed_of(first, others).map(PackedRecord::unpack).collect()
}

fn packed_of<'a>(
    first: &Hashed<'a>,
    others: &[&Hashed<'a>],
) -> impl Iterator<Item = PackedRecord<'a>> {
    once(first.record).chain(others.iter().map(|row| row.record))
}

/// It has no finding, and nothing is taken on trust. A write's own error matters only beside another
/// attempt.
pub fn is_plain(group: &[&Record]) -> bool {
    let is_lone_error = matches!(group, [x] if (x.status, x.basis) == (FAILED, OWN_ERROR));
    is_at_most_one_effect(group) && (is_lone_error || group.iter().all(|x| x.basis.is_empty()))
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

fn is_one_write<'a>(group: impl Iterator<Item = PackedRecord<'a>>) -> PyResult<bool> {
    let mut first = None;
    for packed in group {
        let Record { name, identity_hash, per_invocation, .. } = packed.unpack()?;
        if per_invocation || *first.get_or_insert((name, identity_hash)) != (name, identity_hash) {
            return Ok(false);
        }
    }
    Ok(true)
}

fn all_agree<'a, T: PartialEq>(group: &[&Record<'a>], on: impl Fn(&Record<'a>) -> T) -> bool {
    group.is_sorted_by(|one, next| on(one) == on(next))
}
