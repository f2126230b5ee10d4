//! nginx in its best settings, and a bare client on one kept connection.

use crate::{suites::target::Running, tools::Installed};
use anyhow::{Context, Result, ensure};
use farside::Region;
use rustix::net::{RecvFlags, recv};
use std::{
    fs,
    io::{IoSlice, Read, Write},
    net::{TcpListener, TcpStream},
    path::{Path, PathBuf},
    process::Command,
    thread,
    time::Duration,
};

const PROGRAM: &str = "usr/sbin/nginx";

pub struct Nginx {
    stream: TcpStream,
    _server: Running,
}

/// Unpacks Debian's package beside the other peers. conda-forge's is a debugging build, which takes no PUT.
pub fn install(installed: &Installed) -> Result<()> {
    let script = r#"mkdir -p "$1"; cd "$1"; apt-get -qq download nginx; dpkg-deb -x nginx_*.deb ."#;
    let unpack = || Command::new("sh").args(["-ec", script, "sh"]).arg(root(installed)).status();
    ensure!(root(installed).join(PROGRAM).exists() || unpack()?.success(), "apt cannot fetch it; try `apt-get update`");
    Ok(())
}

fn root(installed: &Installed) -> PathBuf {
    installed.native.with_file_name("nginx")
}

impl Nginx {
    /// With `sendfile`, cached descriptors, no log, and no limit on a connection's requests.
    pub fn start(installed: &Installed, folder: &Path) -> Result<Self> {
        let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
        let temporary =
            ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|use_| format!("{use_}_temp_path tmp;"));
        // The namespace's only user is root.
        let settings = format!(
            "user root; daemon off; master_process off; pid nginx.pid; error_log stderr; events {{}} http {{ {} \
             access_log off; sendfile on; sendfile_max_chunk 0; tcp_nopush on; open_file_cache max=16; \
             keepalive_requests 100000000; keepalive_timeout 1h; client_max_body_size 0; client_body_buffer_size 1m; \
             server {{ listen {address}; root .; dav_methods PUT; }} }}",
            temporary.concat()
        );
        fs::write(folder.join("nginx.conf"), settings)?;
        let program = root(installed).join(PROGRAM);
        let server = (Command::new("setpriv").args(["--pdeathsig", "KILL"]).arg(&program))
            .args(["-e", "stderr", "-c", "nginx.conf", "-p"])
            .arg(folder)
            .spawn();
        let server = Running(server.with_context(|| format!("cannot run {program:?}"))?);
        let connect = |_| TcpStream::connect(address).inspect_err(|_| thread::sleep(Duration::from_millis(50))).ok();
        let stream = (0..100).find_map(connect).context("nginx does not listen")?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(Duration::from_mins(1)))?;
        Ok(Self { stream, _server: server })
    }

    /// Reads the body straight into `region`, which is as long.
    pub fn get(&self, key: &str, region: &Region) -> Result<()> {
        let mut first = [0; 8192];
        let early = self.request("GET", key, &[], &mut first)?;
        region.write(0, early)?;
        // SAFETY: no transfer is using the region.
        let mut rest = unsafe { &mut std::slice::from_raw_parts_mut(region.as_ptr(), region.len())[early.len()..] };
        while !rest.is_empty() {
            let (len, _) = recv(&self.stream, &mut *rest, RecvFlags::WAITALL)?;
            ensure!(len > 0, "nginx closed the connection");
            rest = &mut rest[len..];
        }
        Ok(())
    }

    pub fn put(&self, key: &str, bytes: &[u8]) -> Result<()> {
        self.request("PUT", key, bytes, &mut [0; 1024]).map(drop)
    }

    /// Returns as much of the answer's body as came into `first` with its head.
    fn request<'a>(&self, method: &str, key: &str, body: &[u8], first: &'a mut [u8]) -> Result<&'a [u8]> {
        let head = format!("{method} /{key} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {}\r\n\r\n", body.len());
        let mut stream = &self.stream;
        let sent = stream.write_vectored(&[IoSlice::new(head.as_bytes()), IoSlice::new(body)])?;
        stream.write_all(&body[sent.checked_sub(head.len()).context("the request was cut short")?..])?;
        let (len, mut room) = (stream.read(first)?, [httparse::EMPTY_HEADER; 16]);
        let mut answer = httparse::Response::new(&mut room);
        let head = answer.parse(&first[..len])?;
        ensure!(head.is_complete() && matches!(answer.code, Some(200..300)), "nginx answered {:?}", answer.code);
        Ok(&first[head.unwrap()..len])
    }
}
