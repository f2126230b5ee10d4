#![no_main]

use farside_fuzz::{parsers::descriptor, sow};

libfuzzer_sys::fuzz_target!(init: sow("descriptor", descriptor::seeds()), |input: &[u8]| {
    descriptor::check(input);
});
