//! Descriptors behind a valid checksum, and transfers through whatever they import as.
//!
//! The first byte picks the kind of descriptor, the provider and the key. The body's engine and key, which no fuzzer
//! would guess, are put in front of the rest.

use super::{encode, seal};
use farside::{Atomic, Engine, Grant, Pages, Peer, Region, Transfer};
use farside_sim::{Profile, Sim};
use farside_wire::envelope::{self, Kind};
use std::{sync::LazyLock, time::Duration};

const PAGE: usize = 64;
const LEN: usize = 8 * PAGE;

struct Bed {
    peer: Peer,
    local: Region,
    pages: Pages,
    /// Of the owner's region, only the middle half is granted.
    owned: Region,
    grants: [Grant; 2],
    /// All of it is open, and mapped where the provider can.
    whole: Region,
}

static BEDS: LazyLock<Vec<Bed>> = LazyLock::new(|| {
    let sim: fn() -> farside::Builder = || Engine::builder().domain(Sim::new(Profile::unordered(), 0));
    let builders = [Some(sim), cfg!(feature = "shm").then_some(|| Engine::builder().providers(["shm"]))];
    let bed = |builder: fn() -> farside::Builder| {
        let [near, far] = [(); 2].map(|()| builder().contexts(1).spin(Duration::ZERO).open().unwrap());
        let (local, owned) = (near.register(vec![1; LEN]).unwrap(), far.alloc(LEN).unwrap());
        let pages = far.pages([&owned], PAGE).unwrap();
        let grants = [owned.grant(LEN / 4, LEN / 2).unwrap(), pages.grant([5, 2, 3]).unwrap()];
        let (peer, pages) = (near.connect(far.address()).unwrap(), near.pages([&local], PAGE).unwrap());
        Bed { peer, local, pages, owned, grants, whole: far.alloc(LEN).unwrap() }
    };
    builders.into_iter().flatten().map(bed).collect()
});

/// The bed, the kind, and a true descriptor.
fn choose(choice: u8) -> (&'static Bed, Kind, Vec<u8>) {
    let bed = &BEDS[usize::from(choice / 3) % BEDS.len()];
    match choice % 3 {
        0 => (bed, Kind::Region, bed.grants[0].descriptor()),
        1 => (bed, Kind::Pages, bed.grants[1].descriptor()),
        _ => (bed, Kind::Region, bed.whole.descriptor()),
    }
}

fn engine_and_key(kind: Kind, descriptor: &[u8]) -> Vec<u8> {
    encode(&envelope::open::<(u64, u64)>(kind, descriptor).unwrap())
}

pub fn seeds() -> Vec<Vec<u8>> {
    let seed = |choice| {
        let (_, kind, descriptor) = choose(choice);
        [&[choice], &descriptor[2 + engine_and_key(kind, &descriptor).len()..descriptor.len() - 4]].concat()
    };
    (0..6).map(seed).collect()
}

pub fn check(input: &[u8]) -> bool {
    let Some((&choice, rest)) = input.split_first() else { return false };
    let (bed, kind, descriptor) = choose(choice);
    let (peer, forged) = (&bed.peer, seal(kind, &[&engine_and_key(kind, &descriptor), rest].concat()));
    let transfers: farside::Result<Vec<farside::Result<Transfer>>> = if kind == Kind::Region {
        peer.region(forged).map(|remote| {
            let ends = [0, remote.len().saturating_sub(8)];
            vec![peer.write(&bed.local, 0, &remote, ends, 8, None), peer.start_atomic(&remote, ends[1], Atomic::add(1))]
        })
    } else {
        let write = |pages: farside::RemotePages| peer.write_pages(&bed.pages, 0, &pages, [0, pages.count() - 1], None);
        peer.granted_pages(forged).map(|pages| vec![write(pages)])
    };
    for transfer in transfers.iter().flatten().flatten() {
        let outcome = transfer.wait_timeout(Duration::from_secs(60));
        assert!(!outcome.is_err_and(|error| error.kind() == farside::ErrorKind::Timeout));
    }
    // A device's keys are small numbers, so there a forgery may be the true key of the whole region.
    let outside = [0, 3 * LEN / 4].map(|offset| bed.owned.to_vec(offset, LEN / 4).unwrap()).concat();
    assert!(outside == [0; LEN / 2] || peer.path().provider == "sim", "a write went past its grant");
    assert!(peer.is_connected());
    transfers.is_ok()
}
