//! The smallest transfer between two processes: `cargo run -p farside --example hello`.
//!
//! The first process owns a region. It starts a second one, which writes two blocks into it and notifies.

use anyhow::{Context, Result, ensure};
use farside::Engine;
use std::{
    env,
    io::{self, Read, Write},
    process::{Command, Stdio},
    time::Duration,
};

fn main() -> Result<()> {
    match env::var("OWNER_ADDRESS") {
        Ok(address) => writer(&address),
        Err(_) => owner(),
    }
}

fn owner() -> Result<()> {
    let engine = Engine::new()?;
    let region = engine.alloc(1 << 20)?;

    // The address and the descriptor may travel by any means that keeps them secret.
    let mut writer =
        Command::new(env::current_exe()?).env("OWNER_ADDRESS", engine.address()).stdin(Stdio::piped()).spawn()?;
    writer.stdin.take().context("no pipe")?.write_all(&region.descriptor())?;

    // When the notification is here, so is all of its data.
    let note = engine.next_notification(Some(Duration::from_secs(60)))?.context("the writer sent nothing")?;
    let text = [region.to_vec(4096, 11)?, region.to_vec(65536, 12)?].concat();
    println!("{}: {}", str::from_utf8(&note.payload)?, str::from_utf8(&text)?);
    ensure!(writer.wait()?.success(), "the writer failed");
    Ok(())
}

fn writer(address: &str) -> Result<()> {
    let mut descriptor = Vec::new();
    io::stdin().read_to_end(&mut descriptor)?;

    let engine = Engine::new()?;
    let local = engine.register(b"Hello from the far side".to_vec())?;
    let peer = engine.connect(address)?;
    let remote = peer.region(descriptor)?;
    Ok(peer.write(&local, [0, 11], &remote, [4096, 65536], [11, 12], "request 7")?.wait()?)
}
