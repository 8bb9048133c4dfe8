//! The C API. It converts arguments and maps errors, and holds no logic of its own.
//!
//! Every function has one contract, which the header states: a pointer that is no handle is null,
//! or valid for the size that comes with it.

#![allow(non_camel_case_types, reason = "these are the names in C")]
#![allow(clippy::missing_safety_doc, reason = "the contract is stated once, above")]

mod arguments;
mod devices;
mod entry;
mod handles;
mod operations;
mod programs;
mod tensors;
