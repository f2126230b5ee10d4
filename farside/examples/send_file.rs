//! Sends a file of any size to a second process as shuffled pages, and compares the copy with the original:
//! `cargo run --release -p farside --example send_file -- SOURCE COPY`.
//!
//! The receiver has a pool of pages, as a KV cache does. For each poolful of the file, the sender writes the pages to
//! random places in the pool, and its notification tells the receiver where they are.

use anyhow::{Context, Result, bail, ensure};
use farside::{Engine, Notification, PeerEvent};
use std::{
    env,
    fs::{self, File},
    io::{Read, Write},
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

const PAGE: usize = 16 << 10;
const PAGES: usize = 1024;
const POOL: usize = PAGE * PAGES;

/// The bytes in a poolful, and where in the pool each of its pages is. No bytes means the end of the file.
type Layout = (usize, Vec<usize>);

fn main() -> Result<()> {
    let paths: Vec<PathBuf> = env::args_os().skip(1).map(PathBuf::from).collect();
    let [source, copy] = &paths[..] else { bail!("usage: send_file SOURCE COPY") };
    if let Ok(address) = env::var("SENDER_ADDRESS") {
        return receive(&address, copy);
    }
    // It is read twice, which a pipe cannot be.
    let is_file = fs::metadata(source).with_context(|| format!("cannot read {source:?}"))?.is_file();
    ensure!(is_file, "{source:?} is not a regular file");
    let file = File::open(source).with_context(|| format!("cannot read {source:?}"))?;
    File::create_new(copy).with_context(|| format!("cannot create {copy:?}, which must be a new file"))?;

    let engine = Engine::new()?;
    let mut receiver =
        Command::new(env::current_exe()?).args(&paths).env("SENDER_ADDRESS", engine.address()).spawn()?;
    let joined = engine.next_peer_event(Some(Duration::from_secs(60)))?.context("the receiver did not connect");
    let sent = joined.and_then(|_| send(&engine, &file));
    if sent.is_err() {
        // The receiver ends when it loses us.
        engine.close()?;
    }
    let (received, sent) = (receiver.wait()?, sent?);
    ensure!(received.success(), "the receiver failed");
    ensure!(same(source, copy)?, "{copy:?} differs from {source:?}");
    println!("sent {sent} bytes as shuffled pages; the copy is identical");
    Ok(())
}

fn send(engine: &Engine, file: &File) -> Result<u64> {
    let Notification { peer, payload: descriptor, .. } = next(engine)?;
    let region = engine.alloc(POOL)?;
    let (ours, theirs) = (engine.pages([&region], PAGE)?, peer.pages([&peer.region(descriptor)?], PAGE)?);
    let (mut places, mut sent) = (Vec::from_iter(0..PAGES), 0);
    loop {
        let bytes = poolful(file)?;
        region.write(0, &bytes)?;
        fastrand::shuffle(&mut places);
        let places = &places[..bytes.len().div_ceil(PAGE)];
        let layout = postcard::to_stdvec(&(bytes.len(), places))?;
        peer.write_pages(&ours, 0..places.len(), &theirs, places, &layout)?.wait()?;
        if bytes.is_empty() {
            return Ok(sent);
        }
        // The receiver answers when its pool is free again.
        next(engine)?;
        sent += bytes.len() as u64;
    }
}

fn receive(address: &str, path: &Path) -> Result<()> {
    let mut file = File::options().append(true).open(path)?;
    let engine = Engine::new()?;
    let (pool, sender) = (engine.alloc(POOL)?, engine.connect(address)?);
    sender.notify(&pool.descriptor())?;
    loop {
        let (len, places): Layout = postcard::from_bytes(&next(&engine)?.payload)?;
        if len == 0 {
            return Ok(());
        }
        for (start, place) in (0..len).step_by(PAGE).zip(places) {
            let page = pool.to_vec(place * PAGE, PAGE.min(len - start))?;
            file.write_all(&page).with_context(|| format!("cannot write to {path:?}"))?;
        }
        sender.notify("free")?;
    }
}

/// The next notification, unless the other process is lost first.
fn next(engine: &Engine) -> Result<Notification> {
    let mut lost = None;
    loop {
        if let Some(note) = engine.next_notification(Some(Duration::from_millis(100)))? {
            return Ok(note);
        }
        if let Some(PeerEvent::Lost(_, why)) = lost {
            bail!(why);
        }
        lost = engine.next_peer_event(Some(Duration::ZERO))?;
    }
}

/// The next bytes of `file`: as many as fill the pool, or all that are left.
fn poolful(file: &File) -> Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(POOL);
    file.take(POOL as u64).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn same(left: &Path, right: &Path) -> Result<bool> {
    let (left, right) = (File::open(left)?, File::open(right)?);
    loop {
        let (left, right) = (poolful(&left)?, poolful(&right)?);
        if left != right || left.is_empty() {
            return Ok(left == right);
        }
    }
}
