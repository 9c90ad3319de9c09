//! The compiled part of the analyzer. It decodes OTLP, partitions the rows, and sets aside the
//! groups about which there is plainly nothing to say.
//!
//! It makes no finding. Any document, span or group that it is unsure of is handed to Python, which
//! gives the same report with or without this module. `engine/decoding.py` and `engine/sifting.py`
//! are its only callers, and `_compiled.pyi` has its types.

mod contract;
mod cursor;
mod decoder;
mod document;
mod forms;
mod invocations;
mod json;
mod layer_rows;
mod layers;
mod mapper;
mod meetings;
mod openings;
mod protobuf;
mod repeats;
mod rows;
mod traces;
mod tree;
mod units;
mod vocabulary;
mod writes;

#[pyo3::pymodule]
mod _compiled {
    #[pymodule_export]
    use crate::{
        decoder::Decoder, invocations::sift_invocations, meetings::sift_units, traces::sift_traces,
        units::open_unit, writes::sift_keys, writes::sift_writes,
    };
}
