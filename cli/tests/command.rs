//! The real binary, used as people use it.
#![cfg(all(feature = "shm", feature = "tcp"))]

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use std::{
    fs,
    io::{self, BufRead, BufReader},
    process::{Child, Command, Output, Stdio},
};

/// Keeps a benchmark small and short.
const BRIEF: &str = "--region 2m --duration 5ms";

/// The command, with `line` split at spaces.
fn farside(line: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_farside"));
    command.args(line.split_whitespace()).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

#[track_caller]
fn text(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    assert!(status.success() && stderr.is_empty(), "{status}: {}", String::from_utf8_lossy(&stderr));
    String::from_utf8(stdout).unwrap()
}

#[track_caller]
fn document(command: &mut Command) -> Value {
    serde_json::from_str(&text(command.arg("--json"))).unwrap()
}

/// The values of `keys` in each row.
fn columns(rows: &Value, keys: &[&str]) -> Value {
    rows.as_array().unwrap().iter().map(|row| keys.iter().map(|key| row[key].clone()).collect::<Value>()).collect()
}

/// A command that has printed its first line, and is killed if the test ends first.
struct Running(Option<Child>, String);

impl Running {
    fn start(line: &str) -> Self {
        let mut running = Self(Some(farside(line).spawn().unwrap()), String::new());
        BufReader::new(running.0.as_mut().unwrap().stdout.as_mut().unwrap()).read_line(&mut running.1).unwrap();
        running
    }

    fn pid(&self) -> Pid {
        Pid::from_child(self.0.as_ref().unwrap())
    }

    /// Returns once no process holds its pipes, which its second process does too.
    fn output(mut self) -> Output {
        self.0.take().unwrap().wait_with_output().unwrap()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|child| _ = child.kill().and_then(|()| child.wait()));
    }
}

#[test]
fn info_gives_devices_or_a_reason_for_every_provider() {
    let (table, info) = (text(&mut farside("info")), document(&mut farside("info")));
    assert_eq!(columns(&info["providers"], &["name"]), json!([["shm"], ["verbs"], ["ofi"], ["tcp"]]));
    for provider in info["providers"].as_array().unwrap() {
        let state = provider["unavailable"].as_str().map_or("available".into(), |why| format!("unavailable: {why}"));
        assert!(table.contains(&format!("\n{}: {state}\n", provider["name"].as_str().unwrap())), "{table}");
        assert_eq!(provider["unavailable"].is_null(), provider["devices"][0]["max_message"].is_u64());
    }
}

#[test]
fn the_default_benchmark_prints_every_table() {
    let table = text(&mut farside(&format!("bench {BRIEF}")));
    let wanted = ["Provider  shm", "write 2048 x 256 B", "runs of 16", "read  1 x 512 KiB", "fetch-add", "64 x 4 KiB"];
    assert!(wanted.iter().all(|part| table.contains(part)), "{table}");
    assert!(table.lines().last().unwrap().starts_with("Verified"), "{table}");
}

#[test]
fn an_odd_shape_moves_through_every_kind_of_memory() {
    for provider in ["shm", "TCP"] {
        let shape = "--blocks 33 --size 1001 --run 3 --threads 3 --copy-threads 0 --memory library,User,grant";
        let report = document(&mut farside(&format!("bench -p {provider} {shape} --only batches,messages {BRIEF}")));
        assert_eq!(report["path"]["provider"], provider.to_lowercase());
        let rows = ["library", "user", "grant"].map(|kind| ["write", "read"].map(|op| json!([kind, op, 33, 1001, 3])));
        let keys = ["memory", "op", "blocks", "block_bytes", "run"];
        assert_eq!(columns(&report["batches"], &keys), json!(rows.as_flattened()));
        for row in report["batches"].as_array().unwrap() {
            let number = |pointer| row.pointer(pointer).unwrap().as_f64().unwrap();
            assert!((number("/gb_per_s") * number("/us_per_batch") - 33.033).abs() < 1e-6, "{row}");
            assert!(0.0 < number("/latency_us/p50") && number("/latency_us/p50") <= number("/latency_us/max"), "{row}");
            assert!(number("/batches") >= 15.0, "{row}");
        }
        assert_eq!(report["messages"].as_array().unwrap().len(), 12);
    }
}

#[test]
fn a_shape_of_ones_own_is_all_that_runs() {
    let report = document(farside("bench --op READ --region 1.5M --duration 0.005 --blocks 3").arg("--size=512 KiB"));
    assert_eq!(columns(&report["batches"], &["op", "blocks", "block_bytes"]), json!([["read", 3, 524288]]));
    assert_eq!((&report["messages"], &report["grants"]), (&json!([]), &json!([])));
}

#[test]
fn the_second_process_has_a_provider_of_its_own() {
    let report = document(&mut farside(&format!("bench --peer-provider tcp --blocks 2 {BRIEF}")));
    assert_eq!(report["path"]["provider"], "tcp");
}

#[test]
fn bad_input_is_refused_with_its_cause() {
    let cases = [
        ("--size 4pages", "write it like 4096, 4k or 1MiB"),
        ("--blocks 0", "at least 1"),
        ("--blocks 1g", "over the benchmark's limit"),
        ("--blocks 1m --size 1EiB", "larger than any memory"),
        ("--blocks 10 --run 4", "do not divide into runs of 4"),
        ("--run 15EiB", "over the benchmark's limit"),
        ("--size 1m --blocks 8 --region 4m", "use --region 8388608 or more"),
        ("--region 1PiB", "to spare"),
        ("--threads 0", "1..=256"),
        ("--duration soon", "write it like 2s"),
        ("--op copy", "write, read"),
        ("--provider pigeon", "choose from shm, verbs, ofi, tcp"),
        ("--peer-provider pigeon", "the second process ended"),
        ("--provider shm --peer-provider tcp", "shm"),
        ("--listen 127.0.0.1:port", "the port is not a number"),
        ("farside:AAAA", "address"),
    ];
    for (line, cause) in cases {
        let Output { status, stdout, stderr } = farside(&format!("bench {line}")).output().unwrap();
        let stderr = String::from_utf8_lossy(&stderr);
        assert!(matches!(status.code(), Some(1 | 2)) && stdout.is_empty(), "{line}: {status}");
        assert!(stderr.starts_with("error: ") && stderr.contains(cause), "{line}: {stderr}");
    }
}

#[test]
fn a_listener_serves_whoever_pastes_its_address() {
    let listener = Running::start("bench --listen 127.0.0.1");
    let (head, tail) = listener.1.split_at(40);
    for (provider, pasted) in [("shm", listener.1.clone()), ("tcp", format!(" '{head}\n{tail}' "))] {
        let report = document(farside(&format!("bench -p {provider} --blocks 8 {BRIEF}")).arg(pasted));
        assert_eq!(report["path"]["provider"], provider);
        assert_eq!(columns(&report["batches"], &["op"]), json!([["write"], ["read"]]));
    }
}

#[test]
fn a_closed_pipe_ends_the_command_quietly() {
    for line in ["--help", "info", "info --json", &format!("bench {BRIEF}")] {
        let (reader, writer) = io::pipe().unwrap();
        drop(reader);
        assert_eq!(text(farside(line).stdout(writer)), "");
    }
}

#[test]
fn the_second_process_ends_with_the_first() {
    let bench = Running::start("bench --region 2m --duration 1m");
    kill_process(bench.pid(), Signal::KILL).unwrap();
    assert_eq!(String::from_utf8_lossy(&bench.output().stderr), "");
}

#[test]
fn losing_the_second_process_is_an_error() {
    for provider in ["shm", "tcp"] {
        let bench = Running::start(&format!("bench -p {provider} --region 2m --duration 1m"));
        let pid = bench.pid().as_raw_nonzero();
        let second = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap();
        kill_process(Pid::from_raw(second.trim().parse().unwrap()).unwrap(), Signal::KILL).unwrap();
        let Output { status, stderr, .. } = bench.output();
        assert_eq!(status.code(), Some(1));
        assert!(stderr.starts_with(b"error: "), "{}", String::from_utf8_lossy(&stderr));
    }
}
