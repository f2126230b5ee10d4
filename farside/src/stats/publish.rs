//! Passes the peers' counts on to the `metrics` facade, off the data path.

use super::Roll;
use crate::{Counts, EngineId, Result};
use metrics::{counter, gauge, histogram};
use std::{
    collections::HashMap,
    sync::{Arc, mpsc},
    time::Duration,
};

/// Publishes every `interval`, and once more when the returned sender is dropped.
pub fn start(engine: String, roll: Arc<Roll>, interval: Duration) -> Result<mpsc::Sender<()>> {
    let (keep_going, stop) = mpsc::channel();
    farside_wire::spawn("farside-metrics", move || {
        let (mut published, mut going) = (HashMap::new(), true);
        while going {
            going = stop.recv_timeout(interval) == Err(mpsc::RecvTimeoutError::Timeout);
            published = publish(&engine, &roll, published);
        }
    })?;
    Ok(keep_going)
}

/// Publishes what was counted since `before`, and returns the counts now.
fn publish(engine: &str, roll: &Roll, mut before: HashMap<EngineId, Counts>) -> HashMap<EngineId, Counts> {
    let peers = roll.stats();
    gauge!("farside_peers", "engine" => engine.to_owned()).set(peers.iter().filter(|p| p.connected).count() as f64);
    for peer in &peers {
        let (now, before) = (&peer.counts, before.remove(&peer.id).unwrap_or_default());
        let labels = [("engine", engine.to_owned()), ("peer", peer.name.clone())];
        for (name, now, before) in [
            ("farside_transfers_total", now.transfers, before.transfers),
            ("farside_errors_total", now.errors, before.errors),
            ("farside_written_bytes_total", now.bytes_written, before.bytes_written),
            ("farside_read_bytes_total", now.bytes_read, before.bytes_read),
            ("farside_queue_waits_total", now.queue_waits, before.queue_waits),
            ("farside_notifications_total", now.notifications, before.notifications),
        ] {
            counter!(name, &labels).increment(now.saturating_sub(before));
        }
        let latency = histogram!("farside_transfer_seconds", &labels);
        for (bucket, (now, before)) in (0..).zip(now.latency_us.iter().zip(before.latency_us)) {
            latency.record_many(2f64.powi(bucket) * 1e-6, now.saturating_sub(before) as usize);
        }
    }
    peers.into_iter().map(|peer| (peer.id, peer.counts)).collect()
}
