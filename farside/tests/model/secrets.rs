//! Secrets and keys reach no log, no error and no `Debug` output.

use crate::{
    parsers::caller::{Caller, Way, secret},
    rig::*,
    strangers::wrong_address,
};
use farside::{Builder, Engine};
use farside_sim::{Profile, Sim};
use farside_wire::envelope::{self, Kind};
use std::{
    fmt::{Debug, Write},
    sync::Mutex,
    time::Duration,
};
use tracing::{Event, Metadata, field::Field, span};

/// All that any engine of this process logs while the test runs, at every level.
static LOG: Mutex<Option<Vec<String>>> = Mutex::new(None);

struct Recorder;

fn keep(field: &Field, value: &dyn Debug) {
    let line = format!("{field}={value:?}");
    LOG.lock().unwrap().iter_mut().for_each(|log| log.push(line.clone()));
}

impl tracing::Subscriber for Recorder {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn event(&self, event: &Event<'_>) {
        event.record(&mut keep);
    }

    fn new_span(&self, span: &span::Attributes<'_>) -> span::Id {
        span.record(&mut keep);
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, values: &span::Record<'_>) {
        values.record(&mut keep);
    }

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

/// The ways that eight secret bytes might be printed.
fn spellings(bytes: [u8; 8]) -> [String; 4] {
    let (number, list) = (u64::from_le_bytes(bytes), format!("{bytes:?}"));
    let hex = format!("{:x}", u64::from_be_bytes(bytes));
    [number.to_string(), format!("{number:x}"), hex, list.trim_matches(['[', ']']).into()]
}

/// Lives through the usual troubles, and returns all that was shown to the user and all that must not be.
fn story(builder: impl Fn() -> Builder) -> (String, Vec<String>) {
    let [near, far] = ["near", "far"].map(|name| builder().name(name).open().unwrap());
    let (peer, local, owned) = (near.connect(far.address()).unwrap(), near.alloc(64).unwrap(), far.alloc(64).unwrap());
    let pages = far.pages([&owned], 8).unwrap();
    let (range, paged) = (owned.grant(0, 32).unwrap(), pages.grant([1]).unwrap());
    let descriptors = [owned.descriptor(), range.descriptor(), paged.descriptor()];
    let (whole, granted) = (peer.region(&descriptors[0]).unwrap(), peer.region(&descriptors[1]).unwrap());

    let mut shown = String::new();
    let mut show = |value: &dyn Debug| writeln!(shown, "{value:?}").unwrap();
    show(&(&far, &peer, peer.path(), &owned, &pages, &range, &whole, peer.granted_pages(&descriptors[2])));
    show(&(peer.write(&local, 0, &granted, 0, 8, "note"), far.next_notification(Some(PATIENCE))));
    range.revoke().and_then(|()| owned.close()).unwrap();
    for remote in [&whole, &granted] {
        show(&peer.write(&local, 0, remote, 0, 8, "stale").map(|transfer| (transfer.wait(), transfer)));
        show(&(peer.fetch_add(remote, 0, 1), peer.fetch_add(remote, 99, 1)));
    }
    for text in descriptors.iter().chain([&far.address().into_bytes()]) {
        show(&(peer.region(text), peer.granted_pages(text), peer.region(&text[1..]), near.connect(&text[1..])));
    }
    show(&(near.connect(wrong_address(&far)), near.connect(&descriptors[0])));
    let mut stranger = Caller::new(&far, Way::Loopback);
    stranger.say(far.address().as_bytes());
    stranger.rest();
    peer.close();
    std::iter::from_fn(|| near.next_peer_event(Some(Duration::ZERO)).unwrap()).for_each(|event| show(&event));

    let key = |(kind, descriptor): (Kind, &Vec<u8>)| envelope::open::<(u64, u64)>(kind, descriptor).unwrap().1;
    let keys = [Kind::Region, Kind::Region, Kind::Pages].into_iter().zip(&descriptors).map(key).map(u64::to_le_bytes);
    let tails = descriptors.iter().map(|descriptor| *descriptor[12..].first_chunk().unwrap());
    let secrets = keys.chain(tails).chain([*secret(&far).last_chunk().unwrap()]);
    let address = far.address();
    (shown, secrets.flat_map(spellings).chain([address[address.len() - 24..][..16].into()]).collect())
}

#[test]
fn secrets_and_keys_reach_no_log_error_or_debug_output() {
    *LOG.lock().unwrap() = Some(Vec::new());
    tracing::subscriber::set_global_default(Recorder).unwrap();
    let mut stories = vec![story(|| Engine::builder().domain(Sim::new(Profile::unordered(), 0)))];
    stories.extend(software_providers().map(|provider| story(|| Engine::builder().providers([provider]))));
    let log = LOG.lock().unwrap().take().unwrap();
    for event in ["connected", "disconnected", "refused a connection"] {
        assert!(log.contains(&format!("message={event}")), "nothing logged {event:?}");
    }
    for (shown, secrets) in &stories {
        for line in log.iter().map(String::as_str).chain(shown.lines()) {
            assert!(!secrets.iter().any(|secret| line.to_lowercase().contains(&secret.to_lowercase())), "{line}");
        }
    }
}
