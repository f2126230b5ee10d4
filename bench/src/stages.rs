//! A run, from start to end. Each stage is a process of its own, which adds its cells to the run's JSON.

use crate::{
    options::Options,
    report,
    results::{Cell, Entry, Run},
    suites::{PARTS, Part, install_nginx},
    sweep,
    tools::{self, Tools},
};
use anyhow::{Context, Result, ensure};
use std::{
    collections::BTreeSet,
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

const SWEEP: &str = "sweep";
/// The sweep's stage for the path of this name, which needs the devices that a new namespace lacks.
const VERBS: &str = "verbs";
const TOOLS: &str = "tools.json";
/// The most that the emulated guest gets through in a few minutes.
const GUEST_REGION: usize = 16 << 20;
const GUEST_ROUNDS: usize = 3;
const GUEST_SUITE: &str = "kv";

pub fn run_all(options: Options) -> Result<()> {
    options.check(&suites(), &paths())?;
    let tools = tools::install(!options.no_peers)?;
    if let Some(installed) = tools.installed.as_ref().filter(|_| options.wants_suite("objects")) {
        install_nginx(installed).unwrap_or_else(|error| eprintln!("Going on without nginx: {error:#}"));
    }
    let run = describe(options)?;
    let folder = folder(&run, &tools)?;
    fs::write(folder.join(TOOLS), serde_json::to_vec(&tools)?)?;
    run.save(&folder)?;
    report::print(&report::heading(&run))?;

    let mut failures = Vec::new();
    for name in wanted(&run.options) {
        let mut command = match part(name) {
            None if name == VERBS => with_rdma(&folder),
            Some(part) if !part.has_network => Command::new("env"),
            _ => in_namespace(),
        };
        let status = command.arg(&tools.bench).arg("stage").arg(&folder).arg(name).status();
        let status = status.with_context(|| format!("cannot run {:?}", command.get_program()))?;
        failures.extend((!status.success()).then(|| format!("the stage `{name}` failed ({status})")));
    }
    let run = Run::load(&folder)?;
    fs::remove_file(folder.join(TOOLS))?;
    report::write(&run, &folder)?;
    report::print(&format!(
        "{}\nSeed {}. The results are in {folder:?}.\n",
        report::targets(&run.cells),
        run.options.seed
    ))?;
    for cell in &run.cells {
        let failure = |entry: &Entry| Some(format!("{}: {}: {}", cell.label(), entry.who, entry.failure()?));
        failures.extend(cell.entries.iter().filter_map(failure));
    }
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    ensure!(!run.cells.is_empty(), "no cell passes all the filters; leave one out");
    Ok(())
}

pub fn run_one(folder: &Path, name: &str) -> Result<()> {
    let mut run = Run::load(folder)?;
    let tools: Tools = serde_json::from_slice(&fs::read(folder.join(TOOLS))?)?;
    let mut options = run.options.clone();
    let is_ours = |path: &&str| options.wants_path(path) && (*path == VERBS) == (name == VERBS);
    options.path = paths().into_iter().filter(is_ours).map(String::from).collect();
    if env::var_os("RXE_VM").is_some() {
        (options.region, options.rounds) = (options.region.min(GUEST_REGION), options.rounds.min(GUEST_ROUNDS));
        options.suite.extend(options.suite.is_empty().then(|| GUEST_SUITE.into()));
    }
    let mut record = |cell: Cell| {
        report::print(&report::row(run.cells.last(), &cell))?;
        run.cells.push(cell);
        run.save(folder)
    };
    match part(name) {
        Some(part) => part.run(&options, &tools, &mut record),
        None => sweep::run(&options, &tools, &mut record),
    }
}

fn part(name: &str) -> Option<&'static Part> {
    PARTS.iter().find(|part| part.name == name)
}

fn suites() -> Vec<&'static str> {
    Vec::from_iter(BTreeSet::from_iter(sweep::SUITES.iter().copied().chain(PARTS.iter().map(|part| part.suite))))
}

fn paths() -> Vec<&'static str> {
    Vec::from_iter(BTreeSet::from_iter(sweep::PATHS.iter().chain(PARTS.iter().flat_map(|part| part.paths)).copied()))
}

/// The stages that the filters leave something of.
fn wanted(options: &Options) -> Vec<&'static str> {
    let sweeps = sweep::SUITES.iter().any(|suite| options.wants_suite(suite));
    let ordinary = sweep::PATHS.iter().any(|&path| path != VERBS && options.wants_path(path));
    let mut stages = Vec::from_iter((sweeps && ordinary).then_some(SWEEP));
    stages.extend(PARTS.iter().filter(|part| part.is_wanted(options)).map(|part| part.name));
    match sweeps && options.wants_path(VERBS) {
        true if cfg!(feature = "verbs") => stages.push(VERBS),
        true => {
            eprintln!("Skipping the path `verbs`, which needs libclang, libibverbs-dev and librdmacm-dev to build.")
        }
        false => {}
    }
    stages
}

/// The peers listen on every interface, so they get a network with nothing but loopback.
fn in_namespace() -> Command {
    let mut command = Command::new("unshare");
    command.args(["-rn", "sh", "-ec", r#"PATH=$PATH:/usr/sbin:/sbin; ip link set lo up; exec "$@""#, "sh"]);
    command
}

/// This machine if it has an RDMA device, and otherwise the Soft-RoCE guest.
fn with_rdma(folder: &Path) -> Command {
    if Path::new("/sys/class/infiniband_verbs/uverbs0").exists() {
        return Command::new("env");
    }
    let mut guest = Command::new(workspace().join("ci/rxe-vm"));
    guest.env("RXE_VM_OUT", folder).env("RXE_VM_TIMEOUT", "900");
    guest
}

pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("this package is a folder of the workspace")
}

/// A run with no cells yet.
fn describe(options: Options) -> Result<Run> {
    let said = |command: &mut Command| {
        let output = command.output().ok().filter(|output| output.status.success());
        output.map_or("unknown".into(), |output| String::from_utf8_lossy(&output.stdout).trim().into())
    };
    let cpus = sysinfo::RefreshKind::nothing().with_cpu(sysinfo::CpuRefreshKind::nothing());
    let system = sysinfo::System::new_with_specifics(cpus);
    let brand = system.cpus().first().map_or("unknown", sysinfo::Cpu::brand);
    Ok(Run {
        date: said(Command::new("date").args(["-u", "+%FT%TZ"])),
        commit: said(Command::new("git").args(["describe", "--always", "--dirty"]).current_dir(workspace())),
        cpu: format!("{} x {brand}", std::thread::available_parallelism()?),
        kernel: rustix::system::uname().release().to_string_lossy().into(),
        options,
        cells: Vec::new(),
    })
}

fn folder(run: &Run, tools: &Tools) -> Result<PathBuf> {
    let target = tools.bench.ancestors().nth(2).context("the benchmark is not in a target folder")?;
    let folder = run.options.out.clone().unwrap_or_else(|| target.join("bench").join(run.date.replace(':', "")));
    fs::create_dir_all(&folder).with_context(|| format!("cannot create {folder:?}; choose another --out"))?;
    Ok(folder.canonicalize()?)
}
