//! Finds and loads libpmix. These types and calls are the PMIx standard's, and have not changed since its version 3.

use std::{
    ffi::{CString, OsStr, c_char, c_int, c_void},
    fs::{self, File},
    io::Read,
    os::unix::ffi::OsStrExt,
    path::PathBuf,
};

use peerq_model::Error;

use crate::{child::program, protocol::Launch};

const NAME: &str = "libpmix.so.2";
/// A program names the libraries that it needs near its start.
const HEAD_BYTES: u64 = 1 << 20;

pub type Status = c_int;
pub const SUCCESS: Status = 0;
pub const NOT_FOUND: Status = -46;
pub const NOT_SUPPORTED: Status = -47;
/// It is done already, and no callback follows.
pub const DONE_AT_ONCE: Status = -157;
/// This and the few above it stand for no single rank.
pub const LEAST_SPECIAL_RANK: u32 = u32::MAX - 50;

pub type OnDone = Option<unsafe extern "C" fn(Status, *mut c_void)>;
pub type OnRelease = Option<unsafe extern "C" fn(*mut c_void)>;
pub type OnData = Option<unsafe extern "C" fn(Status, *const u8, usize, *mut c_void, OnRelease, *mut c_void)>;
pub type OnLookUp = unsafe extern "C" fn(Status, *const u8, usize, *mut c_void);
type Generate = unsafe extern "C" fn(*const c_char, *mut *mut c_char) -> Status;

#[repr(C)]
pub struct Process {
    pub namespace: [u8; 256],
    pub rank: u32,
}

/// A `pmix_info_t`.
#[repr(C)]
pub struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

#[repr(C)]
union Data {
    flag: bool,
    small: u16,
    number: u32,
    pointer: *const c_void,
    largest: [usize; 3],
}

#[repr(C)]
struct Array {
    kind: u16,
    size: usize,
    first: *const Info,
}

pub struct Library {
    pub init: unsafe extern "C" fn(*const c_void, *const Info, usize) -> Status,
    pub generate_nodes: Generate,
    pub generate_ranks: Generate,
    pub register_namespace: unsafe extern "C" fn(*const u8, c_int, *const Info, usize, OnDone, *mut c_void) -> Status,
    pub register_client: unsafe extern "C" fn(*const Process, u32, u32, *mut c_void, OnDone, *mut c_void) -> Status,
    pub setup_fork: unsafe extern "C" fn(*const Process, *mut *mut *mut c_char) -> Status,
    pub look_up: unsafe extern "C" fn(*const Process, OnLookUp, *mut c_void) -> Status,
}

/// What an `Info` points to is never freed. A step runner makes them once, and the library may keep the pointers.
impl Info {
    fn new(key: &str, kind: u16, set: impl FnOnce(&mut Data)) -> Self {
        let mut data = Data { largest: [0; 3] };
        set(&mut data);
        Self { key: padded(key), flags: 0, value: Value { kind, data } }
    }

    pub fn flag(key: &str) -> Self {
        Self::new(key, 1, |data| data.flag = true)
    }

    pub fn text(key: &str, text: impl Into<Vec<u8>>) -> Self {
        Self::new(key, 3, |data| data.pointer = CString::new(text).unwrap_or_default().into_raw().cast())
    }

    pub fn small(key: &str, number: usize) -> Self {
        Self::new(key, 13, |data| data.small = number as u16)
    }

    pub fn number(key: &str, number: usize) -> Self {
        Self::new(key, 14, |data| data.number = number as u32)
    }

    pub fn rank(key: &str, rank: u32) -> Self {
        Self::new(key, 40, |data| data.number = rank)
    }

    pub fn list(key: &str, items: Vec<Self>) -> Self {
        let array = Array { kind: 24, size: items.len(), first: items.leak().as_ptr() };
        Self::new(key, 39, |data| data.pointer = Box::into_raw(Box::new(array)).cast())
    }
}

/// As a C string, cut short if it must be.
pub fn padded<const N: usize>(text: &str) -> [u8; N] {
    std::array::from_fn(|at| text.as_bytes().get(at).copied().filter(|_| at + 1 < N).unwrap_or(0))
}

pub fn variable<'a>(command: &'a Launch, name: &str) -> Option<&'a OsStr> {
    command.env.iter().rfind(|(it, _)| it == name.as_bytes()).map(|(_, value)| OsStr::from_bytes(value))
}

/// The library that came with the step's own Open MPI goes first, since a newer client may not understand an older one.
pub fn load(command: &Launch) -> Result<Library, Error> {
    let beside_open_mpi = open_mpi(command).and_then(|tool| Some(tool.parent()?.parent()?.join("lib").join(NAME)));
    let listed = std::env::split_paths(variable(command, "LD_LIBRARY_PATH").unwrap_or_default());
    let mut found =
        beside_open_mpi.into_iter().chain(listed.map(|it| it.join(NAME))).filter(|it| it.is_absolute() && it.exists());
    let path =
        variable(command, "PEERQ_PMIX_LIBRARY").map(PathBuf::from).or_else(|| found.next()).unwrap_or(NAME.into());
    let failed = |error: libloading::Error| {
        let detail = std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string);
        Error::unavailable(format!("cannot load {}: {detail}", path.display()))
    };
    // Its plugins look its symbols up by name.
    let flags = libloading::os::unix::RTLD_LAZY | libloading::os::unix::RTLD_GLOBAL;
    // SAFETY: this process is the user's own, the types are the standard's, and the library is never unloaded.
    unsafe {
        let library = libloading::os::unix::Library::open(Some(&path), flags).map_err(failed)?;
        let library = Box::leak(Box::new(library));
        Ok(Library {
            init: *library.get(b"PMIx_server_init\0").map_err(failed)?,
            generate_nodes: *library.get(b"PMIx_generate_regex\0").map_err(failed)?,
            generate_ranks: *library.get(b"PMIx_generate_ppn\0").map_err(failed)?,
            register_namespace: *library.get(b"PMIx_server_register_nspace\0").map_err(failed)?,
            register_client: *library.get(b"PMIx_server_register_client\0").map_err(failed)?,
            setup_fork: *library.get(b"PMIx_server_setup_fork\0").map_err(failed)?,
            look_up: *library.get(b"PMIx_server_dmodex_request\0").map_err(failed)?,
        })
    }
}

/// Whether the step has Open MPI at hand, or its program is linked against it.
pub fn may_need_pmix(command: &Launch) -> bool {
    const OPEN_MPI: &[u8] = b"libmpi.so.40";
    let (program, mut head) = (command.argv.first().and_then(|name| program::look_up(command, name)), Vec::new());
    let read = program.and_then(|path| File::open(path).ok()?.take(HEAD_BYTES).read_to_end(&mut head).ok());
    open_mpi(command).is_some() || (read.is_some() && head.windows(OPEN_MPI.len()).any(|window| window == OPEN_MPI))
}

fn open_mpi(command: &Launch) -> Option<PathBuf> {
    fs::canonicalize(program::look_up(command, b"ompi_info")?).ok()
}
