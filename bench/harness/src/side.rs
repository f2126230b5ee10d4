//! One process of a contender: its library, its region, and the orders that it obeys.

use crate::{
    Board,
    driver::{self, Batch, Driver, Setup},
    orders::{Line, Load, Opened, Opening, Order, Stage},
    plan::Step,
};
use anyhow::{Result, bail};
use farside_verbs_core::Memory;
use fastrand::Rng;
use std::{
    ffi::{CStr, CString},
    io,
    os::fd::AsFd,
    ptr, slice,
    time::Instant,
};

pub struct Side<'a> {
    pub driver: &'a Driver,
    pub board: Board,
    pub rank: usize,
    pub stage: Stage,
    /// The address of the region, which is never freed.
    region: usize,
}

pub fn obey(driver: &Driver) -> Result<()> {
    // A library that hangs would otherwise spin for ever.
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
    let mut line = Line::new(io::stdin().as_fd().try_clone_to_owned()?.into());
    let Some(Order::Open(opening)) = line.receive(None)? else {
        bail!("this is a driver; `cargo xtask bench` runs it")
    };
    let (side, opened) = Side::open(driver, opening)?;
    line.send(&opened)?;
    while let Some(order) = line.receive(None)? {
        match order {
            Order::Open(_) => bail!("it is open already"),
            Order::Connect(cards) => {
                let since = Instant::now();
                for (peer, card) in (0..).zip(&cards) {
                    // SAFETY: the card is that long.
                    unsafe { (driver.connect)(peer, card.as_ptr(), card.len() as u64) };
                }
                let took = since.elapsed();
                side.board.leave();
                side.serve(driver::WATCH, true, || {});
                line.send(&took)
            }
            Order::Touch(works) => {
                if works {
                    side.touch_peers();
                    side.board.leave();
                }
                side.serve(driver::WATCH, true, || {});
                line.send(&())
            }
            Order::Stamp(load, seed) => {
                side.blocks(&load, seed, true, |block, rng| rng.fill(block));
                line.send(&())
            }
            Order::Check(load, seed) => {
                let (mut wrong, mut wanted) = (None, Vec::new());
                side.blocks(&load, seed, false, |block, rng| {
                    wanted.resize(block.len(), 0);
                    rng.fill(&mut wanted);
                    wrong = wrong.or((*block != wanted).then(|| block.as_ptr().addr() - side.region));
                });
                line.send(&wrong)
            }
            Order::Turn(turn) => line.send(&side.take(&turn)?),
        }?;
    }
    Ok(())
}

impl<'a> Side<'a> {
    fn open(driver: &'a Driver, Opening { host, rank, board, allocates, stage }: Opening) -> Result<(Self, Opened)> {
        rustix::thread::disable_transparent_huge_pages(!stage.huge_pages)?;
        let (host, peers) = (CString::new(host)?.into_raw(), if rank == 0 { stage.targets as u64 } else { 1 });
        let since = Instant::now();
        let version = (driver.open)(&Setup { host, lanes: stage.lanes, peers, rank: rank as u64 });
        let open = since.elapsed();

        let touch = |start: *mut u8| {
            // SAFETY: the region is that long, and no peer has it yet.
            (0..stage.region as usize).step_by(4096).for_each(|at| unsafe { start.add(at).write_volatile(1) });
            start
        };
        let own = (!allocates).then(|| Memory::private(stage.region as usize)).transpose()?;
        let own = own.map_or(ptr::null_mut(), |memory| touch(Box::leak(Box::new(memory)).as_ptr()));
        let since = Instant::now();
        // SAFETY: the memory is that long, and is never freed.
        let region = unsafe { (driver.enroll)(own, stage.region) };
        let region = if allocates { touch(region) } else { region }.expose_provenance();
        let enroll = since.elapsed();

        let mut card = [0; driver::CARD];
        let length = (driver.card)(&mut card) as usize;
        // SAFETY: `open` returns a C string.
        let version = unsafe { CStr::from_ptr(version) }.to_string_lossy().into();
        let opened = Opened { version, card: card[..length].into(), atomics: driver.fetch_add.is_some(), open, enroll };
        Ok((Self { driver, board: Board::open(&board)?, rank, stage, region }, opened))
    }

    fn touch_peers(&self) {
        let offsets: Vec<u64> = (0..self.stage.region - 8).step_by(4096).collect();
        let (sizes, none) = (vec![8; offsets.len()], ptr::null());
        for peer in 0..if self.rank == 0 { self.stage.targets as u64 } else { 1 } {
            let (count, local, remote, sizes) =
                (sizes.len() as u64, offsets.as_ptr(), offsets.as_ptr(), sizes.as_ptr());
            let batch = Batch {
                peer,
                write: 1,
                notify: 0,
                count,
                local,
                remote,
                sizes,
                size: 8,
                local_pages: none,
                remote_pages: none,
            };
            // SAFETY: the entries are within the regions, and the lists outlive `finish`.
            unsafe { (self.driver.start)(0, &batch) };
            (self.driver.finish)(0);
        }
    }

    /// Visits this process's `sources`, or else its destinations, among the blocks of the first step of `seed`. Each
    /// comes with a generator that is in the same state at the other end. No batch may be under way.
    pub fn blocks(&self, load: &Load, seed: u64, sources: bool, mut visit: impl FnMut(&mut [u8], &mut Rng)) {
        for (rank, lane) in load.initiators().flat_map(|rank| (0..load.lanes).map(move |lane| (rank, lane))) {
            let (mut step, mut rng) =
                (Step::new(load, self.stage.region, rank, lane, false), load.rng(seed, rank, lane));
            step.draw(&mut rng);
            for part in &step.parts {
                let (owner, offsets) =
                    if sources == load.write { (rank, &part.lists.local) } else { (part.to, &part.lists.remote) };
                let mut rng = rng.fork();
                if owner == self.rank {
                    self.visit(offsets, &part.lists.sizes, |block| visit(block, &mut rng));
                }
            }
        }
    }

    /// Visits blocks of the region that a [`Step`] drew. No batch may be under way.
    pub fn visit(&self, offsets: &[u64], sizes: &[u64], mut visit: impl FnMut(&mut [u8])) {
        for (&offset, &size) in offsets.iter().zip(sizes) {
            assert!(offset + size <= self.stage.region);
            let start = ptr::with_exposed_provenance_mut(self.region + offset as usize);
            // SAFETY: the block is within the region, which nothing else touches between batches.
            visit(unsafe { slice::from_raw_parts_mut(start, size as usize) });
        }
    }
}
