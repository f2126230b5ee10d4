#![no_main]

use farside_fuzz::{parsers::stream::replies, sow};

libfuzzer_sys::fuzz_target!(init: sow("replies", replies::seeds()), |input: &[u8]| {
    replies::check(input);
});
