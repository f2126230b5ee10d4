//! The paths of the sweep, and the network namespaces that they run in.

use crate::contenders::Transport;
use anyhow::{Context, Result, ensure};
use std::{
    ffi::OsString,
    io::{BufRead, BufReader},
    process::{Child, Command, Stdio},
};

/// BBR, where it is the default, paces a sender for a network that is not there.
const RENO: &str = "echo reno >/proc/sys/net/ipv4/tcp_congestion_control";
/// The kernel may take a second to call a link running, and until then UCX does not see it.
const RUNNING: &str = "timeout 10 sh -c 'until grep -qx up /sys/class/net/bench/operstate; do sleep 0.05; done'";
const LOOPBACK: [&str; 2] = ["127.0.0.1"; 2];
const VETH: [&str; 2] = ["10.77.0.1", "10.77.0.2"];

/// Where a path's processes run. Each pair has the initiator's first, and then the targets'.
pub struct Network {
    pub transport: Transport,
    pub hosts: [String; 2],
    /// None for this process's own namespace, one for both ends, or one for each.
    namespaces: Vec<Namespace>,
}

/// A namespace, with its own `/sys` and `/dev/shm`, which lasts while a shell in it waits for its input to end.
struct Namespace(Child);

impl Network {
    pub fn new(path: &str) -> Result<Self> {
        let (transport, hosts, namespaces) = match path {
            "alloc" => (Transport::Alloc, LOOPBACK, vec![Namespace::new("true")?]),
            "user" => (Transport::User, LOOPBACK, vec![Namespace::new("true")?]),
            "tcp" => (Transport::Tcp, LOOPBACK, vec![Namespace::new(RENO)?]),
            "ofi" => (Transport::Ofi, LOOPBACK, vec![Namespace::new(RENO)?]),
            "veth" => (Transport::Tcp, VETH, Namespace::pair(RENO)?),
            "veth-default" => (Transport::Tcp, VETH, Namespace::pair("true")?),
            _ => return Ok(Self { transport: Transport::Verbs, hosts: rdma_hosts()?, namespaces: Vec::new() }),
        };
        Ok(Self { transport, hosts: hosts.map(String::from), namespaces })
    }

    /// The words that go before the command of a process of that rank.
    pub fn entrance(&self, rank: usize) -> Vec<OsString> {
        let namespace = if rank == 0 { self.namespaces.first() } else { self.namespaces.last() };
        namespace.map(Namespace::entrance).unwrap_or_default()
    }
}

/// The addresses of this machine's last RDMA device and its first.
fn rdma_hosts() -> Result<[String; 2]> {
    let mut hosts = Vec::new();
    let mut devices: Vec<_> = std::fs::read_dir("/sys/class/infiniband").into_iter().flatten().flatten().collect();
    devices.sort_by_key(std::fs::DirEntry::file_name);
    for device in devices {
        let name = std::fs::read_to_string(device.path().join("ports/1/gid_attrs/ndevs/0")).unwrap_or_default();
        let interfaces = if_addrs::get_if_addrs()?.into_iter();
        hosts.extend(
            interfaces.filter(|found| found.name == name.trim()).map(|found| found.ip()).find(|ip| ip.is_ipv4()),
        );
    }
    let ends = hosts.last().zip(hosts.first()).context("there is no RoCE device with an IPv4 address")?;
    Ok([ends.0.to_string(), ends.1.to_string()])
}

impl Namespace {
    fn new(script: &str) -> Result<Self> {
        // Libraries list interfaces in the one, and leave files in the other when they are killed.
        let mounts = "mount -t sysfs sysfs /sys; mount -t tmpfs tmpfs /dev/shm";
        let script = format!("set -e; {mounts}; ip link set lo up; {script}; echo; read _ || true");
        let mut command = Command::new("unshare");
        command.args(["--net", "--mount", "sh", "-c", &script]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut namespace = Self(command.spawn().context("cannot run unshare; install util-linux")?);
        let ready = BufReader::new(namespace.0.stdout.take().expect("it is piped")).lines().next();
        ensure!(ready.is_some(), "cannot set up a network namespace; install iproute2, and allow user namespaces");
        Ok(namespace)
    }

    /// Two that are joined by a veth pair with Ethernet's MTU.
    fn pair(script: &str) -> Result<Vec<Self>> {
        let up = |host| format!("ip address add {host}/24 dev bench; ip link set bench mtu 1500 up");
        let near = Self::new(script)?;
        let cable = format!("ip link add bench type veth peer name bench netns {}", near.0.id());
        let far = Self::new(&format!("{script}; {cable}; {}", up(VETH[1])))?;
        for (namespace, script) in [(&near, format!("{}; {RUNNING}", up(VETH[0]))), (&far, RUNNING.into())] {
            let entrance = namespace.entrance();
            let status = Command::new(&entrance[0]).args(&entrance[1..]).args(["sh", "-ec", &script]).status()?;
            ensure!(status.success(), "cannot bring the veth pair up");
        }
        Ok(vec![near, far])
    }

    fn entrance(&self) -> Vec<OsString> {
        ["nsenter", "--net", "--mount", "--wd", "--target", &self.0.id().to_string()].map(Into::into).into()
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
