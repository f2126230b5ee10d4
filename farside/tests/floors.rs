//! Imports only go down a floor, as the table in `docs/architecture.md` has them.

use serde_json::Value;
use std::{path::Path, process::Command};

/// The folders of each floor, from the lowest.
const FLOORS: [&str; 8] = [
    "verbs-core",
    "wire",
    "fabric-ctx providers/shm providers/tcp providers/verbs providers/ofi providers/ofi-sys providers/sim providers/cuda",
    "notify mesh",
    "transfer gda-model",
    "farside",
    "object",
    "cli bindings/c bindings/python bindings/shmem",
];
/// Chores, benchmarks and stand-ins. They may use anything, and only tests use them.
const BESIDE: [&str; 3] = ["xtask", "bench", "providers/cuda-mock"];
const SIDEWAYS: [(&str, &str); 2] = [("providers/ofi", "providers/ofi-sys"), ("bindings/python", "cli")];
/// The engine chooses providers, and the object protocol for verbs has queue pairs of its own.
const KNOW_PROVIDERS: [&str; 2] = ["farside", "object"];

fn floor(folder: &str) -> usize {
    let floor = FLOORS.iter().position(|floor| floor.split(' ').any(|known| known == folder));
    floor.unwrap_or_else(|| panic!("{folder} is on no floor"))
}

fn may_import(from: &str, to: &str) -> bool {
    let may_know = !to.starts_with("providers/") || KNOW_PROVIDERS.contains(&from);
    (floor(to) < floor(from) && may_know) || SIDEWAYS.contains(&(from, to))
}

#[test]
fn imports_only_go_down() {
    let output = Command::new(env!("CARGO")).args(["metadata", "--no-deps", "--format-version=1"]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let workspace: Value = serde_json::from_slice(&output.stdout).unwrap();
    let root = format!("{}/", workspace["workspace_root"].as_str().unwrap());
    let folder = |path: &Value| Some(path.as_str()?.strip_prefix(&root)?.trim_end_matches("/Cargo.toml").to_owned());
    let mut imports = Vec::new();
    for package in workspace["packages"].as_array().unwrap() {
        let from = folder(&package["manifest_path"]).unwrap();
        let shipped = package["dependencies"].as_array().unwrap().iter().filter(|import| import["kind"] != "dev");
        imports.extend(shipped.filter_map(|import| Some((from.clone(), folder(&import["path"])?))));
    }
    assert!(imports.contains(&("wire".into(), "verbs-core".into())));
    imports.retain(|(from, to)| !BESIDE.iter().any(|tool| Path::new(from).starts_with(tool)) && !may_import(from, to));
    assert_eq!(imports, []);
}
