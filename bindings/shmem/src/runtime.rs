//! Start-up, and the state of a PE.

use crate::{
    allocator::Allocator,
    collective,
    context::Contexts,
    ending::{self, OrFatal},
    globals, heap,
    mail::Mail,
    settings,
    symmetric::Segment,
    team::{Members, Team},
};
use farside::{Error, Job, Result};
use std::{
    ffi::c_int,
    iter,
    ops::Range,
    ptr,
    sync::{
        Mutex, MutexGuard, OnceLock, PoisonError,
        atomic::{AtomicI32, AtomicPtr, Ordering},
    },
};

/// Every program gets this level, which costs the direct paths nothing.
pub const THREAD_MULTIPLE: c_int = 3;

/// Null unless the library is between start-up and finalization, in the process that started it.
static RUNTIME: AtomicPtr<Runtime> = AtomicPtr::new(ptr::null_mut());
// Programs ask for these after finalizing too. Relaxed: they are set before the program can use the library.
static ME: AtomicI32 = AtomicI32::new(-1);
static SIZE: AtomicI32 = AtomicI32::new(-1);

/// It is never dropped: the program's global variables live in its memory.
pub struct Runtime {
    pub me: usize,
    pub size: usize,
    pub heap: Segment,
    pub globals: Vec<Segment>,
    /// The program's constants, which are the same at every PE.
    pub constants: Vec<Range<usize>>,
    pub contexts: Contexts,
    pub mail: Mail,
    pub world: Team,
    /// Made on first use, which connects to every PE of this host.
    pub shared: OnceLock<Team>,
    pub allocator: Mutex<Allocator>,
    /// This host has more PEs than cores.
    pub crowded: bool,
    /// The engine's copy threads have cores to run on.
    pub has_helpers: bool,
    pub job: Job,
}

#[inline]
pub fn running() -> Option<&'static Runtime> {
    // SAFETY: it is null or leaked. Acquire: pairs with the store in `start`.
    unsafe { RUNTIME.load(Ordering::Acquire).as_ref() }
}

#[inline]
pub fn runtime() -> &'static Runtime {
    running().unwrap_or_else(|| match my_pe() {
        -1 => fatal!("a routine was called before shmem_init"),
        _ => fatal!("a routine was called after shmem_finalize, or in a forked child"),
    })
}

/// A panic ends the process, so no lock is ever found poisoned.
#[inline]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn my_pe() -> c_int {
    ME.load(Ordering::Relaxed)
}

pub fn n_pes() -> c_int {
    SIZE.load(Ordering::Relaxed)
}

pub fn init() {
    start().or_fatal();
}

pub unsafe fn init_thread(provided: *mut c_int) -> c_int {
    if let Err(error) = start() {
        ending::say(error);
        return -1;
    }
    // SAFETY: the caller's promise.
    unsafe { provided.as_mut() }.into_iter().for_each(|provided| *provided = THREAD_MULTIPLE);
    0
}

pub fn start_pes() {
    ending::finalize_at_exit();
    init();
}

/// Has every later call fail.
pub fn forget() {
    // Relaxed: it publishes nothing.
    RUNTIME.store(ptr::null_mut(), Ordering::Relaxed);
}

fn start() -> Result<()> {
    static TRIED: Mutex<bool> = Mutex::new(false);
    let mut tried = lock(&TRIED);
    if std::mem::replace(&mut *tried, true) {
        return running().map(drop).ok_or_else(|| Error::invalid("the library starts only once in a process"));
    }
    let runtime: &'static Runtime = Box::leak(Box::new(Runtime::new()?));
    // Release: pairs with the load in `running`.
    RUNTIME.store(ptr::from_ref(runtime).cast_mut(), Ordering::Release);
    ending::watch(runtime);
    runtime.contexts.start(&runtime.mail.courier);
    if runtime.me == 0 {
        settings::announce();
    }
    // This is a barrier too, and connects each PE to another that hears if it dies.
    collective::tune(&runtime.world);
    Ok(())
}

impl Runtime {
    fn new() -> Result<Self> {
        // Before the engine, while the process may still have one thread.
        let (builder, globals) = (settings::engine(), globals::find());
        // A PE that has failed joins all the same, so that the others hear why.
        let job = builder.clone().unwrap_or_default().join()?;
        let (me, size, engine) = (job.rank(), job.size(), job.engine());
        ME.store(me as c_int, Ordering::Relaxed);
        SIZE.store(size as c_int, Ordering::Relaxed);

        let registered = builder.and(globals).and_then(|(variables, constants)| {
            let variables = variables.into_iter().map(|(start, memory)| Ok((start, engine.register(memory)?)));
            let regions: Result<Vec<_>> =
                iter::once(heap::open(engine, settings::heap_size()?)).chain(variables).collect();
            Ok((regions?, constants))
        });
        let layout = match &registered {
            Ok((regions, _)) => {
                format!("a heap of {} bytes and {} data segments", regions[0].1.len(), regions.len() - 1)
            }
            Err(error) => format!("failed: {error}"),
        };
        let (layouts, (regions, constants)) = (job.allgather(&layout)?, registered?);
        if let Some(pe) = layouts.iter().position(|theirs| theirs != layout.as_bytes()) {
            let theirs = String::from_utf8_lossy(&layouts[pe]);
            let remedy = "Give all PEs one program and the same settings";
            return Err(Error::invalid(format!("this PE has {layout}, but PE {pe} has {theirs}. {remedy}")));
        }
        let share = |(number, (start, region))| Segment::share(&job, number, start, &region);
        let mut globals: Vec<_> = regions.into_iter().enumerate().map(share).collect::<Result<_>>()?;
        let heap = globals.remove(0);

        let (cores, neighbours) =
            (std::thread::available_parallelism().map_or(1, usize::from), job.local_ranks().len());
        // A launcher that binds each PE to a core of its own leaves it one.
        // SAFETY: it has no precondition.
        let online = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) } as usize;
        let crowded = neighbours > if cores == 1 { online } else { cores };
        Ok(Self {
            me,
            size,
            allocator: Mutex::new(Allocator::new(heap.len())),
            heap,
            globals,
            constants,
            contexts: Contexts::new(engine, Members::all(size))?,
            mail: Mail::new(&job)?,
            world: Team::world(me, size),
            shared: OnceLock::new(),
            crowded,
            has_helpers: cores > 1 && !crowded,
            job,
        })
    }

    /// Gives back the heap's pages, once the job has been left.
    pub fn stop(&self) {
        forget();
        // SAFETY: the range is the heap, whose blocks finalization has freed. If this fails, they go at exit.
        unsafe { libc::madvise(self.heap.start().cast(), self.heap.len(), libc::MADV_REMOVE) };
    }
}
