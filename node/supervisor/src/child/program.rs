//! Works out what to execute for a job, and finds beforehand what would make that fail.

use std::{
    collections::HashSet,
    ffi::{CStr, CString},
    fs::{self, File},
    io::{self, Read, Write},
    os::unix::{
        ffi::OsStrExt,
        fs::{DirBuilderExt, PermissionsExt},
    },
    path::{Path, PathBuf},
    ptr,
    sync::atomic::{AtomicBool, Ordering},
};

use nix::{
    errno::Errno,
    fcntl::{FcntlArg, fcntl},
    unistd::{AccessFlags, SysconfVar, access, sysconf},
};

use peerq_model::Error;

use super::limits;
use crate::{
    error::cannot,
    protocol::{Launch, ResourceLimit},
    spool, sys,
};

pub const STANDARD_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// What a shell returns for a command that it cannot run.
pub const CANNOT_EXECUTE: i32 = 127;
/// The kernel reads this much of a `#!` line.
const MAX_SHEBANG_BYTES: usize = 256;
/// The script's descriptor: clear of those that shell scripts pick by hand.
const SCRIPT_FD: i32 = 237;

/// Tells a worker that its child stopped using their memory at a safe point.
pub static IS_IN_EXECVE: AtomicBool = AtomicBool::new(false);

pub struct Program {
    path: CString,
    argv: Vec<CString>,
    env: Vec<CString>,
}

impl Program {
    /// Call it as the user, in the working folder. `added` are `NAME=value` entries that override the job's own.
    pub fn prepare(launch: &Launch, spooled: Option<&Path>, added: &[Vec<u8>]) -> Result<Self, Error> {
        let search = search_path(launch);
        let mut argv: Vec<Vec<u8>> = Vec::new();
        let path = if let Some(script) = &launch.script {
            argv = interpreter(script, search)?.unwrap_or_else(|| vec![shell().into()]);
            argv.push(reachable(spooled, script)?);
            argv[0].clone()
        } else {
            let command = launch.argv.first().ok_or_else(|| Error::invalid("the job has no command"))?;
            let path = find(command, search).map_err(|why| why.of("command", command))?;
            // A program may be executable without being readable.
            let mut head = [0; MAX_SHEBANG_BYTES];
            let count = File::open(&path).and_then(|mut file| file.read(&mut head)).unwrap_or(0);
            interpreter(&head[..count], search)?;
            path.as_os_str().as_bytes().to_vec()
        };
        argv.extend(launch.argv.iter().map(|argument| argument.to_vec()));

        let own = launch.env.iter().map(|(name, value)| [name.as_slice(), b"=", value].concat());
        let mut env: Vec<Vec<u8>> = own.chain(added.iter().cloned()).collect();
        for (variable, text) in &launch.files {
            let path = reachable(spooled.map(|script| spool::beside(script, variable)).as_deref(), text.as_bytes())?;
            env.push([variable.as_bytes(), b"=", &path].concat());
        }
        let mut names = HashSet::new();
        let name = |entry| <[u8]>::split(entry, |&byte| byte == b'=').next();
        let mut is_last: Vec<bool> = env.iter().rev().map(|entry| names.insert(name(entry))).collect();
        env.retain(|_| is_last.pop() == Some(true));
        env.iter_mut().for_each(correct_tmpdir);
        check_size(argv.iter().chain(&env))?;

        let c_string =
            |bytes| CString::new(bytes).map_err(|_| Error::invalid("an argument or variable holds a NUL byte"));
        let c_strings = |list: Vec<Vec<u8>>| list.into_iter().map(c_string).collect::<Result<Vec<_>, _>>();
        Ok(Self { path: c_string(path)?, argv: c_strings(argv)?, env: c_strings(env)? })
    }

    /// Returns only the reason why it could not.
    pub fn execute(mut self, limits: &[(ResourceLimit, u64)]) -> Error {
        let mut error = execve(&self.path, &self.argv, &self.env, limits);
        if error == Errno::ENOEXEC
            && is_text(sys::path(self.path.as_bytes()))
            && let Ok(shell) = CString::new(shell())
        {
            self.argv.splice(..1, [shell.clone(), self.path.clone()]);
            error = execve(&shell, &self.argv, &self.env, limits);
        }
        cannot(format_args!("execute {}", self.path.to_string_lossy()))(error)
    }
}

/// Where the job would find this command.
pub fn look_up(launch: &Launch, command: &[u8]) -> Option<PathBuf> {
    find(command, search_path(launch)).ok()
}

fn search_path(launch: &Launch) -> &[u8] {
    launch.env.iter().rfind(|(name, _)| name == b"PATH").map_or(STANDARD_PATH.as_bytes(), |(_, value)| value)
}

fn execve(path: &CStr, argv: &[CString], env: &[CString], limits: &[(ResourceLimit, u64)]) -> Errno {
    let pointers = |words: &[CString]| words.iter().map(|word| word.as_ptr()).chain([ptr::null()]).collect::<Vec<_>>();
    let (argv, env) = (pointers(argv), pointers(env));
    if let Err(error) = limits::apply(limits) {
        return error;
    }
    IS_IN_EXECVE.store(true, Ordering::SeqCst);
    // SAFETY: both lists end with a null, and their strings outlive the call.
    unsafe { libc::execve(path.as_ptr(), argv.as_ptr(), env.as_ptr()) };
    IS_IN_EXECVE.store(false, Ordering::SeqCst);
    Errno::last()
}

/// The path of the spooled copy or, where the user cannot read that, of one in memory.
fn reachable(spooled: Option<&Path>, content: &[u8]) -> Result<Vec<u8>, Error> {
    match spooled.filter(|path| access(*path, AccessFlags::R_OK).is_ok()) {
        Some(path) => Ok(path.as_os_str().as_bytes().to_vec()),
        None => store(content).map_err(cannot("hold the script in memory")),
    }
}

/// The submitter's folder for temporary files, such as one that goes with a login, may not be on this node.
fn correct_tmpdir(entry: &mut Vec<u8>) {
    let Some(folder) = entry.strip_prefix(b"TMPDIR=").map(sys::path) else { return };
    let is_usable = || folder.is_dir() && access(folder, AccessFlags::W_OK | AccessFlags::X_OK).is_ok();
    if !is_usable() && fs::DirBuilder::new().mode(0o700).create(folder).is_err() && !is_usable() {
        *entry = b"TMPDIR=/tmp".into();
    }
}

fn is_text(path: &Path) -> bool {
    let mut head = [0; MAX_SHEBANG_BYTES];
    File::open(path).and_then(|mut file| file.read(&mut head)).is_ok_and(|count| !head[..count].contains(&0))
}

fn check_size<'a>(strings: impl Iterator<Item = &'a Vec<u8>>) -> Result<(), Error> {
    let limit = |name| sysconf(name).ok().flatten().map_or(usize::MAX, |value| value as usize);
    let (max_each, most) = (limit(SysconfVar::PAGE_SIZE).saturating_mul(32), limit(SysconfVar::ARG_MAX));
    let (longest, total) = strings.fold((0, 0), |(longest, total), string| {
        (string.len().max(longest), total + string.len() + 1 + size_of::<usize>())
    });
    if longest >= max_each || total > most {
        let limits = format!("{max_each} bytes each or {most} in all");
        return Err(Error::invalid(format!("the arguments and environment are over the limit of {limits}")));
    }
    Ok(())
}

fn shell() -> &'static str {
    ["/bin/bash", "/usr/bin/bash"].into_iter().find(|path| check(Path::new(path)).is_ok()).unwrap_or("/bin/sh")
}

/// The interpreter that a `#!` line names and its one argument, if any, as the kernel splits them.
fn shebang(script: &[u8]) -> Option<(&[u8], &[u8])> {
    let line = script.strip_prefix(b"#!")?.split(|&byte| byte == b'\n').next()?;
    let is_blank = |byte: &u8| matches!(byte, b' ' | b'\t');
    let trim = |text| {
        let text: &[u8] = text;
        Some(&text[text.iter().position(|b| !is_blank(b))?..=text.iter().rposition(|b| !is_blank(b))?])
    };
    let line = trim(&line[..line.len().min(MAX_SHEBANG_BYTES)])?;
    let (program, rest) = line.split_at(line.iter().position(is_blank).unwrap_or(line.len()));
    Some((program, trim(rest).unwrap_or_default()))
}

/// The words of a script's `#!` line, once its interpreter is known to be there.
fn interpreter(script: &[u8], search: &[u8]) -> Result<Option<Vec<Vec<u8>>>, Error> {
    let Some((program, argument)) = shebang(script) else { return Ok(None) };
    let missing = |name: &[u8], why: Unusable| match name.strip_suffix(b"\r") {
        Some(_) => Error::invalid("the script has Windows line endings").remedy("convert it with dos2unix"),
        None => why.of("the script's interpreter", name),
    };
    check(sys::path(program)).map_err(|why| missing(program, why))?;
    let is_plain_word = !argument.is_empty() && argument[0] != b'-' && !argument.iter().any(|b| b" \t=".contains(b));
    if sys::path(program).ends_with("env") && is_plain_word {
        find(argument, search).map_err(|why| missing(argument, why))?;
    }
    Ok(Some([program, argument].into_iter().filter(|word| !word.is_empty()).map(<[u8]>::to_vec).collect()))
}

#[derive(Debug, thiserror::Error)]
enum Unusable {
    #[error("is not executable")]
    NotExecutable,
    #[error("is in a folder that the user may not enter")]
    Forbidden,
    #[error("does not exist")]
    Missing,
    #[error("is not on the job's PATH")]
    NotOnPath,
}

impl Unusable {
    fn of(self, role: &str, name: &[u8]) -> Error {
        Error::invalid(format!("{role} {} {self}", sys::path(name).display()))
    }
}

fn check(path: &Path) -> Result<(), Unusable> {
    match fs::metadata(path) {
        Ok(file) if file.is_file() && access(path, AccessFlags::X_OK).is_ok() => Ok(()),
        Ok(_) => Err(Unusable::NotExecutable),
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Err(Unusable::Forbidden),
        Err(_) => Err(Unusable::Missing),
    }
}

fn find(command: &[u8], search: &[u8]) -> Result<PathBuf, Unusable> {
    if command.contains(&b'/') {
        return check(sys::path(command)).map(|()| sys::path(command).to_owned());
    }
    let mut why = Unusable::NotOnPath;
    for folder in search.split(|&byte| byte == b':') {
        let path = sys::path(folder).join(sys::path(command));
        match check(&path) {
            Ok(()) => return Ok(path),
            Err(Unusable::NotExecutable) => why = Unusable::NotExecutable,
            Err(_) => {}
        }
    }
    Err(why)
}

/// Puts the script in a file in memory, and returns a path by which the job's processes can open it. That needs no
/// folder that the user can reach or execute from, and it vanishes with the job.
fn store(script: &[u8]) -> io::Result<Vec<u8>> {
    let mut file = sys::memfd(c"script")?;
    file.write_all(script)?;
    file.set_permissions(fs::Permissions::from_mode(0o500))?;
    let kept = fcntl(&file, FcntlArg::F_DUPFD(SCRIPT_FD)).or_else(|_| fcntl(&file, FcntlArg::F_DUPFD(0)))?;
    // Not `/proc/self`, which would fail in a child that closes its descriptors and then reads `$0`.
    Ok(format!("/proc/{}/fd/{kept}", fs::read_link("/proc/self")?.display()).into_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shebang_splits_as_the_kernel_does() {
        let check = |script: &str, expected: Option<(&str, &str)>| {
            assert_eq!(shebang(script.as_bytes()), expected.map(|(a, b)| (a.as_bytes(), b.as_bytes())), "{script:?}");
        };
        check("#!/bin/sh\necho", Some(("/bin/sh", "")));
        check("#! /usr/bin/env  -S python -u \t\n", Some(("/usr/bin/env", "-S python -u")));
        check("#!/bin/sh\r\n", Some(("/bin/sh\r", "")));
        check("#!  \n/bin/sh", None);
        check("echo", None);
        check("", None);
    }
}
