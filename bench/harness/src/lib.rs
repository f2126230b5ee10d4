//! The part of the benchmark that runs inside each contender.
