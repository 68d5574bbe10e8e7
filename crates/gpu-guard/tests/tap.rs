//! The stderr tap. This program plays the test, the tapped process and the relay in turn, and has
//! no harness because the relay needs stdout for itself.

#[cfg(target_os = "linux")]
fn main() -> std::io::Result<()> {
    use std::os::unix::process::ExitStatusExt;
    use std::process::{self, Command};

    use gpu_guard::tap::{self, StderrTap};

    const ROLE: &str = "TAP_TEST_ROLE";
    let playing = |role| {
        let mut command = Command::new("/proc/self/exe");
        command.env(ROLE, role).current_dir(env!("CARGO_TARGET_TMPDIR"));
        command
    };
    let flood = "0123456789".repeat(100_000);
    let lines: Vec<_> = (0..500).map(|n| format!("line {n}\n")).collect();
    match std::env::var(ROLE).as_deref() {
        Ok("relay") => tap::serve()?,
        Ok("tapped") => {
            let mut tap = StderrTap::start(playing("relay"))?;
            for line in &lines {
                assert_eq!(tap.take()?, b"");
                eprint!("{line}");
                assert_eq!(tap.take()?, line.as_bytes());
            }
            eprint!("{flood}");
            assert!(tap.take()? == flood.as_bytes()[flood.len() - (256 << 10)..]);
            eprint!("before the drop, ");
            drop(tap);
            eprint!("after it, ");
            let _tap = StderrTap::start(playing("relay"))?;
            eprint!("last words");
            process::abort();
        }
        _ => {
            let output = playing("tapped").output()?;
            let stderr = String::from_utf8_lossy(&output.stderr);
            let expected = lines.concat() + &flood + "before the drop, after it, last words";
            assert!(stderr == expected, "{}", stderr.replace("0123456789", ""));
            assert_eq!(output.status.signal(), Some(libc::SIGABRT));
        }
    }
    Ok(())
}

#[cfg(not(target_os = "linux"))]
fn main() {}
