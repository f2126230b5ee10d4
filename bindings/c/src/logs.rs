//! Log records, given to a callback.

use crate::{
    arguments::{UserData, given},
    status::{c_text, farside_status, guard},
};
use farside::Error;
use std::{
    ffi::{c_char, c_void},
    io::{self, Write},
};
use tracing::{Level, Metadata};
use tracing_subscriber::fmt::MakeWriter;

pub const FARSIDE_LOG_ERROR: u32 = 0;
pub const FARSIDE_LOG_WARNING: u32 = 1;
pub const FARSIDE_LOG_INFO: u32 = 2;
pub const FARSIDE_LOG_DEBUG: u32 = 3;

const LEVELS: [(u32, Level); 4] = [
    (FARSIDE_LOG_ERROR, Level::ERROR),
    (FARSIDE_LOG_WARNING, Level::WARN),
    (FARSIDE_LOG_INFO, Level::INFO),
    (FARSIDE_LOG_DEBUG, Level::DEBUG),
];

/// Gets a record and its FARSIDE_LOG_* level. It runs on any thread, perhaps under an engine's locks, so it must be
/// brief and must not call Farside.
pub type farside_logger = Option<unsafe extern "C" fn(level: u32, message: *const c_char, user: *mut c_void)>;

/// Gives `logger` the records from FARSIDE_LOG_ERROR to `level`, for the rest of the process. Without one, the library
/// logs nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn farside_set_logger(logger: farside_logger, level: u32, user: *mut c_void) -> farside_status {
    guard(|| {
        let unknown = || Error::invalid(format!("`level` is {level}; it must be one of FARSIDE_LOG_*"));
        let most = LEVELS.iter().find(|known| known.0 == level).ok_or_else(unknown)?.1;
        let sink = Sink { logger: given(logger, "logger")?, user: UserData::new(user), level };
        let format = tracing_subscriber::fmt().without_time().with_level(false).with_target(false).with_ansi(false);
        tracing::subscriber::set_global_default(format.with_max_level(most).with_writer(sink).finish())
            .map_err(|_| Error::invalid("the process has a logger already; set it once"))
    })
}

#[derive(Clone, Copy)]
struct Sink {
    logger: unsafe extern "C" fn(u32, *const c_char, *mut c_void),
    user: UserData,
    level: u32,
}

impl MakeWriter<'_> for Sink {
    type Writer = Self;

    fn make_writer(&self) -> Self {
        *self
    }

    fn make_writer_for(&self, metadata: &Metadata<'_>) -> Self {
        let known = LEVELS.iter().find(|known| known.1 == *metadata.level());
        Self { level: known.map_or(FARSIDE_LOG_DEBUG, |known| known.0), ..*self }
    }
}

impl Write for Sink {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let message = c_text(String::from_utf8_lossy(line).trim());
        // SAFETY: the caller gave this function for these arguments.
        unsafe { (self.logger)(self.level, message.as_ptr(), self.user.get()) };
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
