//! The end of a link that checks and serves requests.

use super::{
    MAX_PAYLOAD, MAX_SEND, Spans, Stream, TURN,
    frame::{self, Range, Reply, Request},
    malformed,
};
use crate::{Exports, exports::Access};
use farside_verbs_core::{Events, Fault, LinkId, copy, copy::Destination};
use std::{
    collections::VecDeque,
    io,
    sync::Arc,
    time::{Duration, Instant},
};

/// How often an initiator hears that its slow write is still arriving.
const MOVING_EVERY: Duration = Duration::from_millis(10);

pub struct Target {
    exports: Arc<Exports>,
    /// The request in hand: its header and body.
    head: Vec<u8>,
    /// It goes out before anything else happens.
    reply: Option<Reply>,
    payload: Option<Payload>,
    spans: Spans,
    /// Our own sends: the id of each, and its frame.
    sends: VecDeque<(u64, Vec<u8>)>,
    last_write_failed: bool,
    /// Since when a write has been arriving without a word to the initiator.
    quiet_since: Option<Instant>,
    pub moved: u64,
}

struct Payload {
    direction: Direction,
    destination: Destination,
    /// With a fault, the rest of the payload is dropped, or made up of zeros.
    access: Result<Access, Fault>,
    left: usize,
}

#[derive(Clone, Copy)]
enum Direction {
    In,
    Out { lend: bool },
}

impl Target {
    pub fn new(exports: Arc<Exports>) -> Self {
        let (head, reply, payload, spans, sends, quiet_since) = Default::default();
        Self { exports, head, reply, payload, spans, sends, last_write_failed: false, quiet_since, moved: 0 }
    }

    pub fn post(&mut self, id: u64, bytes: &[u8]) {
        let reply = Reply { kind: Reply::SEND, value: bytes.len() as u64 };
        self.sends.push_back((id, [bytemuck::bytes_of(&reply), bytes].concat()));
    }

    pub fn is_midway(&self) -> bool {
        self.payload.is_some()
    }

    pub fn advance(&mut self, stream: &mut impl Stream, link: LinkId, events: &mut Events) -> io::Result<()> {
        let (start, mut awaited) = (self.moved, self.reply.is_some() || self.payload.is_some());
        // A verdict never waits for the next turn: whoever gets the message may exit before then.
        while self.moved < start + TURN as u64 || self.reply.is_some() {
            let moved = if let Some(reply) = self.reply {
                let sent = frame::put(stream, [bytemuck::bytes_of(&reply)])?;
                self.reply.take_if(|_| sent).map_or(0, |_| size_of::<Reply>())
            } else if let Some((id, frame)) = self.sends.front()
                && !matches!(self.payload, Some(Payload { direction: Direction::Out { .. }, .. }))
            {
                if !frame::put(stream, [frame])? {
                    break;
                }
                events.complete(*id, Ok(0));
                awaited = true;
                self.sends.pop_front().map_or(0, |(_, frame)| frame.len())
            } else if self.payload.is_some() {
                self.move_payload(stream)?
            } else if let Some(request) = self.read_head(stream)? {
                awaited |= request.kind != Request::SEND || request.flags & Request::BULK == 0;
                self.serve(stream, request, link, events)?;
                self.head.len()
            } else {
                0
            };
            if moved == 0 {
                break;
            }
            self.moved += moved as u64;
        }
        if self.moved != start && matches!(self.payload, Some(Payload { direction: Direction::In, .. })) {
            let now = Instant::now();
            if now - *self.quiet_since.get_or_insert(now) >= MOVING_EVERY {
                frame::put(stream, [bytemuck::bytes_of(&Reply::of(Reply::MOVING))])?;
                self.quiet_since = Some(now);
            }
        }
        if awaited { stream.flush() } else { stream.flush_soon() }
    }

    /// Deposited sends come before every request that is unanswered, so the first other request ends them.
    pub fn salvage(&mut self, stream: &mut impl Stream, link: LinkId, events: &mut Events) -> io::Result<()> {
        while self.payload.is_none()
            && let Some(request) = self.read_head(stream)?
            && request.kind == Request::SEND
            && request.flags & Request::QUIET != 0
        {
            events.receive(link, &self.head[size_of::<Request>()..]);
        }
        Ok(())
    }

    /// Takes the next request's header and body, once both have come.
    fn read_head(&mut self, stream: &mut impl Stream) -> io::Result<Option<Request>> {
        let mut request = Request::default();
        if !frame::peek(stream, bytemuck::bytes_of_mut(&mut request))? {
            return Ok(None);
        }
        if usize::from(request.body) > MAX_SEND {
            return Err(malformed("an oversized request"));
        }
        if request.kind == Request::SEND && request.flags & Request::BULK != 0 {
            stream.expect_messages();
        }
        self.head.resize(size_of::<Request>() + usize::from(request.body), 0);
        let whole = frame::peek(stream, &mut self.head)?;
        if whole {
            stream.consume(self.head.len());
        }
        Ok(whole.then_some(request))
    }

    fn serve(
        &mut self,
        stream: &mut impl Stream,
        request: Request,
        link: LinkId,
        events: &mut Events,
    ) -> io::Result<()> {
        let body = &self.head[size_of::<Request>()..];
        let destination = Destination::of(request.flags & Request::BULK != 0);
        let result = match request.kind {
            Request::WRITE => {
                let (access, left) = self.locate(request)?;
                self.payload = Some(Payload { direction: Direction::In, destination, access, left });
                self.quiet_since = None;
                return Ok(());
            }
            Request::READ => match self.locate(request)? {
                (Err(fault), _) => Err(fault),
                (access, left) => {
                    let direction = Direction::Out { lend: stream.would_lend(&self.spans) };
                    (self.payload, self.reply) =
                        (Some(Payload { direction, destination, access, left }), Some(Reply::of(Reply::DATA)));
                    return Ok(());
                }
            },
            Request::CONFIRM => self.exports.access(request.key, request.part, false).map(|_| 0).ok_or(Fault::Revoked),
            Request::ATOMIC => {
                let (offset, atomic) = postcard::from_bytes(body).map_err(|_| malformed("an unknown atomic"))?;
                self.exports.atomic(request.key, request.part, offset, &atomic)
            }
            Request::SEND if request.flags & Request::CHAINED != 0 && self.last_write_failed => {
                stream.flush()?;
                return Err(io::Error::other("a write failed before its notification"));
            }
            Request::SEND => {
                events.receive(link, body);
                if request.flags & Request::QUIET != 0 {
                    return Ok(());
                }
                Ok(0)
            }
            _ => return Err(malformed("an unknown request")),
        };
        self.reply = Some(Reply::verdict(result));
        Ok(())
    }

    /// Checks the ranges of a read or write, fills `spans`, and returns the payload's length.
    fn locate(&mut self, request: Request) -> io::Result<(Result<Access, Fault>, usize)> {
        let ranges: &[Range] =
            bytemuck::try_cast_slice(&self.head[size_of::<Request>()..]).map_err(|_| malformed("a truncated range"))?;
        let total: u64 = ranges.iter().map(|range| u64::from(range.len)).sum();
        if total == 0 || total > MAX_PAYLOAD as u64 {
            return Err(malformed("an empty or oversized payload"));
        }
        self.spans.clear();
        let access = self.exports.access(request.key, request.part, request.kind == Request::WRITE);
        let within = |access: &Access| ranges.iter().all(|r| access.locate(r.offset, r.len as usize, &mut self.spans));
        Ok((access.filter(within).ok_or(Fault::Refused), total as usize))
    }

    fn move_payload(&mut self, stream: &mut impl Stream) -> io::Result<usize> {
        let Some(payload) = &mut self.payload else { return Ok(0) };
        let (direction, destination, spans) = (payload.direction, payload.destination, &mut self.spans);
        let copied = payload.access.as_ref().ok().and_then(|access| {
            // SAFETY: `access` located the spans, keeps them mapped, and allows writing if the payload comes in.
            access.guarded(|| unsafe {
                match direction {
                    Direction::In => stream.receive(spans, destination),
                    Direction::Out { lend } => stream.send(spans, lend, destination),
                }
            })
        });
        if copied.is_none() && payload.access.is_ok() {
            payload.access = Err(Fault::Revoked);
        }
        let moved = copied.unwrap_or_else(|| waste(stream, direction, payload.left))?;
        payload.left -= moved;
        if payload.left == 0 {
            let result = payload.access.as_ref().map(|_| 0).map_err(|fault| *fault);
            self.reply = Some(match direction {
                Direction::Out { lend: true } if result.is_ok() => Reply::of(Reply::LENT),
                _ => Reply::verdict(result),
            });
            self.last_write_failed = result.is_err() && matches!(direction, Direction::In);
            self.payload = None;
        }
        Ok(moved)
    }
}

/// Keeps the stream in step for up to `left` bytes of a payload that has no memory.
fn waste(stream: &mut impl Stream, direction: Direction, left: usize) -> io::Result<usize> {
    static ZEROS: [u8; 4096] = [0; 4096];
    match direction {
        Direction::In => {
            let len = stream.incoming(1)?.len.min(left);
            stream.consume(len);
            Ok(len)
        }
        Direction::Out { .. } => {
            let room = stream.outgoing(1)?;
            let len = room.len.min(left).min(ZEROS.len());
            // SAFETY: the room is valid and long enough.
            unsafe { copy::bytes(ZEROS.as_ptr(), room.start, len) };
            stream.produce(len);
            Ok(len)
        }
    }
}
