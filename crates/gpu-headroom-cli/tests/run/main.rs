//! `gpu-headroom run`, with real processes.
#![cfg(target_os = "linux")]

mod cgroups;
mod output;
mod remembered;
mod reruns;
mod signals;
mod slurm;

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use rustix::process::{self, Pid, Signal};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, Winsize};
use tempfile::TempDir;

/// What every script starts with. It notes its batch, and can run out of memory.
const PRELUDE: &str = r#"
    echo {batch} >> tried
    complain() { echo 'memory allocation of 4096 bytes failed' >&2; }
    fits() { [ {batch} -le $1 ] || { complain; exit 1; }; }
    idle() { while :; do sleep 0.05; done; }
"#;

/// A folder in which scripts run, with a file of sizes of its own.
struct Site(TempDir);

struct Ended {
    code: i32,
    stdout: String,
    stderr: String,
    /// The batch of each attempt.
    tried: Vec<u32>,
}

impl Site {
    fn new() -> Self {
        Self(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    /// The supervisor, with none of the test runner's terminal, variables or ignored signals.
    fn supervisor(&self, flags: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_gpu-headroom"));
        command.arg("run").args(flags.split_whitespace()).arg("--").current_dir(&self.0);
        command.env_clear().env("PATH", env::var_os("PATH").unwrap()).stdin(Stdio::null());
        command.env("HEADROOM_SIZES_FILE", self.path("sizes.json"));
        // SAFETY: only system calls.
        unsafe {
            command.pre_exec(|| {
                for signal in [libc::SIGINT, libc::SIGQUIT, libc::SIGHUP] {
                    libc::signal(signal, libc::SIG_DFL);
                }
                Ok(process::setsid().map(drop)?)
            })
        };
        command
    }

    fn script(&self, flags: &str, script: &str) -> Command {
        let mut command = self.supervisor(flags);
        command.args(["sh", "-c", &format!("{PRELUDE}{script}")]);
        command
    }

    fn run(&self, flags: &str, script: &str) -> Ended {
        self.finish(&mut self.script(flags, script))
    }

    fn finish(&self, command: &mut Command) -> Ended {
        let output = command.output().unwrap();
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        let (stdout, stderr) = (text(&output.stdout), text(&output.stderr));
        eprint!("{stderr}");
        Ended { code: output.status.code().unwrap(), stdout, stderr, tried: self.tried() }
    }

    /// The batches that were tried since the last call.
    fn tried(&self) -> Vec<u32> {
        let tried = self.read("tried");
        fs::write(self.path("tried"), "").unwrap();
        tried.lines().map(|line| line.parse().unwrap()).collect()
    }

    fn await_file(&self, name: &str) {
        eventually(name, || self.path(name).exists());
    }
}

impl Ended {
    #[track_caller]
    fn is(self, code: i32, tried: &[u32]) -> Self {
        assert_eq!((self.code, &self.tried[..]), (code, tried));
        self
    }

    #[track_caller]
    fn says(self, words: &str) -> Self {
        assert!(self.stderr.contains(words), "stderr lacks {words:?}");
        self
    }
}

/// A supervisor in the background, which a failing test does not leave behind.
struct Running(Child);

impl Running {
    fn start(command: &mut Command) -> Self {
        Self(command.spawn().unwrap())
    }

    fn signal(&self, signal: Signal) {
        process::kill_process(Pid::from_child(&self.0), signal).unwrap();
    }

    fn wait(&mut self) -> std::process::ExitStatus {
        eventually("the supervisor's end", || self.0.try_wait().unwrap().is_some());
        self.0.wait().unwrap()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// The user's side of a terminal.
struct Terminal(File);

impl Terminal {
    /// Starts `command` in the foreground of a new terminal of 24 rows and 97 columns.
    fn start(mut command: Command) -> (Self, Running) {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let ours = pty::openpt(flags).unwrap();
        pty::unlockpt(&ours).unwrap();
        let theirs = || pty::ioctl_tiocgptpeer(&ours, flags).unwrap();
        command.stdin(theirs()).stdout(theirs()).stderr(theirs());
        // SAFETY: only a system call.
        unsafe { command.pre_exec(|| Ok(process::ioctl_tiocsctty(rustix::stdio::stdin())?)) };
        let terminal = Self(ours.into());
        terminal.resize(97);
        (terminal, Running::start(&mut command))
    }

    fn resize(&self, ws_col: u16) {
        let size = Winsize { ws_row: 24, ws_col, ws_xpixel: 0, ws_ypixel: 0 };
        termios::tcsetwinsize(&self.0, size).unwrap();
    }
}

#[track_caller]
fn expect_output(mut source: impl Read, expected: &str) {
    let mut bytes = vec![0; expected.len()];
    source.read_exact(&mut bytes).unwrap();
    assert_eq!(String::from_utf8_lossy(&bytes), expected);
}

#[track_caller]
fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(120), "still waiting for {what}");
        thread::sleep(Duration::from_millis(10));
    }
}
