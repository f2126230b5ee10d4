//! Times Farside beside its peers and the machine's limits. `cargo xtask bench` builds and runs this.

fn main() {}
