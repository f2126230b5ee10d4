//! One contender's processes: an initiator and its targets, which do nothing between orders.

use super::{cores::Cores, network::Network};
use crate::contenders::Contender;
use anyhow::{Context, Result, bail};
use farside_harness::{
    Board, WRONG,
    orders::{Line, Load, Opened, Opening, Order, Report, Stage, Turn},
};
use serde::de::DeserializeOwned;
use std::{
    io,
    os::{fd::OwnedFd, unix::net::UnixStream},
    process::{Child, Command},
    time::Duration,
};

/// For any one answer, beyond the length of a turn. A contender that takes longer is taken to hang.
const PATIENCE: Duration = Duration::from_secs(15);

pub struct Crew {
    processes: Vec<Process>,
    board: Board,
    /// The initiator's.
    pub opened: Opened,
    /// How long the initiator took to connect to every target.
    pub connect: Duration,
}

struct Process {
    child: Child,
    line: Line,
}

impl Crew {
    /// With `apart`, the initiator and the targets each keep to half of the cores.
    pub fn start(contender: &Contender, network: &Network, stage: Stage, apart: bool) -> Result<Self> {
        let board = Board::create()?;
        let pinned = contender.pinned && stage.lanes == 1 && stage.targets == 1;
        let start = |rank: usize| {
            let (ours, theirs) = UnixStream::pair()?;
            let words = [network.entrance(rank), contender.command.clone()].concat();
            let mut command = Command::new(&words[0]);
            command.args(&words[1..]).envs(contender.env.clone()).stdin(OwnedFd::from(theirs)).stdout(io::stderr());
            let cores = if apart || pinned { Cores::half(rank > 0, pinned)? } else { Cores::all()? };
            let child = cores.within(|| command.spawn())?.with_context(|| format!("cannot run {:?}", words[0]))?;
            let mut process = Process { child, line: Line::new(ours) };
            let (host, allocates) = (network.hosts[rank.min(1)].clone(), contender.allocates);
            process.line.send(&Order::Open(Opening { host, rank, board: board.path(), allocates, stage }))?;
            Ok(process)
        };
        let mut processes = (0..=stage.targets).map(start).collect::<Result<Vec<_>>>()?;
        let mut opened: Vec<Opened> = answers(&mut processes, PATIENCE)?;
        board.expect(processes.len());
        for (rank, process) in processes.iter_mut().enumerate() {
            let others = if rank == 0 { &opened[1..] } else { &opened[..1] };
            process.line.send(&Order::Connect(others.iter().map(|other| other.card.clone()).collect()))?;
        }
        let connect = answers(&mut processes, PATIENCE)?[0];
        Ok(Self { processes, board, opened: opened.swap_remove(0), connect })
    }

    /// Touches each page of the peers' regions, where those may be mapped, so that no timing includes a first fault.
    pub fn mapped(mut self, contender: &Contender) -> Result<Self> {
        if contender.allocates {
            let workers = if contender.both_ways && self.processes.len() == 2 { 2 } else { 1 };
            self.board.expect(workers);
            for (rank, process) in self.processes.iter_mut().enumerate() {
                process.line.send(&Order::Touch(rank < workers))?;
            }
            answers::<()>(&mut self.processes, PATIENCE)?;
        }
        Ok(self)
    }

    /// The initiator's report, with every process's bytes and CPU time.
    pub fn take(&mut self, turn: Turn) -> Result<Report> {
        self.board.expect(turn.load.initiators().len());
        let reports: Vec<Report> = self.ask(&turn.load, &Order::Turn(turn))?;
        let (bytes, cpu) = (reports.iter().map(|one| one.bytes).sum(), reports.iter().map(|one| one.cpu).sum());
        Ok(Report { bytes, cpu, ..reports[0] })
    }

    /// Takes one step with a fresh pattern, and has its receivers check every byte.
    pub fn verify(&mut self, load: Load, seed: u64) -> Result<()> {
        self.ask::<()>(&load, &Order::Stamp(load, seed))?;
        self.take(Turn { load, seed, duration: Duration::ZERO })?;
        match self.ask::<Option<u64>>(&load, &Order::Check(load, seed))?.into_iter().flatten().next() {
            Some(offset) => bail!("verification failed: the block at offset {offset} is wrong"),
            None => Ok(()),
        }
    }

    /// The initiator's resident memory.
    pub fn resident_bytes(&self) -> Result<u64> {
        let figures = std::fs::read_to_string(format!("/proc/{}/statm", self.processes[0].child.id()))?;
        Ok(figures.split(' ').nth(1).context("statm is short")?.parse::<u64>()? * rustix::param::page_size() as u64)
    }

    fn ask<T: DeserializeOwned>(&mut self, load: &Load, order: &Order) -> Result<Vec<T>> {
        let processes = &mut self.processes[..=load.targets];
        processes.iter_mut().rev().try_for_each(|process| process.line.send(order))?;
        answers(processes, PATIENCE + if let Order::Turn(turn) = order { turn.duration } else { Duration::ZERO })
    }
}

fn answers<T: DeserializeOwned>(processes: &mut [Process], patience: Duration) -> Result<Vec<T>> {
    let answer = |process: &mut Process| match process.line.receive(Some(patience))? {
        Some(answer) => Ok(answer),
        None => match process.child.wait()? {
            status if status.code() == Some(WRONG) => bail!("a result was wrong"),
            status => bail!("it ended with {status}"),
        },
    };
    processes.iter_mut().map(answer).collect()
}

impl Drop for Crew {
    fn drop(&mut self) {
        // All at once, so that none lives to complain of another's end.
        self.processes.iter_mut().for_each(|process| _ = process.child.kill());
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
