//! Fuzzers for each parser that we wrote. The checks are those of the `model` tests, which CI runs on seeded mutations.
//!
//! With a nightly toolchain and `cargo install cargo-fuzz`, from the repository's root:
//!
//! ```text
//! cargo +nightly fuzz list
//! cargo +nightly fuzz run requests -- -max_total_time=60
//! ```
//!
//! They open sockets only to engines of their own process. Keep what they find as a test in `farside/tests/model`.

#[path = "../../farside/tests/model/parsers.rs"]
pub mod parsers;

use std::{fs, path::Path};

/// Puts valid inputs into the target's corpus, which libFuzzer reads next.
pub fn sow(target: &str, seeds: Vec<Vec<u8>>) {
    let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(target);
    fs::create_dir_all(&corpus).unwrap();
    for (number, seed) in seeds.iter().enumerate() {
        fs::write(corpus.join(format!("seed-{number}")), seed).unwrap();
    }
}
