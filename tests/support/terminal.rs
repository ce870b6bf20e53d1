//! A command on a real pseudo-terminal, with the test at the keyboard.

use std::{
    fs::File,
    io::{Read, Write},
    os::{fd::AsRawFd, unix::process::CommandExt},
    process::{Child, Command},
    sync::{Arc, Mutex},
    thread,
    time::Instant,
};

use nix::{
    fcntl::{FcntlArg, FdFlag, fcntl},
    libc,
    pty::{Winsize, openpty},
    sys::termios::{LocalFlags, tcgetattr},
};

use super::{PATIENCE, eventually, until};

pub struct Terminal {
    pub child: Child,
    keyboard: File,
    unseen: Arc<Mutex<String>>,
}

fn window(ws_row: u16, ws_col: u16) -> Winsize {
    Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 }
}

impl Terminal {
    /// It has 30 rows and 100 columns.
    pub fn run(mut command: Command) -> Self {
        let pair = openpty(&window(30, 100), None).unwrap();
        [&pair.master, &pair.slave].iter().for_each(|fd| _ = fcntl(fd, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC)));
        let side = || pair.slave.try_clone().unwrap();
        command.stdin(side()).stdout(side()).stderr(side()).env("TERM", "dumb").env("SHELL", "/bin/sh");
        // SAFETY: both calls are safe between fork and exec.
        unsafe { command.pre_exec(|| Ok(nix::unistd::setsid().map(|_| _ = libc::ioctl(0, libc::TIOCSCTTY, 0))?)) };
        let (keyboard, unseen) = (File::from(pair.master), Arc::new(Mutex::new(String::new())));
        let (mut screen, text, mut bytes) = (keyboard.try_clone().unwrap(), unseen.clone(), [0; 4096]);
        thread::spawn(move || {
            while let Ok(count @ 1..) = screen.read(&mut bytes) {
                text.lock().unwrap().push_str(&String::from_utf8_lossy(&bytes[..count]));
            }
        });
        Self { child: command.spawn().unwrap(), keyboard, unseen }
    }

    pub fn press(&self, keys: &str) {
        (&self.keyboard).write_all(keys.as_bytes()).unwrap();
    }

    /// Waits for `text`, and returns what came before it since the last look.
    #[track_caller]
    pub fn see(&self, text: &str) -> String {
        let began = Instant::now();
        eventually(text, || {
            let mut unseen = self.unseen.lock().unwrap();
            assert!(began.elapsed() < PATIENCE / 2, "{text:?} is not on the screen:\n{unseen}");
            let (before, after) = unseen.split_once(text).map(|(before, after)| (before.into(), after.into()))?;
            *unseen = after;
            Some(before)
        })
    }

    /// Has a shell print `words`, which cannot be mistaken for the echo of the keys.
    #[track_caller]
    pub fn ask(&self, words: &str) -> String {
        self.press(&format!("echo '<'{words}'>' | tr '<>' '{{}}' | sed 's/^/@/; s/$/@/'\r"));
        self.see("@{");
        self.see("}@")
    }

    pub fn resize(&self, rows: u16, columns: u16) {
        // SAFETY: this reads one `Winsize`.
        assert_eq!(unsafe { libc::ioctl(self.keyboard.as_raw_fd(), libc::TIOCSWINSZ, &window(rows, columns)) }, 0);
    }

    pub fn is_raw(&self) -> bool {
        !tcgetattr(&self.keyboard).unwrap().local_flags.contains(LocalFlags::ICANON)
    }

    #[track_caller]
    pub fn await_raw(self) -> Self {
        until("the terminal to be raw", || self.is_raw());
        self
    }

    #[track_caller]
    pub fn exit_code(&mut self) -> Option<i32> {
        eventually("the command to end", || self.child.try_wait().unwrap()).code()
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        drop(self.child.kill().and_then(|()| self.child.wait()));
    }
}
