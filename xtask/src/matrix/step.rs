//! One command, with a time limit.

use anyhow::{Context, Result, ensure};
use rustix::process::{Signal, set_parent_process_death_signal};
use std::{
    ffi::OsString,
    fmt,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Command, ExitStatus, Stdio},
    time::Duration,
};

/// Several times what the longest build takes on two cores.
const LIMIT: Duration = Duration::from_mins(15);

#[derive(Clone)]
#[must_use]
pub struct Step {
    words: Vec<OsString>,
    env: Vec<(&'static str, OsString)>,
    folder: Option<PathBuf>,
    limit: Duration,
}

impl Step {
    /// The words of `line`, split at spaces.
    pub fn new(line: &str) -> Self {
        Self { words: line.split_whitespace().map(Into::into).collect(), env: Vec::new(), folder: None, limit: LIMIT }
    }

    pub fn args(mut self, args: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        self.words.extend(args.into_iter().map(Into::into));
        self
    }

    /// Puts `program` before the words so far.
    pub fn under(mut self, program: impl Into<OsString>) -> Self {
        self.words.insert(0, program.into());
        self
    }

    pub fn env(mut self, name: &'static str, value: impl Into<OsString>) -> Self {
        self.env.push((name, value.into()));
        self
    }

    pub fn folder(self, folder: &Path) -> Self {
        Self { folder: Some(folder.into()), ..self }
    }

    pub fn limit(self, limit: Duration) -> Self {
        Self { limit, ..self }
    }

    /// The command. At its limit, or when this process ends, so does every process that it started.
    pub fn command(&self) -> Command {
        let mut command = self.limited(&[]);
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::TERM))?)) };
        command.stdin(Stdio::null());
        command
    }

    /// Runs it where it can ask for a password.
    pub fn run_on_terminal(&self) -> Result<()> {
        println!("$ {self}");
        let status = self.limited(&["--foreground"]).status().context("cannot run `timeout`")?;
        ensure!(status.success(), "`{self}` {}", self.explain(status));
        Ok(())
    }

    fn limited(&self, options: &[&str]) -> Command {
        let mut command = Command::new("timeout");
        command.args(options).arg("--kill-after=10").arg(self.limit.as_secs_f64().to_string()).args(&self.words);
        command.envs(self.env.iter().cloned());
        self.folder.iter().for_each(|folder| _ = command.current_dir(folder));
        command
    }

    /// How it failed.
    pub fn explain(&self, status: ExitStatus) -> String {
        match status.code() {
            Some(124) => format!("ran past its limit of {:?}", self.limit),
            _ => format!("failed ({status})"),
        }
    }
}

/// As one would type it.
impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let quoted = |word: &OsString| shlex::try_quote(&word.to_string_lossy()).map(String::from).unwrap_or_default();
        let settings = self.env.iter().map(|(name, value)| format!("{name}={}", quoted(value)));
        f.write_str(&settings.chain(self.words.iter().map(quoted)).collect::<Vec<_>>().join(" "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_ends_a_command_and_its_children() {
        let step = Step::new("sh -c").args(["sleep 600 & sleep 600"]).limit(Duration::from_millis(100));
        // `output` returns only once no process holds the pipes.
        let status = step.command().output().unwrap().status;
        assert_eq!(step.explain(status), "ran past its limit of 100ms");
    }
}
