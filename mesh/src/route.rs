//! Choosing the provider and the rails that reach a peer, and saying why.

mod pairs;
mod path;

use farside_fabric_ctx::{Gauge, Peer, Rail};
use farside_verbs_core::{Contact, Domain, EngineId, Error, ErrorKind, Result, WeakMap, sync::lock};
pub use farside_wire::Route;
use farside_wire::{DomainCard, Hello, Interface, MAX_RAILS, Session, Way};
pub use path::{PassedOver, Path, RailPath};
use std::sync::{Arc, Mutex};

/// A rail that is more than this many times slower than the fastest stands by, unless it was asked for.
const STANDBY: u32 = 10;

/// Chooses routes for one engine.
pub struct Router {
    engine: EngineId,
    /// Best first, with each provider's together.
    domains: Vec<Arc<dyn Domain>>,
    unavailable: Vec<PassedOver>,
    /// By session, so that all who use one share what is known of its rails.
    peers: Mutex<WeakMap<Peer>>,
}

impl Router {
    /// A router over `domains`, best first. `unavailable` are the providers that the engine does without.
    pub fn new(engine: EngineId, domains: Vec<Arc<dyn Domain>>, unavailable: Vec<PassedOver>) -> Self {
        Self { engine, domains, unavailable, peers: Mutex::default() }
    }

    /// The domains, as peers are told of them.
    pub fn cards(&self) -> Vec<DomainCard> {
        let card = |domain: &Arc<dyn Domain>| {
            let (provider, device) = (domain.caps().provider.clone(), domain.caps().device.clone());
            DomainCard { provider, device, card: domain.card(), megabits: domain.megabits() }
        };
        self.domains.iter().map(card).collect()
    }

    /// The names that a [`Route`] may give for this end, which has those `interfaces`.
    pub fn devices(&self, interfaces: &[Interface]) -> Vec<String> {
        let rides_tcp = self.domains.iter().any(|domain| domain.rides_tcp());
        names(&self.cards(), if rides_tcp { interfaces } else { &[] })
    }

    /// The ways for a session, as [`Listener::choose_ways`](farside_wire::Listener::choose_ways) wants them.
    pub fn ways(dialler: &Hello, listener: &Hello) -> Vec<(usize, usize)> {
        pairs::ways(dialler, listener)
    }

    /// The peer at the other end of `session`: over the rails of its routes, or else the best provider that reaches it.
    pub fn route(&self, session: &Arc<Session>) -> Result<Arc<Peer>> {
        if let Some(peer) = lock(&self.peers).get(session.id()) {
            return Ok(peer);
        }
        let (rails, passed_over) = self.choose(session);
        if rails.is_empty() {
            return Err(unreachable(session, &passed_over));
        }
        let fastest = rails.iter().filter_map(|rail| self.megabits(session, rail)).max().unwrap_or(0);
        let gauge = |rail: Rail| {
            let is_slow = self.megabits(session, &rail).is_some_and(|megabits| megabits < fastest / STANDBY);
            let site = way(session, &rail).map_or_else(|| self.domains[rail.local].site(), |way| way.ours.site());
            (rail, Gauge::new(site, is_slow && session.routes().is_empty()))
        };
        let new = Arc::new(Peer::new(session.clone(), self.engine, rails.iter().copied().map(gauge).collect()));
        let mut peers = lock(&self.peers);
        let peer = peers.get(session.id()).unwrap_or(new);
        peers.insert(session.id(), &peer);
        Ok(peer)
    }

    /// Explains the route to `peer`.
    pub fn path(&self, peer: &Peer) -> Path {
        let session = peer.session();
        let describe = |(index, (rail, gauge)): (usize, (&Rail, &Gauge))| {
            let [device, peer_device] = self.ends(session, rail);
            let addresses = way(session, rail).map(|way| format!("{} to {}", way.ours.ip, way.theirs.ip));
            RailPath {
                device: device.into(),
                peer_device: peer_device.into(),
                via: addresses.or_else(|| self.domains[rail.local].via(contact(session, rail.remote))),
                site: gauge.site.clone(),
                up: peer.works(index),
                standby: gauge.standby,
                bytes: gauge.carried(),
            }
        };
        Path {
            provider: self.domains[peer.rails()[0].local].caps().provider.clone(),
            rails: peer.rails().iter().zip(peer.gauges()).enumerate().map(describe).collect(),
            socket: session.tcp(),
            interface: session.interface(),
            passed_over: self.choose(session).1,
        }
    }

    /// The names of our end of `rail`, and of the peer's.
    fn ends<'a>(&'a self, session: &'a Session, rail: &Rail) -> [&'a str; 2] {
        match way(session, rail) {
            Some(way) => [&way.ours.name, &way.theirs.name],
            None => [&self.domains[rail.local].caps().device, &session.hello().domains[rail.remote].device],
        }
    }

    fn megabits(&self, session: &Session, rail: &Rail) -> Option<u32> {
        let ends = match way(session, rail) {
            Some(way) => [way.ours.megabits, way.theirs.megabits],
            None => [self.domains[rail.local].megabits(), session.hello().domains[rail.remote].megabits],
        };
        ends.into_iter().flatten().min()
    }

    fn choose(&self, session: &Session) -> (Vec<Rail>, Vec<PassedOver>) {
        let (mut chosen, mut passed_over) = (None::<(&str, Vec<Rail>)>, Vec::new());
        let indices: Vec<usize> = (0..self.domains.len()).collect();
        let provider = |index: &usize| self.domains[*index].caps().provider.as_str();
        for ours in indices.chunk_by(|a, b| provider(a) == provider(b)) {
            let name = provider(&ours[0]);
            let rails = match &chosen {
                Some((winner, _)) => Err(format!("{winner} comes first")),
                None => self.rails(session, name, ours),
            };
            match rails {
                Ok(rails) => chosen = Some((name, rails)),
                Err(reason) => passed_over.push(PassedOver { provider: name.into(), reason }),
            }
        }
        passed_over.extend(self.unavailable.iter().cloned());
        (chosen.map(|(_, rails)| rails).unwrap_or_default(), passed_over)
    }

    /// The rails from `ours`, which are the domains of one `provider`, best first; or why there are none.
    fn rails(&self, session: &Session, provider: &str, ours: &[usize]) -> Result<Vec<Rail>, String> {
        let cards = &session.hello().domains;
        let theirs: Vec<usize> =
            (0..cards.len()).filter(|index| cards[*index].provider == provider).take(MAX_RAILS).collect();
        if theirs.is_empty() {
            let offered: Vec<String> = cards.iter().map(|card| card.provider.escape_debug().to_string()).collect();
            return Err(format!("the peer offers only {}", offered.join(", ")));
        }
        let rail = |(our, their): (usize, usize)| Rail { local: ours[our], remote: theirs[their], way: None };
        let reaches = |rail: &Rail| self.domains[rail.local].reaches(contact(session, rail.remote));
        let rides_tcp = self.domains[ours[0]].rides_tcp();
        let over_ways = |pair: Rail| session.ways().map(move |(way, _)| Rail { way: Some(way), ..pair });

        if !session.routes().is_empty() {
            let pairs = (0..ours.len()).flat_map(|our| (0..theirs.len()).map(move |their| (our, their))).map(rail);
            let all: Vec<Rail> = if rides_tcp { over_ways(rail((0, 0))).collect() } else { pairs.collect() };
            let find = |route: &Route| {
                let is_named =
                    |rail: &&Rail| matches!(self.ends(session, rail), [ours, theirs] if route.joins(ours, theirs));
                let rail = all.iter().find(is_named).ok_or_else(|| format!("it has no rail {route}"))?;
                reaches(rail).map(|()| *rail).map_err(|why| format!("on {route}, {why}"))
            };
            return session.routes().iter().take(MAX_RAILS).map(find).collect();
        }

        let mut reason = String::new();
        let doubt = |our, their| {
            let rail = rail((our, their));
            reaches(&rail).map_err(|why| reason = why).ok()?;
            Some(self.domains[rail.local].doubt(contact(session, rail.remote)))
        };
        let mut rails: Vec<Rail> = pairs::spread(ours.len(), theirs.len(), doubt).into_iter().map(rail).collect();
        let first = *rails.first().ok_or(reason)?;
        if rides_tcp {
            rails = over_ways(first).collect();
        }
        if rails.iter().all(|rail| self.megabits(session, rail).is_some()) {
            rails.sort_by_key(|rail| std::cmp::Reverse(self.megabits(session, rail)));
        }
        rails.truncate(MAX_RAILS);
        Ok(rails)
    }
}

fn contact(session: &Session, domain: usize) -> Contact<'_> {
    Contact { card: &session.hello().domains[domain].card, same_host: session.tcp().is_none() }
}

fn way<'a>(session: &'a Session, rail: &Rail) -> Option<&'a Way> {
    session.ways().find(|(number, _)| Some(*number) == rail.way)?.1
}

/// The names of an engine's devices and interfaces, each once.
fn names(cards: &[DomainCard], interfaces: &[Interface]) -> Vec<String> {
    let mut names = Vec::new();
    for name in cards.iter().map(|card| &card.device).chain(interfaces.iter().map(|interface| &interface.name)) {
        names.extend((!names.contains(name)).then(|| name.clone()));
    }
    names
}

/// The first of `wanted` that is not among `names`, with the end of a sentence about it.
pub(crate) fn missing<'a>(mut wanted: impl Iterator<Item = &'a String>, names: &[String]) -> Option<String> {
    let name = wanted.find(|wanted| !names.iter().any(|name| name.eq_ignore_ascii_case(wanted)))?;
    Some(format!("has no device {name:?}; it has {}", names.join(", ").escape_debug()))
}

fn unreachable(session: &Session, passed_over: &[PassedOver]) -> Error {
    let (hello, wanted) = (session.hello(), session.routes().iter().map(|route| &route.peer_device));
    let text = match missing(wanted, &names(&hello.domains, &hello.interfaces)) {
        Some(lack) => format!("{} {lack}. An interface counts only if its engine listens there", session.label()),
        None => {
            let reasons: Vec<String> = passed_over.iter().map(PassedOver::to_string).collect();
            format!("no provider reaches {}: {}", session.label(), reasons.join("; "))
        }
    };
    Error::new(ErrorKind::Unavailable, text)
}
