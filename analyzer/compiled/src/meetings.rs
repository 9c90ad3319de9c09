//! The units of the keys stage and the writes stage. One that shares its hash or its delivery id
//! with nothing else is only counted, and is never folded.

use foldhash::{HashMap, HashSet};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::rows::{Delivered, Digest, Hashed, unpack};
use crate::units::{DeliveredUnit, HashedUnit};
use crate::writes::{digests, with_several};

#[derive(Default, IntoPyObject)]
struct Met<'a> {
    // These two are handed to Python, each unit beside its hash or its delivery id.
    by_hash: Vec<(Digest, &'a [u8])>,
    by_delivery: Vec<(&'a str, &'a [u8])>,
    /// How many the others would count, each of an identity of its own.
    writes: usize,
}

/// `wanted` and `deliveries` are those that Python has rows for. With None, it wants every hash.
#[pyfunction]
#[pyo3(signature = (*, wanted, deliveries, units, delivered_units, hashed, by_delivery))]
pub fn sift_units<'py>(
    py: Python<'py>,
    wanted: Option<HashSet<String>>,
    deliveries: HashSet<(String, String)>,
    units: Vec<PyBackedBytes>,
    delivered_units: Vec<PyBackedBytes>,
    hashed: Vec<PyBackedBytes>,
    by_delivery: Vec<PyBackedBytes>,
) -> PyResult<Bound<'py, PyAny>> {
    let (units, mut met): (Vec<HashedUnit>, _) = (unpack(&units)?, Met::default());
    let of_records = unpack::<Hashed>(&hashed)?.into_iter().map(|row| row.hash);
    let of_python = wanted.iter().flat_map(digests);
    let mut times: HashMap<Digest, usize> = HashMap::default();
    for hash in units.iter().map(|row| row.hash).chain(of_records).chain(of_python) {
        *times.entry(hash).or_default() += 1;
    }
    for row in &units {
        if wanted.is_some() && times.get(&row.hash) == Some(&1) {
            met.writes += usize::from(row.writes);
        } else {
            met.by_hash.push((row.hash, row.unit.0));
        }
    }
    let units: Vec<DeliveredUnit> = unpack(&delivered_units)?;
    let records: Vec<Delivered> = unpack(&by_delivery)?;
    let of_units = units.iter().map(|row| (row.delivery_id, row.delivery));
    let of_records = records.iter().map(|row| (row.delivery_id, row.delivery));
    let others = of_records.chain(deliveries.iter().map(|(id, delivery)| (&**id, &**delivery)));
    let ids = with_several(of_units.chain(others.clone()));
    let again = || units.iter().filter(|row| ids.contains(row.delivery_id));
    // As in `sift_writes`, a call can be doubted only if its name came with several identities.
    let calls = again().flat_map(|row| row.calls.iter().map(|x| ((row.delivery_id, x.0), x.1)));
    let varied = with_several(calls).into_iter().map(|(id, _)| id);
    let doubted: HashSet<_> =
        others.map(|(id, _)| id).filter(|id| ids.contains(id)).chain(varied).collect();
    let handed = again().filter(|row| doubted.contains(row.delivery_id));
    met.by_delivery = handed.map(|row| (row.delivery_id, row.unit.0)).collect();
    met.into_pyobject(py).map(Bound::into_any)
}
