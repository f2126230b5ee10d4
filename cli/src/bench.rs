//! `farside bench`: times and verifies transfers from this process, the initiator, to another, the target.

mod batches;
mod link;
mod machine;
mod options;
mod protocol;
mod report;
mod small;
mod target;
mod timing;
mod workload;

use anyhow::{Result, ensure};
use farside::Launcher;
use link::{Link, SecondProcess};
pub use machine::spare_memory;
pub use options::Options;
use options::Suite;
use report::Report;
use std::{io, process::Command, thread};
use workload::{Shape, Workload};

/// Larger than any cache, so that the data is cold.
const REGION: usize = 1 << 30;
/// Room for the small messages and the grants, whatever the shape.
const MIN_REGION: usize = 4096;

pub fn run(options: &Options, relaunch: impl FnOnce() -> io::Result<Command>) -> Result<()> {
    let custom = options.shape()?;
    if options.address.is_none() && !options.second_process && farside::is_launched() {
        let launcher = farside::launcher()?;
        if launcher.size() > 1 {
            return in_job(options, custom, launcher);
        }
        launcher.finish()?;
    }
    let engine = options.engine(false).open()?;
    if options.second_process || (options.listen.is_some() && options.address.is_none()) {
        return target::serve(&engine, options.second_process);
    }
    let (_second_process, address) = match &options.address {
        Some(address) => (None, address.clone()),
        None => SecondProcess::start(relaunch, options).map(|(process, address)| (Some(process), address))?,
    };
    measure(options, custom, &Link::new(&engine, engine.connect(address)?))
}

/// The first rank is the initiator, and the last, which is on another host if any is, the target.
fn in_job(options: &Options, custom: Option<Shape>, launcher: impl Launcher + 'static) -> Result<()> {
    let last = launcher.size() - 1;
    let job = options.engine(launcher.rank() == last).join_with(launcher)?;
    thread::scope(|scope| {
        let outcome = match job.rank() {
            0 => job
                .peer(last)
                .map_err(Into::into)
                .and_then(|peer| measure(options, custom, &Link::new(job.engine(), peer.clone()))),
            rank if rank == last => {
                // It serves until leaving closes the engine, which is once the initiator has left too.
                let serve = || target::answer(job.engine()).map_err(|error| job.abort(1, &error.to_string()));
                thread::Builder::new().spawn_scoped(scope, serve).map(drop).map_err(Into::into)
            }
            _ => Ok(()),
        };
        let left = job.leave();
        outcome.and(left.map_err(Into::into))
    })
}

fn measure(options: &Options, custom: Option<Shape>, link: &Link) -> Result<()> {
    let region = region_size(options, custom, link.room()?)?;
    let shapes = custom.map_or_else(|| Shape::kv(region), |shape| vec![shape]);

    let mut report = Report::start(options, link.peer.path(), region)?;
    let transfers = options.includes(Suite::Batches) || options.includes(Suite::Messages);
    for &memory in options.memory.iter().filter(|_| transfers) {
        report.progress(format_args!("preparing {memory} memory"));
        let buffers = link.buffers(memory, region)?;
        if options.includes(Suite::Batches) {
            for (op, &shape) in options.op.iter().flat_map(|&op| shapes.iter().map(move |shape| (op, shape))) {
                let workload = Workload { shape, region };
                let progress = |done: f64| report.progress(format_args!("{op} {shape}: {:.0}%", done * 100.0));
                report.add(batches::measure(link, &buffers, op, workload, options, progress)?)?;
            }
        }
        if options.includes(Suite::Messages) {
            for message in small::Message::ALL {
                report.progress(format_args!("{message}"));
                report.add(small::message(link, &buffers, message, options.duration)?)?;
            }
        }
    }
    if options.includes(Suite::Grants) {
        report.progress(format_args!("grants"));
        small::grants(&link.engine, region, options.duration)?.into_iter().try_for_each(|row| report.add(row))?;
    }
    report.finish()
}

/// The size of each side's region, given that each has `room` bytes of memory to spare.
fn region_size(options: &Options, custom: Option<Shape>, room: usize) -> Result<usize> {
    let least = custom.map_or(MIN_REGION, |shape| shape.bytes().max(MIN_REGION));
    let comfortable = 1 << (room / 4).max(1).ilog2();
    let region = options.region.unwrap_or(REGION.min(comfortable).max(least));
    let size = crate::units::size;
    ensure!(region >= least, "a region of {} is too small; use --region {least} or more", size(region));
    ensure!(
        region <= room,
        "each side needs a region of {}, but has only {} MiB to spare; use a smaller --region or batch",
        size(region),
        room >> 20
    );
    Ok(region)
}
