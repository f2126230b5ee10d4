//! Many peers and many threads at once.

use crate::{Outcome, bed::*, far::Far, machine::affordable_links};
use farside::ErrorKind;

crate::cases![peers_all_connect_to_each_other_at_once, threads_share_an_engine_while_regions_and_peers_come_and_go];

fn peers_all_connect_to_each_other_at_once(bed: &Bed) -> Outcome {
    const SLOT: usize = 50_000;
    let count = if bed.is_slow() { 4 } else { bed.count(12, 32) };
    let count = count.min((affordable_links(bed) / 2).isqrt().max(2));
    let name = |rank: usize| format!("{} {rank}", ["near", "far"][rank % 2]);
    let crowd: Vec<Far> = (0..count).map(|rank| Far::start(bed, &name(rank))).collect();
    let card = |(rank, far): (usize, &Far)| (far.address.clone(), far.region(KINDS[rank / 2 % 2], count * SLOT, 0).1);
    let cards: Vec<_> = crowd.iter().enumerate().map(card).collect();
    let begin = |(rank, far): (usize, &Far)| {
        far.order((rank, cards.clone()), |side, (rank, cards)| {
            let source = region(&side.engine, Kind::User, SLOT, rank as u64 + 1);
            in_threads(cards.len(), |other| {
                let peer = side.engine.connect(&cards[other].0).unwrap();
                let remote = peer.region(&cards[other].1).unwrap();
                finish(peer.write(&source, 0, &remote, rank * SLOT, SLOT, &vec![rank as u8])).unwrap();
            });
            let arrival = |_| {
                let from = side.note().payload[0] as usize;
                assert_same(&side.regions[0].to_vec(from * SLOT, SLOT).unwrap(), &pattern(SLOT, from as u64 + 1));
                from
            };
            cards.iter().map(arrival).collect::<std::collections::BTreeSet<usize>>().len()
        })
    };
    crowd.iter().enumerate().for_each(begin);
    crowd.iter().for_each(|far| assert_eq!(far.result::<usize>(), count));
    Ok(())
}

fn threads_share_an_engine_while_regions_and_peers_come_and_go(bed: &Bed) -> Outcome {
    let (engine, steady) = (bed.near(), [Far::start(bed, "far"), Far::start(bed, "far 2")]);
    let rounds = bed.count(80, 1000);
    in_threads(9, |thread| {
        let mut rng = fastrand::Rng::with_seed(thread as u64);
        if thread == 8 {
            for _ in 0..rounds.div_ceil(8) {
                let visitor = Far::start(bed, "far visitor");
                let peer = engine.connect(&visitor.address).unwrap();
                let remote = peer.region(visitor.region(KINDS[rng.usize(..2)], 70_000, 0).1).unwrap();
                round_trip(&engine, &peer, &remote, 1).unwrap();
            }
            return;
        }
        for _ in 0..rounds {
            let most = [100, 20_000, bed.scale(400_000)][rng.usize(..3)];
            let (far, len) = (&steady[rng.usize(..2)], rng.usize(1..most));
            // The last thread to close its handle disconnects, perhaps while another connects.
            let peer = engine.connect(&far.address).unwrap();
            let (number, descriptor) = far.region(KINDS[rng.usize(..2)], len, 0);
            let (remote, local) = (peer.region(descriptor).unwrap(), region(&engine, KINDS[rng.usize(..2)], len, 1));
            round_trip(&engine, &peer, &remote, rng.u64(1..)).unwrap();
            let read = peer.read(&local, [0; 8], &remote, 0, len, None).unwrap();
            let why = [ErrorKind::Cancelled, ErrorKind::Closed, ErrorKind::Stale][rng.usize(..3)];
            match why {
                ErrorKind::Cancelled => read.cancel(),
                ErrorKind::Closed => local.close().unwrap(),
                _ => {}
            }
            far.call(number, |side, number| side.regions[number].close().unwrap());
            if let Err(error) = finish(Ok(read)) {
                assert_eq!(error.kind(), why, "{error}");
            }
            peer.close();
        }
    });
    assert_eq!(steady.iter().map(|far| far.notes().len()).sum::<usize>(), 8 * rounds);
    Ok(())
}
