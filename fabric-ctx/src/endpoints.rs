//! Where a family of contexts gets its queues.

use farside_verbs_core::{Domain, Endpoint, Queue, Result, sync::lock};
use std::sync::{Arc, Mutex};

/// Opens endpoints on demand: scalable ones where the provider has them, and otherwise a normal one for each context.
pub struct Endpoints {
    contexts: usize,
    /// For each domain, the queues of its last endpoint that no context has taken yet.
    spare: Mutex<Vec<Vec<Box<dyn Queue>>>>,
}

impl Endpoints {
    pub fn new(domains: usize, contexts: usize) -> Arc<Self> {
        Arc::new(Self { contexts, spare: Mutex::new((0..domains).map(|_| Vec::new()).collect()) })
    }

    pub fn queue(&self, index: usize, domain: &dyn Domain) -> Result<Box<dyn Queue>> {
        let spare = &mut lock(&self.spare)[index];
        if spare.is_empty() {
            let queues = self.contexts.min(domain.caps().max_queues);
            let scalable = (queues > 1).then(|| domain.endpoint(Endpoint::Scalable(queues)).ok()).flatten();
            *spare = scalable.map_or_else(|| domain.endpoint(Endpoint::Normal), Ok)?;
        }
        Ok(spare.pop().expect("an endpoint has a queue"))
    }
}
