//! Pairing our devices or interfaces with a peer's.

use farside_wire::{Hello, Interface};

/// Pairs each of `ours` with one of `theirs`, and each of theirs with one of ours, as evenly as can be: the first with
/// the first, and so on. `doubt` is `None` for two that do not reach each other, and only the surest pairs are used.
pub fn spread(ours: usize, theirs: usize, mut doubt: impl FnMut(usize, usize) -> Option<u8>) -> Vec<(usize, usize)> {
    let all = (0..ours).flat_map(|our| (0..theirs).map(move |their| (our, their)));
    let mut fit: Vec<_> = all.filter_map(|(our, their)| Some((doubt(our, their)?, our, their))).collect();
    let surest = fit.iter().map(|(doubt, ..)| *doubt).min();
    fit.retain(|(doubt, ..)| Some(*doubt) == surest);
    let (mut uses, mut pairs) = ([vec![0; ours], vec![0; theirs]], Vec::new());
    loop {
        let cost = |&(_, our, their): &(u8, usize, usize)| (uses[0][our], uses[1][their]);
        let wanted = fit.iter().filter(|pair| cost(pair).0 == 0 || cost(pair).1 == 0);
        let Some(&(_, our, their)) = wanted.min_by_key(|pair| cost(pair).0 + cost(pair).1) else { return pairs };
        (uses[0][our], uses[1][their]) = (uses[0][our] + 1, uses[1][their] + 1);
        pairs.push((our, their));
    }
}

/// The ways between two engines, as indices of their interfaces: those that the dialler's routes name, or else those
/// that share a subnet. Whether they work is for the session to find out.
pub fn ways(dialler: &Hello, listener: &Hello) -> Vec<(usize, usize)> {
    let (from, to) = (&dialler.interfaces, &listener.interfaces);
    let all = || (0..from.len()).flat_map(|our| (0..to.len()).map(move |their| (our, their)));
    let are_beside = |a: &Interface, b: &Interface| a.is_beside(b.ip) && b.is_beside(a.ip);
    let named = dialler.routes.iter().filter_map(|route| {
        let fits = |(a, b): &(usize, usize)| {
            route.joins(&from[*a].name, &to[*b].name) && from[*a].ip.is_ipv4() == to[*b].ip.is_ipv4()
        };
        all().filter(fits).min_by_key(|(a, b)| !are_beside(&from[*a], &to[*b]))
    });
    let mut pairs: Vec<_> = named.collect();
    if pairs.is_empty() {
        // An address that both hosts have, as on a container bridge, leads to neither from the other.
        let is_shared = |one: &Interface, others: &[Interface]| others.iter().any(|other| other.ip == one.ip);
        pairs = spread(from.len(), to.len(), |a, b| {
            let (a, b) = (&from[a], &to[b]);
            (are_beside(a, b) && !a.ip.is_loopback() && !is_shared(a, to) && !is_shared(b, from)).then_some(0)
        });
    }
    // Two interfaces are one way, however many addresses they have.
    let mut seen = std::collections::HashSet::new();
    pairs.retain(|(a, b)| seen.insert((&from[*a].name, &to[*b].name)));
    pairs
}

#[cfg(test)]
mod tests {
    use super::*;
    use farside_verbs_core::EngineId;
    use std::time::Duration;

    #[test]
    fn every_device_of_either_end_gets_a_rail() {
        let any = |_, _| Some(0);
        assert_eq!(spread(3, 3, any), [(0, 0), (1, 1), (2, 2)]);
        assert_eq!(spread(1, 2, any), [(0, 0), (0, 1)]);
        assert_eq!(spread(4, 2, any), [(0, 0), (1, 1), (2, 0), (3, 1)]);
        assert_eq!(spread(2, 2, |a, b| Some(u8::from(a == b))), [(0, 1), (1, 0)]);
        assert_eq!(spread(2, 2, |a, _| (a == 1).then_some(2)), [(1, 0), (1, 1)]);
    }

    fn hello(interfaces: &str, routes: &[&str]) -> Hello {
        let interface = |(name, ip): (&str, &str)| Interface {
            index: None,
            name: name.into(),
            ip: ip.parse().unwrap(),
            prefix: 24,
            megabits: None,
        };
        let interfaces = interfaces.split(' ').map(|word| interface(word.split_once('=').unwrap())).collect();
        let routes = routes.iter().map(|route| route.parse().unwrap()).collect();
        Hello {
            engine: EngineId(0),
            name: String::new(),
            timeout: Duration::ZERO,
            domains: Vec::new(),
            interfaces,
            routes,
        }
    }

    #[test]
    fn ways_join_interfaces_of_one_subnet_unless_routes_name_others() {
        let ours = "lo=127.0.0.1 docker0=172.17.0.1 a=10.1.0.1 b=10.2.0.1 a=fd00::1";
        let theirs = hello("lo=127.0.0.1 docker0=172.17.0.1 y=10.2.0.2 x=10.1.0.2 z=10.3.0.2 x=fd00::2", &[]);
        assert_eq!(ways(&hello(ours, &[]), &theirs), [(2, 3), (3, 2)]);
        assert_eq!(ways(&hello(ours, &["B>z", "a>x", "a>none"]), &theirs), [(3, 4), (2, 3)]);
    }
}
