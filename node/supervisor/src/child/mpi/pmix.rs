//! Hosts libpmix's server. The library talks to the ranks on its own thread, and calls back for what crosses nodes.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    ffi::{CStr, CString, c_char, c_int, c_void},
    fs::{self, DirBuilder},
    io,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::{ffi::OsStrExt, fs::DirBuilderExt},
    },
    path::{Path, PathBuf},
    ptr::null_mut,
    slice,
    sync::{OnceLock, mpsc},
};

use nix::{
    sys::eventfd::{EfdFlags, EventFd},
    unistd::{getegid, geteuid},
};
use peerq_model::{BlobRef, Error};

use super::library::{self, Info, Library, OnData, OnDone, Process, SUCCESS, Status, padded};
use crate::{
    error::cannot,
    protocol::Launch,
    step::{Fence, FromMpi, World},
};

const SETTINGS: [(&str, &str); 4] = [
    // The stores in shared memory differ between releases of the library, and leave files behind after a KILL.
    ("PMIX_MCA_gds", "hash"),
    // A compressed map is no C string.
    ("PMIX_MCA_preg", "^compress"),
    // The server has no use for the machine's topology, and finding that out takes long and wakes GPUs.
    ("HWLOC_SYNTHETIC", "pu:1"),
    ("HWLOC_PLUGINS_PATH", ""),
];

/// The library's callbacks carry no pointer of ours, and a process can have only one server anyway.
static CALLS: OnceLock<(mpsc::Sender<Call>, EventFd)> = OnceLock::new();

pub struct Pmix {
    library: Library,
    name: String,
    folder: PathBuf,
    /// By rank.
    node_of: Vec<u32>,
    nodes: u32,
    calls: mpsc::Receiver<Call>,
    wake: BorrowedFd<'static>,
    fences: BTreeMap<Vec<u32>, VecDeque<Reply>>,
    asked: BTreeMap<u64, Reply>,
    last_id: u64,
}

enum Call {
    Tell(FromMpi),
    Fence(Vec<u32>, Vec<u8>, Reply),
    Ask(u32, Reply),
}

/// A callback of the library's, and its argument.
struct Reply(OnData, usize);

/// A `pmix_server_module_t`. What is left out is refused by the library as not supported.
#[repr(C)]
struct Module {
    connected: unsafe extern "C" fn(*const Process, *mut c_void, OnDone, *mut c_void) -> Status,
    finalized: unsafe extern "C" fn(*const Process, *mut c_void, OnDone, *mut c_void) -> Status,
    abort: unsafe extern "C" fn(
        *const Process,
        *mut c_void,
        c_int,
        *const c_char,
        *const Process,
        usize,
        OnDone,
        *mut c_void,
    ) -> Status,
    fence: unsafe extern "C" fn(
        *const Process,
        usize,
        *const c_void,
        usize,
        *const u8,
        usize,
        OnData,
        *mut c_void,
    ) -> Status,
    direct_modex: unsafe extern "C" fn(*const Process, *const c_void, usize, OnData, *mut c_void) -> Status,
    rest: [usize; 64],
}

static MODULE: Module = Module { connected, finalized, abort, fence, direct_modex, rest: [0; 64] };

impl Pmix {
    /// Call it while this process has one thread, and blocks every signal.
    pub fn start(library: Library, world: &World, node_rank: u32, command: &Launch) -> Result<Self, Error> {
        let (sender, calls) = mpsc::channel();
        let wake = EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC).map_err(cannot("start PMIx"))?;
        let wake = CALLS.get_or_init(|| (sender, wake)).1.as_fd();
        // Anyone can read a folder's name, and the world's must stay secret.
        let name = format!("peerq-pmix-{:.16}-{node_rank}", BlobRef::of(world.name.as_bytes()).id.to_string());
        let parents = library::variable(command, "TMPDIR").map(Path::new).into_iter().chain([Path::new("/tmp")]);
        let mut folders = parents.filter(|parent| parent.is_absolute()).map(|parent| parent.join(&name));
        let folder = folders.find(|folder| DirBuilder::new().mode(0o700).create(folder).is_ok());
        let folder = folder.ok_or_else(|| Error::failed("cannot make a folder for PMIx in TMPDIR or /tmp"))?;
        let mut node_of = vec![0; world.nodes.iter().map(|(_, ranks)| ranks.len()).sum()];
        for (node, (_, ranks)) in (0..).zip(&world.nodes) {
            ranks.iter().for_each(|&rank| node_of[rank as usize] = node);
        }
        let (name, nodes, (fences, asked, last_id)) =
            (world.name.clone(), world.nodes.len() as u32, Default::default());
        let pmix = Self { library, name, folder, node_of, nodes, calls, wake, fences, asked, last_id };
        pmix.register(world, node_rank as usize).map(|()| pmix)
    }

    fn register(&self, world: &World, node_rank: usize) -> Result<(), Error> {
        let (library, (host, own), folder) =
            (&self.library, &world.nodes[node_rank], self.folder.as_os_str().as_bytes());
        let server = [
            Info::text("pmix.srvr.tmpdir", folder),
            Info::text("pmix.sys.tmpdir", folder),
            Info::text("pmix.hname", &**host),
        ];
        // SAFETY: no other thread runs yet. Each pointer is to a value that outlives the call or, where the library
        // answers by a callback, the wait for that.
        unsafe {
            SETTINGS.into_iter().for_each(|(name, value)| std::env::set_var(name, value));
            check("start the PMIx server", (library.init)((&raw const MODULE).cast(), server.as_ptr(), server.len()))?;
            let job = self.describe(world, node_rank)?;
            let (name, count) = (padded::<256>(&self.name), own.len() as c_int);
            wait("describe the step to PMIx", |done, data| {
                (library.register_namespace)(name.as_ptr(), count, job.as_ptr(), job.len(), done, data)
            })?;
            own.iter().try_for_each(|&rank| {
                let (process, uid, gid) = (self.process(rank), geteuid().as_raw(), getegid().as_raw());
                wait("describe a rank to PMIx", |done, data| {
                    (library.register_client)(&process, uid, gid, null_mut(), done, data)
                })
            })
        }
    }

    fn describe(&self, world: &World, node_rank: usize) -> Result<Vec<Info>, Error> {
        let ((host, own), size, folder) =
            (&world.nodes[node_rank], self.node_of.len(), self.folder.as_os_str().as_bytes());
        let listed = |ranks: &[u32]| Vec::from_iter(ranks.iter().map(u32::to_string)).join(",");
        let map = |generate: unsafe extern "C" fn(*const c_char, *mut *mut c_char) -> Status, list: String| {
            let (list, mut map) = (CString::new(list).unwrap_or_default(), null_mut());
            // SAFETY: on success the library has stored a C string there.
            unsafe {
                check("describe the step's nodes to PMIx", generate(list.as_ptr(), &mut map))
                    .map(|()| CStr::from_ptr(map).to_bytes())
            }
        };
        let names = Vec::from_iter(world.nodes.iter().map(|(name, _)| name.as_str())).join(",");
        let ranks = Vec::from_iter(world.nodes.iter().map(|(_, ranks)| listed(ranks))).join(";");
        let mut job = vec![
            Info::text("pmix.jobid", &*self.name),
            Info::text("pmix.nmap", map(self.library.generate_nodes, names)?),
            Info::text("pmix.pmap", map(self.library.generate_ranks, ranks)?),
            Info::number("pmix.num.nodes", world.nodes.len()),
            Info::number("pmix.job.napps", 1),
            Info::number("pmix.appnum", 0),
            Info::rank("pmix.aldr", 0),
            Info::text("pmix.hname", &**host),
            Info::number("pmix.nodeid", node_rank),
            Info::text("pmix.lpeers", listed(own)),
            Info::rank("pmix.lldr", own.iter().copied().min().unwrap_or(0)),
            Info::text("pmix.tmpdir", folder),
            Info::text("pmix.nsdir", folder),
            Info::flag("pmix.tdir.rmclean"),
        ];
        job.extend(
            ["pmix.univ.size", "pmix.job.size", "pmix.max.size", "pmix.app.size"].map(|key| Info::number(key, size)),
        );
        job.extend(["pmix.local.size", "pmix.node.size"].map(|key| Info::number(key, own.len())));
        for (node, (host, ranks)) in world.nodes.iter().enumerate() {
            job.extend(ranks.iter().enumerate().map(|(local, &rank)| {
                let mut process =
                    Vec::from(["pmix.rank", "pmix.grank", "pmix.apprank"].map(|key| Info::rank(key, rank)));
                process.extend(["pmix.lrank", "pmix.nrank"].map(|key| Info::small(key, local)));
                process.extend([
                    Info::number("pmix.appnum", 0),
                    Info::number("pmix.nodeid", node),
                    Info::text("pmix.hname", &**host),
                ]);
                Info::list("pmix.pdata", process)
            }));
        }
        Ok(job)
    }

    /// The `NAME=value` entries by which a rank finds this server.
    pub fn variables(&self, rank: u32) -> io::Result<Vec<Vec<u8>>> {
        let mut list: *mut *mut c_char = null_mut();
        // SAFETY: the library makes a list of C strings that ends with a null.
        unsafe {
            if (self.library.setup_fork)(&self.process(rank), &mut list) != SUCCESS || list.is_null() {
                return Err(io::Error::other("PMIx has no variables for it"));
            }
            let entries = (0..).map(|at| *list.add(at)).take_while(|entry| !entry.is_null());
            Ok(entries.map(|entry| CStr::from_ptr(entry).to_bytes().to_vec()).collect())
        }
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.wake
    }

    pub fn serve(&mut self) -> Vec<FromMpi> {
        let _ = nix::unistd::read(self.wake, &mut [0; 8]);
        let calls: Vec<Call> = self.calls.try_iter().collect();
        calls.into_iter().filter_map(|call| self.forward(call)).collect()
    }

    fn forward(&mut self, call: Call) -> Option<FromMpi> {
        match call {
            Call::Tell(message) => Some(message),
            Call::Fence(ranks, data, reply) => {
                let among: BTreeSet<_> = ranks.iter().filter_map(|&rank| self.node_of.get(rank as usize)).collect();
                let nodes = if ranks.is_empty() { self.nodes } else { among.len() as u32 };
                self.fences.entry(ranks.clone()).or_default().push_back(reply);
                Some(FromMpi::Entered { fence: Fence::Pmix(ranks), nodes, data: data.into() })
            }
            Call::Ask(rank, reply) => {
                let Some(&node_rank) = self.node_of.get(rank as usize) else {
                    reply.send(None);
                    return None;
                };
                self.last_id += 1;
                self.asked.insert(self.last_id, reply);
                Some(FromMpi::Ask { id: self.last_id, node_rank, rank })
            }
        }
    }

    pub fn release(&mut self, ranks: &[u32], data: Vec<u8>) {
        if let Some(reply) = self.fences.get_mut(ranks).and_then(VecDeque::pop_front) {
            reply.send(Some(data));
        }
    }

    pub fn answer(&mut self, id: u64, data: Option<Vec<u8>>) {
        if let Some(reply) = self.asked.remove(&id) {
            reply.send(data);
        }
    }

    /// Another node asks for what this rank has published.
    pub fn look_up(&self, id: u64, node_rank: u32, rank: u32) {
        unsafe extern "C" fn found(status: Status, data: *const u8, size: usize, asker: *mut c_void) {
            // SAFETY: `asker` is the box below, and the library calls this once.
            let ((id, node_rank), data) = unsafe { (*Box::from_raw(asker.cast()), items(data, size)) };
            pass(Call::Tell(FromMpi::Answer {
                id,
                node_rank,
                data: (status == SUCCESS).then(|| data.to_vec().into()),
            }));
        }
        let asker = Box::into_raw(Box::new((id, node_rank))).cast();
        // SAFETY: the library copies the process, and calls back only if it returns success.
        unsafe {
            if (self.library.look_up)(&self.process(rank), found, asker) != SUCCESS {
                found(library::NOT_FOUND, null_mut(), 0, asker);
            }
        }
    }

    fn process(&self, rank: u32) -> Process {
        Process { namespace: padded(&self.name), rank }
    }
}

/// The server itself goes with the process. Stopping it in good order would only delay the end of the step.
impl Drop for Pmix {
    fn drop(&mut self) {
        drop(fs::remove_dir_all(&self.folder));
    }
}

impl Reply {
    fn send(self, data: Option<Vec<u8>>) {
        unsafe extern "C" fn release(data: *mut c_void) {
            // SAFETY: it is the box below, and the library calls this once.
            drop(unsafe { Box::<Vec<u8>>::from_raw(data.cast()) });
        }
        let Self(Some(callback), argument) = self else { return };
        let (status, data) =
            (if data.is_some() { SUCCESS } else { library::NOT_FOUND }, Box::new(data.unwrap_or_default()));
        let (first, size) = (if data.is_empty() { std::ptr::null() } else { data.as_ptr() }, data.len());
        // SAFETY: the bytes live until the library releases them, and each reply is used once.
        unsafe { callback(status, first, size, argument as *mut c_void, Some(release), Box::into_raw(data).cast()) }
    }
}

fn check(action: &str, status: Status) -> Result<(), Error> {
    match status {
        SUCCESS | library::DONE_AT_ONCE => Ok(()),
        _ => Err(Error::failed(format!("cannot {action}: libpmix returned {status}"))),
    }
}

/// Makes a call that may answer by a callback, and waits for that.
fn wait(action: &str, call: impl FnOnce(OnDone, *mut c_void) -> Status) -> Result<(), Error> {
    unsafe extern "C" fn done(status: Status, sender: *mut c_void) {
        // SAFETY: it is the box below, and the library calls this once.
        let _ = unsafe { Box::<mpsc::Sender<Status>>::from_raw(sender.cast()) }.send(status);
    }
    let (sender, receiver) = mpsc::channel::<Status>();
    match call(Some(done), Box::into_raw(Box::new(sender)).cast()) {
        SUCCESS => check(action, receiver.recv().unwrap_or(library::NOT_SUPPORTED)),
        status => check(action, status),
    }
}

fn pass(call: Call) -> Status {
    let Some((sender, wake)) = CALLS.get() else { return library::NOT_SUPPORTED };
    if sender.send(call).is_ok() && wake.write(1).is_ok() { SUCCESS } else { library::NOT_SUPPORTED }
}

/// # Safety
/// `first` is null, or points to so many.
unsafe fn items<'a, T>(first: *const T, count: usize) -> &'a [T] {
    // SAFETY: as above.
    if first.is_null() { &[] } else { unsafe { slice::from_raw_parts(first, count) } }
}

/// # Safety
/// `done` and `data` are the library's own.
unsafe fn tell(message: FromMpi, done: OnDone, data: *mut c_void) -> Status {
    pass(Call::Tell(message));
    // SAFETY: as above.
    done.inspect(|done| unsafe { done(SUCCESS, data) });
    SUCCESS
}

unsafe extern "C" fn connected(_: *const Process, _: *mut c_void, done: OnDone, data: *mut c_void) -> Status {
    // SAFETY: here and below, the arguments are as the standard describes them.
    unsafe { tell(FromMpi::Joined, done, data) }
}

unsafe extern "C" fn finalized(process: *const Process, _: *mut c_void, done: OnDone, data: *mut c_void) -> Status {
    // SAFETY: see `connected`.
    unsafe { tell(FromMpi::Left((*process).rank), done, data) }
}

unsafe extern "C" fn abort(
    process: *const Process,
    _: *mut c_void,
    code: c_int,
    _: *const c_char,
    _: *const Process,
    _: usize,
    done: OnDone,
    data: *mut c_void,
) -> Status {
    // SAFETY: see `connected`.
    unsafe { tell(FromMpi::Aborted { rank: (*process).rank, code }, done, data) }
}

unsafe extern "C" fn fence(
    processes: *const Process,
    count: usize,
    _: *const c_void,
    _: usize,
    first: *const u8,
    size: usize,
    reply: OnData,
    data: *mut c_void,
) -> Status {
    // SAFETY: see `connected`.
    let (processes, published) = unsafe { (items(processes, count), items(first, size)) };
    let ranks: BTreeSet<u32> = processes.iter().map(|process| process.rank).collect();
    let is_of_all = ranks.last().is_none_or(|&rank| rank >= library::LEAST_SPECIAL_RANK);
    pass(Call::Fence(ranks.into_iter().filter(|_| !is_of_all).collect(), published.into(), Reply(reply, data as usize)))
}

unsafe extern "C" fn direct_modex(
    process: *const Process,
    _: *const c_void,
    _: usize,
    reply: OnData,
    data: *mut c_void,
) -> Status {
    // SAFETY: see `connected`.
    pass(Call::Ask(unsafe { (*process).rank }, Reply(reply, data as usize)))
}
