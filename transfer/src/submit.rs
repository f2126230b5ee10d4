//! Checks a request, and starts it: on the spot if it is small and its memory is mapped, otherwise on a context.

use crate::{
    Numbers, Regions, Transfer,
    batch::{Batch, Copy, Spares, Task, Work},
    numbers::{common_count, page_index},
    planner::Cursor,
    recent::Recent,
};
use farside_fabric_ctx::{Direction, Fabric, Peer, Pool, Selection};
use farside_notify::Notify;
use farside_verbs_core::{Atomic, Error, Remote, Result, Segment, gpu::Marks};
use std::sync::Arc;

/// An engine's means of starting transfers. Bad arguments are refused before anything is posted.
pub struct Transfers {
    fabric: Arc<Fabric>,
    pool: Pool,
    spares: Arc<Spares>,
    recent: Recent,
}

/// Regions that are cut into pages alike.
pub struct PageTable<R: ?Sized> {
    regions: Arc<R>,
    page_bytes: usize,
    count: usize,
    /// Where each page is, if not at its own number.
    places: Option<Arc<[usize]>>,
}

impl<R: ?Sized> Clone for PageTable<R> {
    fn clone(&self) -> Self {
        Self { regions: self.regions.clone(), places: self.places.clone(), ..*self }
    }
}

impl<R: ?Sized> PageTable<R> {
    fn new(regions: Arc<R>, lengths: impl Iterator<Item = u64>, page_bytes: usize) -> Result<Self> {
        let shortest = lengths.enumerate().min_by_key(|(_, len)| *len);
        let (index, len) = shortest.ok_or_else(|| Error::invalid("pages need at least one region"))?;
        if page_bytes == 0 || page_bytes as u64 > len {
            return Err(Error::invalid(format!(
                "a page of {page_bytes} bytes must be from 1 to the {len} of region {index}"
            )));
        }
        Ok(Self { regions, page_bytes, count: (len / page_bytes as u64) as usize, places: None })
    }

    /// The regions.
    pub fn regions(&self) -> &Arc<R> {
        &self.regions
    }

    /// The size of a page.
    pub fn page_bytes(&self) -> usize {
        self.page_bytes
    }

    /// The whole pages in the shortest region.
    pub fn count(&self) -> usize {
        self.count
    }
}

impl<R: Regions> PageTable<R> {
    /// The pages of local regions.
    pub fn local(regions: Arc<R>, page_bytes: usize) -> Result<Self> {
        Self::new(regions.clone(), regions.regions().iter().map(|region| region.memory().len() as u64), page_bytes)
    }
}

impl PageTable<[Arc<Remote>]> {
    /// The pages of a peer's regions; with `places`, only those pages, numbered in that order.
    pub fn remote(regions: Arc<[Arc<Remote>]>, page_bytes: usize, places: Option<Arc<[usize]>>) -> Result<Self> {
        let table = Self::new(regions.clone(), regions.iter().map(|region| region.len), page_bytes)?;
        let Some(places) = places else { return Ok(table) };
        (0..places.len()).try_for_each(|entry| page_index(&&*places, entry, table.count, "remote").map(drop))?;
        Ok(Self { count: places.len(), places: Some(places), ..table })
    }
}

impl Transfers {
    /// Transfers on a pool of `contexts`.
    pub fn new(fabric: &Arc<Fabric>, contexts: usize, selection: Selection) -> Result<Self> {
        let pool = Pool::new(fabric, contexts, selection)?;
        Ok(Self { fabric: fabric.clone(), pool, spares: Spares::new(), recent: Recent::new() })
    }

    /// The pool.
    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// Moves `sizes` bytes between offsets of the first local region and of the one remote region.
    #[inline]
    pub fn ranges(
        &self,
        peer: &Arc<Peer>,
        direction: Direction,
        (local, local_offsets): (&Arc<impl Regions + 'static>, impl Numbers),
        (remote, remote_offsets): (&Arc<[Arc<Remote>; 1]>, impl Numbers),
        sizes: impl Numbers,
        notify: Notify<'_>,
    ) -> Result<Transfer> {
        let (near, far) = (&*local.regions()[0], &*remote[0]);
        peer.check(direction, near, far)?;
        notify.check()?;
        let lists = [
            ("local offsets", local_offsets.count()),
            ("remote offsets", remote_offsets.count()),
            ("sizes", sizes.count()),
        ];
        let (count, lengths) = (common_count(lists)?, (near.memory().len(), far.len));
        let lists = (local_offsets, remote_offsets, sizes);
        if count == 1 && notify == Notify::None {
            let only = entry(peer, direction, lengths, &lists, 0)?;
            // SAFETY: both checks passed above.
            if let Some(result) = unsafe { peer.copy_inline(direction, near, far, &[only], only.len) } {
                return Ok(Transfer::ended(peer.counted(direction.moved(only.len), result).map(|()| 0)));
            }
        }
        let batch = self.batch(count, move |index| entry(peer, direction, lengths, &lists, index))?;
        self.copy(peer, direction, local.clone(), remote.clone(), batch, notify)
    }

    /// Moves pages between each local region and the remote one at the same place in its table.
    pub fn pages(
        &self,
        peer: &Arc<Peer>,
        direction: Direction,
        (local, local_indices): (&PageTable<impl Regions + 'static>, impl Numbers),
        (remote, remote_indices): (&PageTable<[Arc<Remote>]>, impl Numbers),
        notify: Notify<'_>,
    ) -> Result<Transfer> {
        let (near, far, len) = (local.regions.regions(), &remote.regions, local.page_bytes);
        if (near.len(), len) != (far.len(), remote.page_bytes) {
            return Err(Error::invalid(format!(
                "the local pages are {len} bytes in {} regions, and the remote ones {} bytes in {}; they must agree",
                near.len(),
                remote.page_bytes,
                far.len()
            )));
        }
        near.iter().zip(far.iter()).try_for_each(|(near, far)| peer.check(direction, near, far))?;
        notify.check()?;
        let count =
            common_count([("local indices", local_indices.count()), ("remote indices", remote_indices.count())])?;
        let batch = self.batch(count, |entry| {
            let ours = page_index(&local_indices, entry, local.count, "local")?;
            let theirs = page_index(&remote_indices, entry, remote.count, "remote")?;
            let theirs = remote.places.as_ref().map_or(theirs, |places| places[theirs]);
            Ok(Segment { local: ours * len, remote: theirs as u64 * len as u64, len })
        })?;
        self.copy(peer, direction, local.regions.clone(), far.clone(), batch, notify)
    }

    /// A batch of `entry(0)` to `entry(count - 1)`.
    #[inline(never)]
    fn batch(&self, count: usize, entry: impl FnMut(usize) -> Result<Segment>) -> Result<Box<Batch>> {
        let mut batch = self.spares.take();
        batch.entries.collect(count, entry).map(|()| batch)
    }

    /// Starts `batch`, whose entries were checked against every pair of regions.
    fn copy(
        &self,
        peer: &Arc<Peer>,
        direction: Direction,
        local: Arc<dyn Regions>,
        remote: Arc<[Arc<Remote>]>,
        mut batch: Box<Batch>,
        notify: Notify<'_>,
    ) -> Result<Transfer> {
        let bytes = batch.entries.bytes.saturating_mul(remote.len());
        let pair = if bytes == 0 { remote.len() } else { 0 };
        let (cursor, marks) = (Cursor::default(), Marks::of(local.regions().iter().map(|region| &**region.memory()))?);
        let cold = self.recent.is_cold(bytes, || match (direction, batch.entries.list[0]) {
            (Direction::Write, first) => (remote[0].software.key, first.remote),
            (Direction::Read, first) => (local.regions()[0].memory().address() as u64, first.local as u64),
        });
        let mut copy = Copy { direction, local, remote, pair, cursor, bytes, planned: 0, cold, touched: false, marks };
        if let (Direction::Write, [first, ..]) = (direction, &batch.entries.list[..]) {
            // It arrives while the transfer is set up.
            farside_verbs_core::copy::prefetch(copy.local.regions()[0].memory().as_ptr().wrapping_add(first.local));
        }
        let result = copy.try_inline(peer, &batch.entries.list);
        if result.is_err() || (copy.is_posted() && notify == Notify::None) {
            self.spares.put(batch);
            let result = peer.counted(direction.moved(bytes), result);
            return Ok(Transfer::ended(result.map(|()| 0).map_err(|error| Work::Copy(copy).blame(error))));
        }
        batch.entries.sort_if_it_pays(self.fabric.limits()[peer.rails()[0].local].request_cost_ns);
        self.start(peer, batch, Work::Copy(copy), notify)
    }

    /// Sends a notification that follows no data.
    pub fn notify(&self, peer: &Arc<Peer>, notify: Notify<'_>) -> Result<Transfer> {
        notify.check()?;
        self.start(peer, self.spares.take(), Work::Nothing, notify)
    }

    /// Operates on the word at `offset` of `remote`. [`Transfer::value`] gives its old value.
    #[inline]
    pub fn atomic(&self, peer: &Arc<Peer>, remote: &Arc<Remote>, offset: u64, atomic: Atomic) -> Result<Transfer> {
        match peer.atomic_inline(remote, offset, &atomic)? {
            Some(result) => Ok(Transfer::ended(result)),
            None => {
                self.start(peer, self.spares.take(), Work::Atomic(remote.clone(), offset, Some(atomic)), Notify::None)
            }
        }
    }

    fn start(&self, peer: &Arc<Peer>, mut batch: Box<Batch>, work: Work, notify: Notify<'_>) -> Result<Transfer> {
        let (context, outcome) = (self.pool.select().map_err(|error| work.blame(error))?, self.spares.outcome());
        batch.notice.set(notify);
        batch.task = Some(Task { peer: peer.clone(), work, outcome: outcome.clone(), spares: self.spares.clone() });
        Ok(Transfer::new(context.clone(), context.submit(peer, batch), outcome, self.spares.clone()))
    }
}

/// One checked entry of a batch's three lists.
#[inline(always)]
fn entry(
    peer: &Peer,
    direction: Direction,
    lengths: (usize, u64),
    lists: &(impl Numbers, impl Numbers, impl Numbers),
    index: usize,
) -> Result<Segment> {
    let range = [lists.0.at(index), lists.1.at(index), lists.2.at(index)];
    peer.check_range(direction, lengths, range).map_err(|error| in_entry(index, &error))
}

#[cold]
fn in_entry(index: usize, error: &Error) -> Error {
    Error::invalid(format!("entry {index}: {error}"))
}
