//! What a runtime calls on a context that it owns.

use super::{Context, Task};
use crate::{Direction, MAX_MESSAGE, Message, Peer, Tag, simple::Simple};
use farside_verbs_core::{Atomic, Error, Registered, Remote, Result};
use std::sync::Arc;

/// Each operation takes a `token`. With one, its outcome goes to the [completion callback](Context::on_completion);
/// with `None`, a failure is returned by the next [`Context::flush`]. Operations are unordered, but for sends to one
/// peer among themselves. A call that finds the context full makes progress until there is room.
impl Context {
    /// Sets the callback that gets each token with its outcome: an atomic's old value, or 0.
    pub fn on_completion(&mut self, callback: impl Fn(&mut Context, u64, Result<u64>) + Send + Sync + 'static) {
        self.callback = Some(Arc::new(callback));
    }

    /// Sets the handler of messages with `tag`. A peer that sends a tag with no handler is dropped, so set them all
    /// before the first [`Context::progress`].
    pub fn on_message(
        &mut self,
        tag: impl Into<Tag>,
        handler: impl Fn(&mut Context, Message<'_>) + Send + Sync + 'static,
    ) {
        self.handlers.insert(tag.into(), Arc::new(handler));
    }

    /// Copies `len` bytes from `local` to `remote`, each given with an offset.
    #[inline]
    pub fn put(
        &mut self,
        peer: &impl AsRef<Arc<Peer>>,
        local: (&impl AsRef<Arc<Registered>>, usize),
        remote: (&impl AsRef<Arc<Remote>>, u64),
        len: usize,
        token: Option<u64>,
    ) -> Result<()> {
        self.copy(
            Direction::Write,
            peer.as_ref(),
            (local.0.as_ref(), local.1),
            (remote.0.as_ref(), remote.1),
            len,
            token,
        )
    }

    /// Copies `len` bytes from `remote` to `local`, each given with an offset.
    #[inline]
    pub fn get(
        &mut self,
        peer: &impl AsRef<Arc<Peer>>,
        local: (&impl AsRef<Arc<Registered>>, usize),
        remote: (&impl AsRef<Arc<Remote>>, u64),
        len: usize,
        token: Option<u64>,
    ) -> Result<()> {
        self.copy(
            Direction::Read,
            peer.as_ref(),
            (local.0.as_ref(), local.1),
            (remote.0.as_ref(), remote.1),
            len,
            token,
        )
    }

    #[inline]
    fn copy(
        &mut self,
        direction: Direction,
        peer: &Arc<Peer>,
        (local, local_offset): (&Arc<Registered>, usize),
        (remote, remote_offset): (&Arc<Remote>, u64),
        len: usize,
        token: Option<u64>,
    ) -> Result<()> {
        peer.check(direction, local, remote)?;
        let range = [local_offset as i128, remote_offset.into(), len as i128];
        let range = peer.check_range(direction, (local.memory().len(), remote.len), range)?;
        self.admit(token)?;
        // SAFETY: both checks passed just above.
        match unsafe { peer.copy_inline(direction, local, remote, &[range], len) } {
            Some(result) => self.report(token, peer.counted(direction.moved(len), result).map(|()| 0)),
            None => self.queue(peer, Simple::copy(direction, local, remote, range)?, token),
        }
        Ok(())
    }

    /// As [`Context::put`] for many blocks, each a local offset, a remote offset and a length. They are one operation,
    /// which costs far less than one for each.
    pub fn put_blocks(
        &mut self,
        peer: &impl AsRef<Arc<Peer>>,
        local: &impl AsRef<Arc<Registered>>,
        remote: &impl AsRef<Arc<Remote>>,
        blocks: impl IntoIterator<Item = (usize, u64, usize)>,
        token: Option<u64>,
    ) -> Result<()> {
        self.copy_blocks(Direction::Write, peer.as_ref(), (local.as_ref(), remote.as_ref()), blocks, token)
    }

    /// As [`Context::put_blocks`], but from `remote` to `local`.
    pub fn get_blocks(
        &mut self,
        peer: &impl AsRef<Arc<Peer>>,
        local: &impl AsRef<Arc<Registered>>,
        remote: &impl AsRef<Arc<Remote>>,
        blocks: impl IntoIterator<Item = (usize, u64, usize)>,
        token: Option<u64>,
    ) -> Result<()> {
        self.copy_blocks(Direction::Read, peer.as_ref(), (local.as_ref(), remote.as_ref()), blocks, token)
    }

    fn copy_blocks(
        &mut self,
        direction: Direction,
        peer: &Arc<Peer>,
        (local, remote): (&Arc<Registered>, &Arc<Remote>),
        blocks: impl IntoIterator<Item = (usize, u64, usize)>,
        token: Option<u64>,
    ) -> Result<()> {
        peer.check(direction, local, remote)?;
        let (blocks, sizes) = (blocks.into_iter(), (local.memory().len(), remote.len));
        let (mut ranges, mut bytes) = (Vec::with_capacity(blocks.size_hint().0), 0usize);
        for (local, remote, len) in blocks {
            let range = peer.check_range(direction, sizes, [local as i128, remote.into(), len as i128])?;
            ranges.extend((len > 0).then_some(range));
            bytes = bytes.saturating_add(len);
        }
        self.admit(token)?;
        // SAFETY: all the checks passed just above.
        match unsafe { peer.copy_inline(direction, local, remote, &ranges, bytes) } {
            Some(result) => self.report(token, peer.counted(direction.moved(bytes), result).map(|()| 0)),
            None => self.queue(peer, Simple::copies(direction, (local, remote), ranges, bytes)?, token),
        }
        Ok(())
    }

    /// Operates on the word at an offset of `remote`.
    #[inline]
    pub fn atomic(
        &mut self,
        peer: &impl AsRef<Arc<Peer>>,
        (remote, offset): (&impl AsRef<Arc<Remote>>, u64),
        atomic: Atomic,
        token: Option<u64>,
    ) -> Result<()> {
        let (peer, remote) = (peer.as_ref(), remote.as_ref());
        self.admit(token)?;
        match peer.atomic_inline(remote, offset, &atomic)? {
            Some(result) => self.report(token, result),
            None => self.queue(peer, Simple::Atomic { remote: remote.clone(), offset, atomic: Some(atomic) }, token),
        }
        Ok(())
    }

    /// Sends a copy of `payload` to the handler of `tag`, on the peer's context with our channel.
    pub fn send(&mut self, peer: &impl AsRef<Arc<Peer>>, tag: u8, payload: &[u8], token: Option<u64>) -> Result<()> {
        self.send_parts(peer.as_ref(), tag, &[payload], false, token)
    }

    /// As [`Context::send`] of `parts` joined, for a sender that does not wait. The message arrives as soon, but the
    /// peer may put off saying so for a millisecond, which halves the packets over TCP.
    pub fn send_unhurried(
        &mut self,
        peer: &impl AsRef<Arc<Peer>>,
        tag: u8,
        parts: &[&[u8]],
        token: Option<u64>,
    ) -> Result<()> {
        self.send_parts(peer.as_ref(), tag, parts, true, token)
    }

    fn send_parts(
        &mut self,
        peer: &Arc<Peer>,
        tag: u8,
        parts: &[&[u8]],
        unhurried: bool,
        token: Option<u64>,
    ) -> Result<()> {
        if self.channel.is_none() {
            return Err(Error::invalid("only a context with a channel can send; open one on both sides"));
        }
        let len: usize = parts.iter().map(|part| part.len()).sum();
        if len > MAX_MESSAGE {
            return Err(Error::invalid(format!("a message of {len} bytes is over the limit of {MAX_MESSAGE}; put it")));
        }
        // Admitting it can run callbacks, which may change a C caller's buffer.
        let copy = self.buffer_of(parts);
        self.admit(token)?;
        self.queue(peer, Simple::Send { tag: tag.into(), payload: copy, unhurried, sent: false }, token);
        Ok(())
    }

    /// Checks that an operation with that `token` may start here, and runs callbacks if too many have piled up.
    #[inline]
    fn admit(&mut self, token: Option<u64>) -> Result<()> {
        self.mailbox.birth.check()?;
        if token.is_some() {
            if self.callback.is_none() {
                return Err(Error::invalid("a token needs a callback; call `on_completion` first"));
            }
            if self.completed.len() >= self.fabric.settings.max_operations {
                self.progress();
            }
        }
        Ok(())
    }

    fn queue(&mut self, peer: &Arc<Peer>, simple: Simple, token: Option<u64>) {
        self.await_room(peer);
        self.start(peer, Task::Simple(simple, token));
    }

    /// Waits for every operation that was posted before the call, and runs their callbacks. It returns the first
    /// failure since the last flush of an operation with no token. A callback may call it.
    #[inline]
    pub fn flush(&mut self) -> Result<()> {
        self.mailbox.birth.check()?;
        if !self.is_idle() || !self.completed.is_empty() || !self.ended.is_empty() {
            self.drain();
        }
        self.unreported.take().map_or(Ok(()), Err)
    }

    fn drain(&mut self) {
        let mut awaited = std::mem::take(&mut self.awaited);
        awaited.extend(self.operations.iter().take(self.operations.len()).map(|(key, _)| self.ticket(key)));
        for ticket in awaited.drain(..) {
            while self.is_running(ticket) {
                self.wait(None);
            }
        }
        self.awaited = awaited;
        if !self.completed.is_empty() || !self.ended.is_empty() {
            self.progress();
        }
    }
}
