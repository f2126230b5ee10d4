//! The end of a link that sends requests and reads replies.

use super::{
    MAX_SEND, Spans, Stream, TURN,
    frame::{self, Range, Reply, Request},
    malformed, payload,
};
use farside_verbs_core::{Events, Fault, LinkId, Op, Work, copy::Destination};
use std::{collections::VecDeque, io, ptr};

/// All the work here is unretired, so `Link::post`'s promise covers its segments, its key and its memory.
#[derive(Default)]
pub struct Initiator {
    unsent: VecDeque<Entry>,
    /// The first unsent request but for its payload or message, if built and still waiting for room.
    head: Vec<u8>,
    /// The rest of the payload of the last request in `awaited`.
    sending: Spans,
    lending: bool,
    awaited: VecDeque<Entry>,
    /// The rest of the payload for the first request in `awaited`.
    receiving: Spans,
    /// Sends that are complete once the stream is flushed.
    /// Each is its id, and how many bytes had been sent at its end.
    deposited: Vec<(u64, u64)>,
    pub moved: u64,
    /// Those of them that came from the target.
    pub heard: u64,
}

#[derive(Clone, Copy)]
struct Entry {
    work: Work,
    stage: Stage,
}

impl Entry {
    fn is_chained(&self) -> bool {
        self.work.op == Op::Send { chained: true }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Fresh,
    /// A read whose payload has begun.
    Filled,
    /// A read whose payload was lent.
    Confirming,
}

impl Initiator {
    pub fn post(&mut self, work: Work) {
        self.unsent.push_back(Entry { work, stage: Stage::Fresh });
    }

    pub fn is_expectant(&self) -> bool {
        self.awaited.iter().any(|entry| !(entry.work.bulk && matches!(entry.work.op, Op::Send { .. })))
    }

    pub fn is_midway(&self) -> bool {
        self.sending.left() + self.receiving.left() > 0
    }

    pub fn advance(&mut self, stream: &mut impl Stream, link: LinkId, events: &mut Events) -> io::Result<()> {
        // Verdicts that came before a failure still count, so read first.
        self.read_replies(stream, link, events)?;
        self.send_requests(stream)?;
        let flushed = stream.flush();
        // The target may have taken a send, acted on it and closed, all between the flush's store and its check.
        let sure = if flushed.is_ok() { u64::MAX } else { (self.moved - self.heard).saturating_sub(stream.untaken()) };
        self.deposited.drain(..).filter(|(_, end)| *end <= sure).for_each(|(id, _)| events.complete(id, Ok(0)));
        flushed
    }

    fn send_requests(&mut self, stream: &mut impl Stream) -> io::Result<()> {
        let end = self.moved + TURN as u64;
        while self.moved < end {
            let sent = match self.awaited.back() {
                // SAFETY: the spans are the local memory of unretired work.
                Some(entry) if self.sending.left() > 0 => unsafe {
                    stream.send(&mut self.sending, self.lending, Destination::of(entry.work.bulk))?
                },
                _ => self.send_head(stream)?,
            };
            if sent == 0 {
                break;
            }
            self.moved += sent as u64;
        }
        Ok(())
    }

    fn send_head(&mut self, stream: &mut impl Stream) -> io::Result<usize> {
        let Some(&entry) = self.unsent.front() else { return Ok(0) };
        if self.lending && entry.is_chained() && !self.awaited.is_empty() {
            // It came too late to keep its write from being lent, so only the verdict says that the bytes were read.
            return Ok(0);
        }
        if self.head.is_empty() {
            // Only a send with nothing unanswered before it is sure to be reached by a target that is closing.
            let quiet = entry.work.op == Op::Send { chained: false } && self.awaited.is_empty() && stream.deposits();
            encode(&entry, quiet, &mut self.head);
        }
        // SAFETY: the work is unretired.
        let message = if let Op::Send { .. } = entry.work.op { unsafe { payload(&entry.work) } } else { &[] };
        if !frame::put(stream, [&self.head, message])? {
            return Ok(0);
        }
        let len = self.head.len() + message.len();
        self.unsent.pop_front();
        if self.head[std::mem::offset_of!(Request, flags)] & Request::QUIET != 0 {
            self.deposited.push((entry.work.id, self.moved - self.heard + len as u64));
        } else {
            self.awaited.push_back(entry);
        }
        if entry.work.op == Op::Write {
            locate(&entry.work, &mut self.sending);
            self.lending = !self.unsent.front().is_some_and(Entry::is_chained) && stream.would_lend(&self.sending);
        }
        self.head.clear();
        Ok(len)
    }

    pub fn read_replies(&mut self, stream: &mut impl Stream, link: LinkId, events: &mut Events) -> io::Result<()> {
        let end = self.moved + TURN as u64;
        while self.moved < end {
            let received = match self.awaited.front() {
                // SAFETY: the spans are the local memory of an unretired read.
                Some(entry) if self.receiving.left() > 0 => unsafe {
                    stream.receive(&mut self.receiving, Destination::of(entry.work.bulk))?
                },
                _ => self.read_reply(stream, link, events)?,
            };
            if received == 0 {
                break;
            }
            self.moved += received as u64;
            self.heard += received as u64;
        }
        Ok(())
    }

    fn read_reply(&mut self, stream: &mut impl Stream, link: LinkId, events: &mut Events) -> io::Result<usize> {
        let mut reply = Reply::of(0);
        if !frame::peek(stream, bytemuck::bytes_of_mut(&mut reply))? {
            return Ok(0);
        }
        if reply.kind == Reply::SEND {
            return read_send(stream, reply.value, link, events);
        }
        stream.consume(size_of::<Reply>());
        if reply.kind == Reply::MOVING {
            return Ok(size_of::<Reply>());
        }
        // A verdict on a write that we are still sending would free memory that `sending` points to.
        let still_sending = self.awaited.len() == 1 && self.sending.left() > 0;
        let entry = self.awaited.front_mut().filter(|_| !still_sending).ok_or_else(|| malformed("a reply too many"))?;
        let unfilled = entry.work.op == Op::Read && entry.stage == Stage::Fresh;
        let result = match reply.kind {
            Reply::DATA if unfilled => {
                entry.stage = Stage::Filled;
                locate(&entry.work, &mut self.receiving);
                return Ok(size_of::<Reply>());
            }
            Reply::LENT if entry.stage == Stage::Filled => {
                self.unsent.push_back(Entry { stage: Stage::Confirming, ..*entry });
                None
            }
            Reply::DONE if !unfilled => Some(Ok(reply.value)),
            Reply::REFUSED => Some(Err(Fault::Refused)),
            Reply::FAILED => Some(Err(Fault::GPU_FAILED)),
            Reply::REVOKED => Some(Err(Fault::Revoked)),
            _ => return Err(malformed("a reply that does not fit its request")),
        };
        if let Some(result) = result {
            events.complete(entry.work.id, result);
        }
        self.awaited.pop_front();
        Ok(size_of::<Reply>())
    }
}

/// Takes a send of `len` bytes and the reply before it, once both have come.
#[cold]
fn read_send(stream: &mut impl Stream, len: u64, link: LinkId, events: &mut Events) -> io::Result<usize> {
    if len > MAX_SEND as u64 {
        return Err(malformed("an oversized send"));
    }
    let mut bytes = vec![0; size_of::<Reply>() + len as usize];
    if !frame::peek(stream, &mut bytes)? {
        return Ok(0);
    }
    stream.consume(bytes.len());
    events.receive(link, &bytes[size_of::<Reply>()..]);
    Ok(bytes.len())
}

fn locate(work: &Work, spans: &mut Spans) {
    spans.clear();
    // SAFETY: the work is unretired.
    for segment in unsafe { work.segments() } {
        spans.push(ptr::with_exposed_provenance_mut(segment.local), segment.len);
    }
}

fn encode(Entry { work, stage }: &Entry, quiet: bool, head: &mut Vec<u8>) {
    let flag = |set: bool, flag: u8| if set { flag } else { 0 };
    // SAFETY: the work is unretired.
    let segments = unsafe { work.segments() };
    let mut request = Request { flags: flag(work.bulk, Request::BULK), ..Request::default() };
    head.resize(size_of::<Request>(), 0);
    request.kind = match work.op {
        Op::Read if *stage == Stage::Confirming => Request::CONFIRM,
        Op::Write | Op::Read => {
            head.resize(head.len() + segments.len() * size_of::<Range>(), 0);
            let ranges: &mut [Range] = bytemuck::cast_slice_mut(&mut head[size_of::<Request>()..]);
            for (range, segment) in ranges.iter_mut().zip(segments) {
                *range = Range { offset: segment.remote, len: segment.len as u32 };
            }
            if work.op == Op::Write { Request::WRITE } else { Request::READ }
        }
        Op::Atomic(atomic) => {
            postcard::to_io(&(segments[0].remote, atomic), &mut *head).expect("a vector has room");
            Request::ATOMIC
        }
        Op::Send { chained } => {
            request.flags |= flag(chained, Request::CHAINED) | flag(quiet, Request::QUIET);
            Request::SEND
        }
        Op::WriteImmediate(_) => unreachable!("stream providers do not offer immediates"),
    };
    if request.kind != Request::SEND {
        // SAFETY: the work is unretired, and not a send.
        let remote = unsafe { work.remote() };
        (request.key, request.part) = (remote.key, remote.part);
    }
    request.body = if request.kind == Request::SEND { work.bytes } else { head.len() - size_of::<Request>() } as u16;
    head[..size_of::<Request>()].copy_from_slice(bytemuck::bytes_of(&request));
}
