//! Denies devices to a cgroup. v2 has no file for that, and cgroups-rs no call, so there it takes a small BPF program.

use std::{
    fs::File,
    io,
    os::unix::prelude::*,
    path::{Path, PathBuf},
};

use cgroups_rs::fs::devices::{DevicePermissions, DeviceType, DevicesController};

use super::files::io_error;
use crate::error::context;

const MAX_DENIED_DEVICES: usize = 1024;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Device {
    block: bool,
    major: u32,
    minor: u32,
}

/// Sorted, and without those whose files do not exist.
pub fn at(paths: &[PathBuf]) -> io::Result<Vec<Device>> {
    if paths.len() > MAX_DENIED_DEVICES {
        return Err(io::Error::other(format!("at most {MAX_DENIED_DEVICES} devices can be denied")));
    }
    let mut devices = Vec::new();
    for path in paths {
        let failed = |error| context(format_args!("cannot deny {}", path.display()), error);
        let metadata = match path.metadata() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            other => other.map_err(failed)?,
        };
        let block = metadata.file_type().is_block_device();
        if !block && !metadata.file_type().is_char_device() {
            return Err(failed(io::Error::other("it is not a device file")));
        }
        devices.push(Device { block, major: libc::major(metadata.rdev()), minor: libc::minor(metadata.rdev()) });
    }
    devices.sort_unstable();
    Ok(devices)
}

pub fn deny(dir: &Path, v2: bool, denied: &[Device]) -> io::Result<()> {
    if v2 && !denied.is_empty() {
        return attach_filter(&File::open(dir)?, denied).map_err(|error| context("cannot deny devices", error));
    }
    let controller = DevicesController::new(dir.into(), PathBuf::new());
    denied.iter().try_for_each(|&Device { block, major, minor }| {
        let kind = if block { DeviceType::Block } else { DeviceType::Char };
        controller.deny_device(kind, major.into(), minor.into(), &DevicePermissions::all()).map_err(io_error)
    })
}

/// Adds to `denied`. On v2 each call that denies something new adds a filter, of which the kernel allows a cgroup 64.
pub fn deny_more(dir: &Path, v2: bool, denied: &mut Vec<Device>, paths: &[PathBuf]) -> io::Result<()> {
    let mut more = at(paths)?;
    more.retain(|device| !denied.contains(device));
    deny(dir, v2, &more).map(|()| denied.extend(more))
}

#[repr(C)]
struct Instruction {
    code: u8,
    registers: u8,
    offset: i16,
    value: i32,
}

fn instruction(code: u8, target: u8, source: u8, offset: i16, value: i32) -> Instruction {
    let registers = if cfg!(target_endian = "little") { source << 4 | target } else { target << 4 | source };
    Instruction { code, registers, offset, value }
}

/// Register 1 points at three words: the kind of device (in the low half), its major and its minor.
fn program(denied: &[Device]) -> Vec<Instruction> {
    let load = |register, offset| instruction(0x61, register, 1, offset, 0);
    let mask = |register, bits| instruction(0x57, register, 0, 0, bits);
    let skip_unless = |register, value: u32, count| instruction(0x55, register, 0, count, value as i32);
    let answer = |allowed| [instruction(0xb7, 0, 0, 0, allowed), instruction(0x95, 0, 0, 0, 0)];
    let mut code = Vec::new();
    for device in denied {
        // Loading afresh for each device leaves the verifier one state to carry forward, however long the list.
        code.extend([load(2, 0), mask(2, 0xffff), load(3, 4), load(4, 8)]);
        let kind = if device.block { 1 } else { 2 };
        code.extend([skip_unless(2, kind, 4), skip_unless(3, device.major, 3), skip_unless(4, device.minor, 2)]);
        code.extend(answer(0));
    }
    code.extend(answer(1));
    code
}

/// Attaches a filter to `cgroup` for the rest of its life. The filters of its ancestors still apply.
pub fn attach_filter(cgroup: &File, denied: &[Device]) -> io::Result<()> {
    const PROG_LOAD: i32 = 5;
    const PROG_ATTACH: i32 = 8;
    const TYPE_CGROUP_DEVICE: u32 = 15;
    const ATTACH_CGROUP_DEVICE: u32 = 6;
    const ALLOW_MULTI: u32 = 2;
    #[repr(C)]
    struct Load {
        kind: u32,
        count: u32,
        instructions: u64,
        license: u64,
    }
    let code = program(denied);
    let (instructions, license) = (code.as_ptr() as u64, c"".as_ptr() as u64);
    let loaded = bpf(PROG_LOAD, &Load { kind: TYPE_CGROUP_DEVICE, count: code.len() as u32, instructions, license })?;
    // SAFETY: loading returns a new descriptor.
    let loaded = unsafe { OwnedFd::from_raw_fd(loaded) };
    bpf(PROG_ATTACH, &[cgroup.as_raw_fd() as u32, loaded.as_raw_fd() as u32, ATTACH_CGROUP_DEVICE, ALLOW_MULTI])?;
    Ok(())
}

fn bpf<T>(command: i32, attributes: &T) -> io::Result<RawFd> {
    // SAFETY: for these commands the kernel only reads the attributes and what they point to, which the caller holds.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command, std::ptr::from_ref(attributes), size_of::<T>()) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as RawFd) }
}
