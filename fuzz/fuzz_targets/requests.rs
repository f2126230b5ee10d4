#![no_main]

use farside_fuzz::{parsers::stream::requests, sow};

libfuzzer_sys::fuzz_target!(init: sow("requests", requests::seeds()), |input: &[u8]| {
    requests::check(input);
});
