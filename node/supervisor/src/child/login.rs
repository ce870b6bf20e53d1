//! The environment of a login on this node, for a job that takes none from its submitter. It runs as the user.

use std::{
    ffi::OsStr,
    fs::File,
    io::{self, Read, Seek},
    os::unix::{ffi::OsStrExt, process::CommandExt},
    process::{Command, Stdio},
    thread::sleep,
    time::{Duration, Instant},
};

use nix::unistd::{User, geteuid};
use peerq_model::Error;

use super::program::STANDARD_PATH;
use crate::{error::cannot, protocol::ByteBuf, sys};

/// As in Slurm. Modules and conda on a busy file server can take a while.
const TIME_LIMIT: Duration = Duration::from_secs(120);
const LOOK_INTERVAL: Duration = Duration::from_millis(5);
const MAX_OUTPUT_BYTES: u64 = 4 << 20;
/// Login scripts print whatever they like before this.
const MARKER: &str = "peerq-environment-follows";
/// These describe the shell that was asked, or a terminal that the job does not have.
const LEFT_OUT: [&[u8]; 5] = [b"_", b"SHLVL", b"PWD", b"OLDPWD", b"DISPLAY"];

type Variables = Vec<(ByteBuf, ByteBuf)>;

/// `own` on top of what the user's login shell exports, with `front` before the `PATH` that results.
pub fn environment(own: &Variables, front: &[u8]) -> Result<Variables, Error> {
    let mut variables = ask_login_shell(own).map_err(cannot("read the login environment"))?;
    if !front.is_empty() {
        let path = variables.iter().rfind(|(name, _)| name == b"PATH").map(|(_, value)| value.to_vec());
        let path = [front, b":", &path.unwrap_or(STANDARD_PATH.into())].concat();
        variables.push((b"PATH".to_vec().into(), path.into()));
    }
    variables.extend(own.iter().cloned());
    Ok(variables)
}

fn ask_login_shell(own: &Variables) -> io::Result<Variables> {
    let given = |name: &str| own.iter().rfind(|(it, _)| it == name.as_bytes()).map(|(_, it)| OsStr::from_bytes(it));
    // An account that cannot log in has a shell such as nologin, which runs no command.
    let shell = User::from_uid(geteuid()).ok().flatten().map(|user| user.shell);
    let shell =
        shell.filter(|it| it.is_file() && it.as_os_str().as_bytes().ends_with(b"sh")).unwrap_or("/bin/sh".into());
    // A file, since a daemon that a login script starts would hold a pipe open.
    let mut output: File = sys::memfd(c"login")?;
    let mut command = Command::new(&shell);
    // Every shell reads its login scripts if its name begins with a dash, and not every one takes -l with -c.
    command.arg0(format!("-{}", shell.file_name().unwrap_or_default().display()));
    command.args(["-c", &format!("echo {MARKER}; exec /usr/bin/env -0")]).env_clear().env("PATH", STANDARD_PATH);
    command.envs(["HOME", "USER", "LOGNAME", "SHELL"].into_iter().filter_map(|name| Some((name, given(name)?))));
    command.env("ENVIRONMENT", "BATCH").stdin(Stdio::null()).stdout(output.try_clone()?).stderr(Stdio::null());
    let (mut child, began) = (command.spawn()?, Instant::now());
    while child.try_wait()?.is_none() {
        if began.elapsed() > TIME_LIMIT {
            child.kill()?;
            return Err(io::Error::other(format!("the login scripts ran for over {} s", TIME_LIMIT.as_secs())));
        }
        sleep(LOOK_INTERVAL);
    }
    let mut printed = Vec::new();
    output.rewind()?;
    output.take(MAX_OUTPUT_BYTES).read_to_end(&mut printed)?;
    parse(&printed).ok_or_else(|| io::Error::other("a login script ends or replaces a shell that is not interactive"))
}

fn parse(printed: &[u8]) -> Option<Variables> {
    let line = format!("{MARKER}\n");
    let start = printed.windows(line.len()).position(|window| window == line.as_bytes())? + line.len();
    let variable = |entry: &[u8]| {
        let (name, value) = entry.split_at(entry.iter().position(|&byte| byte == b'=')?);
        (!LEFT_OUT.contains(&name)).then(|| (name.to_vec().into(), value[1..].to_vec().into()))
    };
    Some(printed[start..].split(|&byte| byte == 0).filter_map(variable).collect())
}
