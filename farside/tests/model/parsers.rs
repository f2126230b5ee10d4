//! Bad input for each parser that we wrote. `fuzz/` feeds the same functions from libFuzzer.
//!
//! Each module has `seeds`, which are valid inputs, and `check`, which panics if an input breaks a promise and returns
//! whether it was accepted.

#[path = "parsers/address.rs"]
pub mod address;
#[path = "parsers/caller.rs"]
pub mod caller;
#[path = "parsers/control.rs"]
pub mod control;
#[path = "parsers/descriptor.rs"]
pub mod descriptor;
#[path = "parsers/stream.rs"]
pub mod stream;

use farside_wire::envelope::{self, Kind};
use serde::{Serialize, Serializer, ser::SerializeTuple};

/// `body` as it is, behind a valid checksum.
fn seal(kind: Kind, body: &[u8]) -> Vec<u8> {
    struct Bare<'a>(&'a [u8]);
    impl Serialize for Bare<'_> {
        fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            let mut tuple = serializer.serialize_tuple(self.0.len())?;
            self.0.iter().try_for_each(|byte| tuple.serialize_element(byte))?;
            tuple.end()
        }
    }
    envelope::seal(kind, &Bare(body))
}

/// A value as control messages and envelopes hold it. A tuple stands for a struct, and a `u32` first for a variant.
pub fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).unwrap()
}
