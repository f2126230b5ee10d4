//! Farside's chores.

fn main() {}
