//! GETs and PUTs beside nginx, which serves the same folder over loopback, to and from the same kind of buffer.

mod nginx;

use super::{
    contest::{Bench, Contender, Figure, mean_micros},
    engine, random_bytes,
    target::{Target, offer},
};
use crate::results::Role;
use anyhow::{Result, ensure};
use farside::{Engine, Region};
use farside_cli::units::size;
use farside_object::{Client, Credentials, Server, ServerSettings};
use nginx::Nginx;
pub use nginx::install as install_nginx;
use std::{fs, ops::Range, path::Path, time::Duration};

const FIXED: [usize; 3] = [4 << 10, 1 << 20, 64 << 20];
const DRAWN: [(&str, Range<usize>); 3] =
    [("small", 100..64 << 10), ("middling", 64 << 10..4 << 20), ("large", 4 << 20..64 << 20)];

pub fn run(bench: &mut Bench<'_>) -> Result<()> {
    let mut sizes = Vec::from(FIXED.map(|len| (size(len), None, len)));
    for (name, range) in DRAWN {
        let len = bench.draw(range);
        sizes.push((format!("an odd size, {name}"), Some(size(len)), len));
    }
    // Not in /tmp, which may be a tmpfs.
    let folder = tempfile::tempdir_in("/var/tmp")?;
    fs::create_dir(folder.path().join("bench"))?;
    let target = Target::Objects { folder: folder.path().into() };
    let (_server, (endpoint, id, secret)) = target.start::<(String, String, String)>()?;
    let installed = bench.tools.installed.as_ref();
    let nginx = installed.map(|installed| Nginx::start(installed, folder.path()));
    let no_nginx = || Some(Contender::skipped("nginx", Role::Peer, &format!("{:#}", nginx.as_ref()?.as_ref().err()?)));

    sizes.retain(|(.., len)| *len <= bench.options.region);
    for path in ["alloc", "tcp"] {
        let engine = engine(path)?;
        let client = Client::new(&engine, &endpoint.parse()?, Credentials::new(&id, &secret)?)?;
        for (name, drawn, len) in &sizes {
            let [get, put] = ["GET", "PUT"].map(|verb| [Figure::time(format!("{verb} {name}")).drawn(drawn.clone())]);
            if bench.wants(path, &get) || bench.wants(path, &put) {
                let object = Object::new(&engine, folder.path(), *len, bench.options.turn)?;
                let theirs = nginx.iter().flatten().next();
                bench.contest(path, &get, object.getters(&client, theirs).into_iter().chain(no_nginx()))?;
                bench.contest(path, &put, object.putters(&client, theirs).into_iter().chain(no_nginx()))?;
            }
        }
    }
    Ok(())
}

pub fn target(folder: &Path) -> Result<()> {
    let user = Credentials::generate()?;
    let server = Server::start(folder, std::slice::from_ref(&user), &ServerSettings::default())?;
    offer(&(server.endpoint().to_string(), user.access_key_id(), user.secret()))
}

/// A stored and cached object, and the regions that it moves between.
struct Object<'a> {
    folder: &'a Path,
    key: String,
    bytes: Vec<u8>,
    whole: Region,
    larger: Region,
    turn: Duration,
}

impl<'a> Object<'a> {
    fn new(engine: &Engine, folder: &'a Path, len: usize, turn: Duration) -> Result<Self> {
        let (key, bytes) = (format!("bench/{len}-{}", fastrand::u64(..)), random_bytes(len));
        fs::write(folder.join(&key), &bytes)?;
        let object = Self { folder, key, bytes, whole: engine.alloc(len)?, larger: engine.alloc(2 * len)?, turn };
        object.sync().map(|()| object)
    }

    fn getters(&'a self, client: &'a Client, nginx: Option<&'a Nginx>) -> Vec<Contender<'a>> {
        let ranged =
            move |region: &Region| Ok(client.get_range(&self.key, 0, region, 0..self.bytes.len()).map(drop)?);
        let unsized_ = move |region: &Region| Ok(client.get(&self.key, region).map(drop)?);
        let mut all = vec![
            Contender::farside(move || self.get(&self.whole, ranged)),
            Contender::new("farside, size unknown", Role::Variant, move || self.get(&self.whole, unsized_)),
            Contender::new("farside, part of a region", Role::Variant, move || self.get(&self.larger, ranged)),
        ];
        let get = |nginx: &'a Nginx| move || self.get(&self.whole, |region| nginx.get(&self.key, region));
        all.extend(nginx.map(|nginx| Contender::new("nginx", Role::Peer, get(nginx))));
        all
    }

    /// Farside answers a PUT once it is on the disk, and nginx cannot. So its client syncs, to keep the same promise.
    fn putters(&'a self, client: &'a Client, nginx: Option<&'a Nginx>) -> Vec<Contender<'a>> {
        let mut all = vec![Contender::farside(|| self.put(|| Ok(client.put(&self.key, &self.whole).map(drop)?)))];
        if let Some(nginx) = nginx {
            let put = || nginx.put(&self.key, &self.bytes);
            all.push(Contender::new("nginx, then fsync", Role::Peer, move || {
                self.put(|| put().and_then(|()| self.sync()))
            }));
            all.push(Contender::new("nginx, not synced", Role::Limit, move || self.put(put)));
        }
        all
    }

    fn get(&self, region: &Region, get: impl Fn(&Region) -> Result<()>) -> Result<[f64; 1]> {
        region.write(0, &vec![0; self.bytes.len()])?;
        get(region)?;
        ensure!(region.to_vec(0, self.bytes.len())? == self.bytes, "the wrong bytes arrived");
        Ok([mean_micros(self.turn, || get(region))?])
    }

    fn put(&self, put: impl Fn() -> Result<()>) -> Result<[f64; 1]> {
        let file = self.folder.join(&self.key);
        self.whole.write(0, &self.bytes)?;
        fs::remove_file(&file)?;
        put()?;
        ensure!(fs::read(&file)? == self.bytes, "the wrong bytes were stored");
        let micros = self.sync().and_then(|()| mean_micros(self.turn, put))?;
        // The next turn must not wait for this one's writes.
        self.sync().map(|()| [micros])
    }

    fn sync(&self) -> Result<()> {
        Ok([&self.key, "bench"].into_iter().try_for_each(|name| fs::File::open(self.folder.join(name))?.sync_all())?)
    }
}
