//! An engine's settings.

use crate::{Domain, Engine, Error, Result, Selection, core::Core};
use farside_fabric_ctx::Settings;
use std::{num::NonZero, sync::Arc, time::Duration};

const MIN_TIMEOUT: Duration = Duration::from_millis(10);
/// Longer timeouts are cut to this, which no clock overflows on.
const MAX_TIMEOUT: Duration = Duration::from_secs(10 * 365 * 24 * 3600);
const MAX_NAME: usize = 256;

/// Settings for a new [`Engine`]. `docs/settings.md` has them in one table.
#[derive(Clone)]
#[must_use]
pub struct Builder {
    pub(crate) providers: Option<Vec<String>>,
    pub(crate) domains: Vec<Arc<dyn Domain>>,
    pub(crate) listen: Option<String>,
    pub(crate) name: Option<String>,
    #[cfg_attr(not(feature = "tcp"), expect(dead_code, reason = "only that provider reads it"))]
    pub(crate) cores: usize,
    pub(crate) contexts: usize,
    pub(crate) selection: Selection,
    pub(crate) copy_threads: usize,
    pub(crate) settings: Settings,
    #[cfg(feature = "metrics")]
    pub(crate) metrics: Option<Duration>,
}

impl Default for Builder {
    fn default() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        Self {
            providers: None,
            domains: Vec::new(),
            listen: None,
            name: None,
            cores,
            contexts: cores.min(8),
            selection: Selection::default(),
            copy_threads: (cores - 1).min(3),
            #[cfg(feature = "metrics")]
            metrics: None,
            settings: Settings {
                timeout: Duration::from_secs(30),
                spin: Duration::from_micros(200),
                max_operations: 65536,
                depth: None,
                max_message: None,
                links: None,
            },
        }
    }
}

impl Builder {
    /// Uses only these providers, best first, and fails if one cannot be opened. By default, all that can be.
    pub fn providers(mut self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.providers = Some(names.into_iter().map(|name| name.as_ref().into()).collect());
        self
    }

    /// Adds a domain of a provider of your own, ahead of any in [`Builder::providers`] and in place of the default ones.
    pub fn domain(mut self, domain: Arc<dyn Domain>) -> Self {
        self.domains.push(domain);
        self
    }

    /// Where to listen for other hosts: an address, host name or interface, with or without a port, or `0.0.0.0` for
    /// everywhere. By default, loopback only.
    pub fn listen(mut self, at: impl Into<String>) -> Self {
        self.listen = Some(at.into());
        self
    }

    /// What peers call this engine in errors and logs. By default, the host's name and the process id.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = Some(name.into());
        self
    }

    /// How long a peer may be silent, or its transfers stuck, before it is lost. By default 30 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.settings.timeout = timeout.min(MAX_TIMEOUT);
        self
    }

    /// How long a wait polls in vain before it sleeps. By default 200 µs.
    pub fn spin(mut self, spin: Duration) -> Self {
        self.settings.spin = spin;
        self
    }

    /// How many contexts threads share for posting, and how many serve peers. By default one for each core, up to 8.
    pub fn contexts(mut self, count: usize) -> Self {
        self.contexts = count;
        self
    }

    /// How a call picks its context.
    pub fn selection(mut self, selection: Selection) -> Self {
        self.selection = selection;
        self
    }

    /// How many threads copy shared memory beside the caller. By default one for each other core, up to 3.
    pub fn copy_threads(mut self, count: usize) -> Self {
        self.copy_threads = count.min(256);
        self
    }

    /// How many links on each rail a context stripes large transfers over. By default the provider's choice.
    pub fn links(mut self, count: usize) -> Self {
        self.settings.links = Some(count);
        self
    }

    /// Lowers the work that may be in flight on one link. It changes speed only.
    pub fn queue_depth(mut self, depth: usize) -> Self {
        self.settings.depth = Some(depth);
        self
    }

    /// Lowers the bytes in one work request. It changes speed only.
    pub fn max_message(mut self, bytes: usize) -> Self {
        self.settings.max_message = Some(bytes);
        self
    }

    /// How many unfinished transfers one context holds for one peer before a submit waits. By default 65536.
    pub fn max_operations(mut self, count: usize) -> Self {
        self.settings.max_operations = count;
        self
    }

    /// Publishes [`Engine::stats`] to the `metrics` facade at this interval, which is at least 10 ms.
    #[cfg(feature = "metrics")]
    pub fn metrics(mut self, interval: Duration) -> Self {
        self.metrics = Some(interval.max(MIN_TIMEOUT));
        self
    }

    /// Opens the providers and starts listening.
    pub fn open(self) -> Result<Engine> {
        if self.settings.timeout < MIN_TIMEOUT {
            return Err(Error::invalid(format!(
                "a timeout of {:?} is under the least, {MIN_TIMEOUT:?}",
                self.settings.timeout
            )));
        }
        if let Some(name) = self.name.as_ref().filter(|name| name.len() > MAX_NAME) {
            return Err(Error::invalid(format!("a name of {} bytes is over the limit of {MAX_NAME}", name.len())));
        }
        Core::open(self).map(Engine)
    }
}
