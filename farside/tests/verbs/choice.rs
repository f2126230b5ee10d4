//! Finding the library, choosing ports, and saying why.

use crate::{Outcome, bed::*, child::alone, in_guest, ports, verbs};
use farside::{Engine, ErrorKind, MAX_PAYLOAD};
use std::fs;

pub fn open(provider: &str) -> farside::Result<()> {
    Engine::builder().providers([provider]).open().map(drop)
}

/// Checks that `provider` carries a transfer within this process.
pub fn check_works(provider: &str) {
    let (near, far) = (Bed::new(provider).near(), Bed::new(provider).near());
    let (peer, region) = (near.connect(far.address()).unwrap(), far.alloc(1 << 20).unwrap());
    round_trip(&near, &peer, &peer.region(region.descriptor()).unwrap(), 1).unwrap();
}

fn has_library() -> bool {
    fs::read_to_string("/proc/self/maps").unwrap().contains("libibverbs")
}

pub fn program_starts_without_the_library() -> Outcome {
    // The loader stops at the first file of the name, so a program that was linked to the library would not start.
    let folder = format!("{}/no-verbs", env!("CARGO_TARGET_TMPDIR"));
    fs::create_dir_all(&folder).unwrap();
    for library in ["libibverbs.so.1", "librdmacm.so.1"] {
        fs::write(format!("{folder}/{library}"), "").unwrap();
    }
    let launcher = vec!["env".into(), format!("LD_LIBRARY_PATH={folder}")];
    alone(&Bed { launcher, ..Bed::default() }, |_| {
        assert_fails(open("verbs"), ErrorKind::Unavailable, &["cannot load libibverbs", "install rdma-core"]);
        if cfg!(any(feature = "shm", feature = "tcp")) {
            check_works(AUTOMATIC);
        }
        Ok(())
    })
}

pub fn library_is_loaded_only_when_needed() -> Outcome {
    alone(&Bed::default(), |_| {
        assert!(!has_library());
        let refusal = open("verbs").err().map(|error| error.to_string()).unwrap_or_default();
        assert!(has_library() && !refusal.contains("cannot load"), "{refusal}");
        Ok(())
    })
}

pub fn wrong_names_list_what_there_is() -> Outcome {
    let ports = ports()?;
    let devices: Vec<&str> = ports.iter().map(|port| port.split(':').next().unwrap()).collect();
    assert_fails(open("verbs:mxl5_0"), ErrorKind::Unavailable, &[&["\"mxl5_0\""], &devices[..]].concat());
    assert_fails(open(&format!("verbs:{}:99", devices[0])), ErrorKind::InvalidArgument, &["its ports are 1 to"]);
    assert_fails(open("verbs:reads=255"), ErrorKind::InvalidArgument, &["over the limit of"]);
    open(&format!(" Verbs: {} ", ports[0].to_uppercase())).unwrap();
    Ok(())
}

pub fn path_says_why_verbs_was_passed_over() -> Outcome {
    ports()?;
    if !cfg!(all(feature = "shm", feature = "tcp")) {
        return Err("it needs the features shm and tcp");
    }
    alone(&Bed::new("tcp"), |bed| {
        let pair = bed.pair();
        pair.assert_works(1000);
        let path = pair.peer.path();
        assert!(path.provider == "tcp" && path.to_string().contains("not verbs: it was not asked for"), "{path}");
        assert!(!has_library());

        let path = Bed::new(AUTOMATIC).pair().peer.path();
        let why = if in_guest() { "not verbs: rxe0 is Soft-RoCE, which is slower than TCP" } else { "not verbs: " };
        assert!(path.provider == "shm" && path.to_string().contains(why), "{path}");
        Ok(())
    })
}

pub fn unequal_ends_agree_on_mtu_and_read_depth() -> Outcome {
    for (near, far) in [("mtu=256:reads=1", ""), ("", "mtu=512:reads=2")] {
        let pair = verbs(near, far)?.pair();
        let (local, (_, remote)) = (region(&pair.engine, Kind::User, 200_000, 0), pair.remote(Kind::User, 200_000, 1));
        // Back to front, so that the reads stay apart and many are in flight.
        let (places, payload): (Vec<usize>, _) =
            ((0..100).map(|block| block * 2000).collect(), pattern(MAX_PAYLOAD, 2));
        let reversed: Vec<usize> = places.iter().rev().copied().collect();
        finish(pair.peer.read(&local, &places[..], &remote, &reversed[..], 2000, &payload)).unwrap();
        assert_same(&contents(&local), &pattern(200_000, 1).rchunks(2000).collect::<Vec<_>>().concat());
        assert_eq!(pair.far.notes(), [payload]);
        pair.assert_works(100_000);
    }
    Ok(())
}

pub fn links_can_do_without_a_shared_receive_queue() -> Outcome {
    let pair = verbs("srq=off", "srq=off")?.pair();
    let (local, (_, remote)) = (region(&pair.engine, Kind::User, 8, 1), pair.remote(Kind::User, 8, 0));
    let payloads: Vec<Vec<u8>> = (1..=100).map(|seed| pattern(30 * seed, seed as u64)).collect();
    let notes: Vec<_> = payloads.iter().map(|payload| pair.peer.start_notify(payload)).collect();
    notes.into_iter().for_each(|note| finish(note).unwrap());
    assert_eq!(pair.peer.fetch_add(&remote, 0, 1).unwrap(), 0);
    // A stale key breaks the link, and the next one goes on from its last message.
    pair.far.call((), |side, ()| side.regions.clear());
    assert_stale(finish(pair.peer.write(&local, 0, &remote, 0, 8, "stale")));
    pair.peer.notify("last").unwrap();
    assert_eq!(pair.far.notes(), [payloads, vec![b"last".into()]].concat());
    Ok(())
}

pub fn every_port_is_a_rail() -> Outcome {
    let (ports, pair) = (ports()?, Bed::new("verbs").pair());
    let rails: Vec<String> = pair.peer.path().rails.into_iter().map(|rail| rail.device).collect();
    assert_eq!(rails, ports);
    pair.assert_works(4 << 20);
    Ok(())
}
