//! Addresses, as text and behind a valid checksum. They are only parsed, never dialled.

use super::{encode, seal};
use farside_wire::{Address, envelope::Kind};
use std::net::SocketAddr;

pub fn seeds() -> Vec<Vec<u8>> {
    let sockets: Vec<SocketAddr> = ["127.0.0.1:7000", "[::1]:9"].map(|text| text.parse().unwrap()).into();
    let body = encode(&(77u64, sockets, [3u8; 32]));
    vec![Address::parse(&seal(Kind::Address, &body)).unwrap().to_text().into(), body]
}

pub fn check(input: &[u8]) -> bool {
    let accepted = [input, &seal(Kind::Address, input)].map(|bytes| match Address::parse(bytes) {
        Ok(address) => {
            assert!(Address::parse(address.to_text().as_bytes()).is_ok_and(|again| again == address));
            true
        }
        Err(error) => {
            assert_eq!(error.kind(), farside::ErrorKind::InvalidArgument);
            false
        }
    });
    accepted.contains(&true)
}
