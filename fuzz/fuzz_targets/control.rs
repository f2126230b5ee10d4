#![no_main]

use farside_fuzz::{parsers::control, sow};

libfuzzer_sys::fuzz_target!(init: sow("control", control::seeds()), |input: &[u8]| {
    control::check(input);
});
