//! One C program on 2 PEs, built against Farside's OpenSHMEM and against Open MPI's. One `mpirun` starts both.

use super::contest::{Bench, Contender, Figure, timed};
use crate::{results::Role, stages::workspace};
use anyhow::{Context, Result, ensure};
use farside_cli::units::size;
use std::{
    ops::Range,
    path::{Path, PathBuf},
    process::{Command, Output, Stdio},
    slice,
    time::Duration,
};

/// Left to choose, UCX copies with system calls, which makes its large puts many times slower.
const ONE_HOST: &str = "UCX_TLS=sysv,posix,self OMPI_MCA_btl=sm,self";
/// OSHMEM hands its collectives to MPI, which would otherwise use shared memory.
const TCP: &str = "FARSIDE_PROVIDERS=tcp UCX_TLS=tcp,self UCX_NET_DEVICES=lo \
                   OMPI_MCA_pml=ob1 OMPI_MCA_btl=tcp,self OMPI_MCA_btl_tcp_if_include=lo";

/// The routines of `speed.c` that take no size, each with its bare counterpart.
const SMALL: [(&str, Option<&str>); 9] = [
    ("put and quiet", Some("bare store")),
    ("put and quiet, global", Some("bare store")),
    ("get", Some("bare load")),
    ("fetch-add", Some("bare fetch-add")),
    ("ping-pong, one way", None),
    ("non-blocking put", None),
    ("scattered put between barriers", None),
    ("scattered add between barriers", None),
    ("barrier", None),
];
const ODD: [(&str, Range<usize>); 2] = [("small", 16..16 << 10), ("large", 16 << 10..2 << 20)];

struct Case {
    figure: Figure,
    routine: &'static str,
    /// The same with no library, on one host.
    bare: Option<&'static str>,
    bytes: usize,
}

pub fn run(bench: &mut Bench<'_>) -> Result<()> {
    let (cases, turn) = (cases(bench), bench.options.turn);
    let Some(installed) = &bench.tools.installed else {
        return ["alloc", "tcp"]
            .into_iter()
            .try_for_each(|path| bench.skip(path, "OpenSHMEM", "--no-peers installs no launcher"));
    };
    let folder = tempfile::tempdir()?;
    let [ours, theirs] = ["ours", "theirs"].map(|name| folder.path().join(name));
    compile(&installed.prefix, &ours).and_then(|()| compile(&installed.native, &theirs))?;
    for (path, settings) in [("alloc", ONE_HOST), ("tcp", TCP)] {
        let launcher = Launcher { mpirun: installed.native.join("bin/mpirun"), settings, turn };
        let wanted = cases.iter().filter(|case| bench.wants(path, slice::from_ref(&case.figure)));
        let (limited, others): (Vec<_>, Vec<_>) = wanted.partition(|case| path == "alloc" && case.bare.is_some());
        for (cases, has_limit) in [(limited, true), (others, false)] {
            let routines = Vec::from_iter(cases.iter().map(|case| (case.routine, case.bytes)));
            let bare = Vec::from_iter(cases.iter().filter_map(|case| Some((case.bare?, case.bytes))));
            let mut contenders = vec![
                Contender::farside(|| launcher.time(&ours, &routines)),
                Contender::new("oshmem", Role::Peer, || launcher.time(&theirs, &routines)),
            ];
            contenders
                .extend(has_limit.then(|| Contender::new("no library", Role::Limit, || launcher.time(&ours, &bare))));
            bench.contest(path, &Vec::from_iter(cases.iter().map(|case| case.figure.clone())), contenders)?;
        }
        let start = |program| Ok([timed(|| launcher.time(program, &[]))?.1]);
        let contenders = [Contender::farside(|| start(&ours)), Contender::new("oshmem", Role::Peer, || start(&theirs))];
        bench.contest(path, &[Figure::time("start-up and shutdown, with the launcher")], contenders)?;
    }
    Ok(())
}

fn cases(bench: &mut Bench<'_>) -> Vec<Case> {
    let mut cases =
        Vec::from(SMALL.map(|(routine, bare)| Case { figure: Figure::time(routine), routine, bare, bytes: 8 }));
    // Each routine, its bare counterpart, the size of its elements, and its fixed sizes.
    let sized: [(_, _, _, &[usize]); 5] = [
        ("put of", Some("memcpy"), 1, &[1 << 20, 8 << 20, 64 << 20]),
        ("get of", Some("memcpy"), 1, &[1 << 20]),
        ("broadcast of", None, 8, &[8, 32 << 10, 1 << 20]),
        ("reduction of", None, 8, &[8, 32 << 10, 1 << 20]),
        ("all-to-all of", None, 8, &[8, 4 << 10, 32 << 10, 1 << 20]),
    ];
    for (routine, bare, element, fixed) in sized {
        let case = |figure, bytes| Case { figure, routine, bare, bytes };
        cases.extend(fixed.iter().map(|&bytes| case(Figure::time(format!("{routine} {}", size(bytes))), bytes)));
        for (name, range) in ODD {
            let bytes = element * bench.draw(range.start / element..range.end / element);
            cases.push(case(Figure::time(format!("{routine} an odd size, {name}")).drawn(size(bytes)), bytes));
        }
    }
    cases
}

fn compile(prefix: &Path, program: &Path) -> Result<()> {
    let mut oshcc = Command::new(prefix.join("bin/oshcc"));
    oshcc.env("OSHMEM_CC", "cc").arg(workspace().join("bindings/shmem/bench/speed.c")).args(["-O2", "-o"]).arg(program);
    output(&mut oshcc).map(drop)
}

struct Launcher {
    mpirun: PathBuf,
    settings: &'static str,
    turn: Duration,
}

impl Launcher {
    /// The time of each routine at its size.
    fn time(&self, program: &Path, routines: &[(&str, usize)]) -> Result<Vec<f64>> {
        let limit = Duration::from_mins(2) + 4 * routines.len() as u32 * self.turn;
        let mut job = Command::new("env");
        job.args(self.settings.split(' ')).args(["timeout", "--foreground", &limit.as_secs().to_string()]);
        job.arg(&self.mpirun).args(["--allow-run-as-root", "--oversubscribe", "-n", "2"]).arg(program);
        job.arg(self.turn.as_micros().to_string());
        job.args(routines.iter().flat_map(|&(routine, bytes)| [routine.into(), bytes.to_string()]));
        let text = output(&mut job)?;
        let times: Vec<f64> = text.lines().filter_map(|line| line.strip_prefix("time ")?.parse().ok()).collect();
        ensure!(times.len() == routines.len(), "it printed {text:?}");
        Ok(times)
    }
}

fn output(command: &mut Command) -> Result<String> {
    let Output { status, stdout, stderr } =
        command.stdin(Stdio::null()).output().with_context(|| format!("cannot run {command:?}"))?;
    ensure!(status.success(), "{status}: {:.300}", String::from_utf8_lossy(&stderr));
    Ok(String::from_utf8(stdout)?)
}
