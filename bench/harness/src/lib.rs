//! The part of the benchmark that runs inside each contender's processes. It draws the batches, keeps the clock and
//! verifies the data, so that every library is timed by the same code. `bench/drivers/driver.h` is its contract.

mod board;
pub mod driver;
pub mod orders;
mod plan;
pub mod shape;
mod side;
mod turn;

pub use board::Board;

/// Obeys the benchmark, which is at the other end of standard input, until that ends. Then exits.
///
/// # Safety
/// `driver` does what `driver.h` says.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bench_serve(driver: &driver::Driver) -> ! {
    let failure = side::obey(driver).err();
    failure.iter().for_each(|error| eprintln!("error: {error:#}"));
    std::process::exit(failure.is_some().into())
}
