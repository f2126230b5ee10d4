//! The text after `verbs:`, which names ports and overrides what would be chosen for them.

use farside_verbs_core::{Error, Result};
use std::ops::RangeInclusive;

const SETTINGS: &str = "port, gid, mtu, reads, tc, sl, pkey, srq and atomics";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Options {
    /// Each device, with its port if one was named. None means all.
    pub devices: Vec<(String, Option<u8>)>,
    /// For devices that have no port of their own.
    pub port: Option<u8>,
    pub gid: Option<u8>,
    /// In bytes.
    pub mtu: Option<u16>,
    pub reads: Option<u8>,
    pub traffic_class: u8,
    pub service_level: u8,
    pub pkey_index: u16,
    /// Whether the device carries out atomics.
    pub native_atomics: bool,
    /// Each link has receives of its own, as on a device with no shared receive queues.
    pub no_srq: bool,
}

impl Options {
    /// Reads words such as `mlx5_0:1+mlx5_1:gid=3`. A bare number is the port of the device before it.
    pub fn parse(text: &str) -> Result<Self> {
        let text = text.split('=').map(str::trim).collect::<Vec<_>>().join("=");
        let mut options = Self::default();
        let words = text.split(|c: char| ":;+/".contains(c) || c.is_whitespace());
        for word in words.filter(|word| !word.is_empty()) {
            match (word.split_once('='), options.devices.last_mut()) {
                (Some((name, value)), _) => options.set(&name.to_lowercase(), &value.to_lowercase())?,
                (None, Some((_, port @ None))) if word.bytes().all(|byte| byte.is_ascii_digit()) => {
                    *port = Some(number("port", word, 1..=255)?);
                }
                (None, _) => options.devices.push((word.into(), None)),
            }
        }
        Ok(options)
    }

    fn set(&mut self, name: &str, value: &str) -> Result<()> {
        match name {
            "port" => self.port = Some(number(name, value, 1..=255)?),
            "gid" | "gid_index" | "gid-index" => self.gid = Some(number(name, value, 0..=255)?),
            "reads" => self.reads = Some(number(name, value, 1..=255)?),
            "tc" => self.traffic_class = number(name, value, 0..=255)?,
            "sl" => self.service_level = number(name, value, 0..=15)?,
            "pkey" => self.pkey_index = number(name, value, 0..=0x7fff)?,
            "mtu" => {
                self.mtu = Some(match value {
                    "256" => 256,
                    "512" => 512,
                    "1024" | "1k" | "1kib" => 1024,
                    "2048" | "2k" | "2kib" => 2048,
                    "4096" | "4k" | "4kib" => 4096,
                    _ => return Err(bad(name, value, "256, 512, 1024, 2048 or 4096")),
                });
            }
            "atomics" if matches!(value, "nic" | "owner") => self.native_atomics = value == "nic",
            "srq" if matches!(value, "on" | "off") => self.no_srq = value == "off",
            "srq" => return Err(bad(name, value, "on or off")),
            "atomics" => return Err(bad(name, value, "nic or owner")),
            _ => return Err(Error::invalid(format!("there is no setting {name:?}; the settings are {SETTINGS}"))),
        }
        Ok(())
    }

    /// Whether that device is wanted.
    pub fn wants_device(&self, device: &str) -> bool {
        self.devices.is_empty() || self.devices.iter().any(|(name, _)| name.eq_ignore_ascii_case(device))
    }

    /// The ports of a wanted device that were named. None means all.
    pub fn ports_of(&self, device: &str) -> Vec<u8> {
        let named = self.devices.iter().filter(|(name, _)| name.eq_ignore_ascii_case(device));
        let mut ports: Vec<u8> = named.filter_map(|(_, port)| *port).collect();
        ports.extend(self.port.filter(|_| ports.is_empty()));
        ports.sort_unstable();
        ports.dedup();
        ports
    }
}

fn number<T: TryFrom<u16>>(name: &str, value: &str, range: RangeInclusive<u16>) -> Result<T> {
    let number = value.parse().ok().filter(|number| range.contains(number)).and_then(|number| T::try_from(number).ok());
    number.ok_or_else(|| bad(name, value, &format!("a number from {} to {}", range.start(), range.end())))
}

fn bad(name: &str, value: &str, wanted: &str) -> Error {
    Error::invalid(format!("{name} must be {wanted}, not {value:?}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_ways_that_people_write_it() {
        let want = Options {
            devices: vec![("mlx5_0".into(), Some(2)), ("mlx5_1".into(), None)],
            gid: Some(3),
            mtu: Some(4096),
            ..Options::default()
        };
        for text in ["mlx5_0:2+mlx5_1:gid=3:mtu=4096", " mlx5_0/2 mlx5_1; GID_INDEX = 3; MTU=4KiB:"] {
            assert_eq!(Options::parse(text).unwrap(), want);
        }
        assert!(want.wants_device("MLX5_1") && !want.wants_device("mlx5_2"));
        assert_eq!([want.ports_of("mlx5_0"), want.ports_of("mlx5_1")], [vec![2], vec![]]);
        assert_eq!(Options::parse("port=2").unwrap().ports_of("any"), [2]);
    }

    #[test]
    fn bad_settings_say_what_is_allowed() {
        for (text, hint) in [
            ("mtu=1500", "1024, 2048 or 4096"),
            ("gid=-1", "0 to 255"),
            ("mlx5_0:0", "1 to 255"),
            ("sl=16", "0 to 15"),
            ("atomics=yes", "nic or owner"),
            ("speed=9", SETTINGS),
        ] {
            let error = Options::parse(text).unwrap_err().to_string();
            assert!(error.contains(hint), "{error}");
        }
    }
}
