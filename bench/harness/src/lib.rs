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

/// The exit status of a process whose library gave a wrong result.
pub const WRONG: i32 = 3;

/// Obeys the benchmark, which is at the other end of standard input, until that ends. Then exits.
///
/// # Safety
/// `driver` does what `driver.h` says.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bench_serve(driver: &driver::Driver) -> ! {
    std::process::exit(side::obey(driver).map_or_else(
        |error| {
            eprintln!("error: {error:#}");
            if error.is::<turn::Wrong>() { WRONG } else { 1 }
        },
        |()| 0,
    ))
}
