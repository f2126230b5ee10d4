//! One suite for every provider. The far end is a second process, except on `sim`, where it is a thread.
//!
//! `FARSIDE_TEST_PROVIDERS` lists the providers, separated by spaces; by default `shm`, `tcp` and each `sim`.
//! `A|B` gives the near end A and the far end B. `FARSIDE_TEST_SMALL=1` shrinks the work, for emulated devices.
//! `FARSIDE_TEST_FULL=1` raises the counts, which takes minutes, and prints what it measures on the way.

mod atomics;
mod bed;
mod child;
mod churn;
mod contexts;
mod crowd;
mod cuts;
mod data;
mod device;
mod far;
mod frozen;
#[cfg(feature = "cuda")]
mod gpu;
mod idle;
mod input;
mod loss;
mod machine;
mod neighbours;
mod network;
mod notifications;
mod rails;
mod regions;
mod revocation;
mod soak;
mod withheld;

use bed::Bed;
use libtest_mimic::{Arguments, Completion, Trial};

/// A test. It passes by returning `Ok`; `Err` skips it, and says why.
type Case = (&'static str, fn(&Bed) -> Outcome);
type Outcome = Result<(), &'static str>;

/// Lists a module's tests as `CASES`.
#[macro_export]
macro_rules! cases {
    ($($test:ident),* $(,)?) => {
        pub const CASES: &[$crate::Case] = &[$((stringify!($test), $test)),*];
    };
}

const MODULES: &[(&str, &[Case])] = &[
    ("atomics", atomics::CASES),
    ("churn", churn::CASES),
    ("contexts", contexts::CASES),
    ("crowd", crowd::CASES),
    ("data", data::CASES),
    ("device", device::CASES),
    ("frozen", frozen::CASES),
    #[cfg(feature = "cuda")]
    ("gpu", gpu::CASES),
    ("idle", idle::CASES),
    ("input", input::CASES),
    ("loss", loss::CASES),
    ("neighbours", neighbours::CASES),
    ("network", network::CASES),
    ("notifications", notifications::CASES),
    ("rails", rails::CASES),
    ("regions", regions::CASES),
    ("revocation", revocation::CASES),
    ("soak", soak::CASES),
    ("withheld", withheld::CASES),
];

fn main() {
    child::run_if_child();
    let built = [("shm", cfg!(feature = "shm")), ("tcp", cfg!(feature = "tcp"))];
    let default = built.iter().filter(|provider| provider.1).map(|provider| provider.0).chain(bed::SIMS);
    let providers = std::env::var("FARSIDE_TEST_PROVIDERS").unwrap_or_else(|_| default.collect::<Vec<_>>().join(" "));
    let mut trials = Vec::new();
    for provider in providers.split_whitespace() {
        for (module, cases) in MODULES {
            for &(name, test) in *cases {
                let bed = Bed::new(provider);
                let run = move || Ok(test(&bed).map_or_else(Completion::ignored_with, |()| Completion::Completed));
                trials.push(Trial::ignorable_test(format!("{provider}::{module}::{name}"), run));
            }
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}
