#![no_main]

use farside_fuzz::{parsers::address, sow};

libfuzzer_sys::fuzz_target!(init: sow("address", address::seeds()), |input: &[u8]| {
    address::check(input);
});
