//! A server for version 1 of MPICH's Process Management Interface: lines of `name=value`, on a socket for each rank.

use std::{
    collections::HashMap,
    io::{self, Write},
    mem,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::net::UnixStream,
    },
};

use crate::{
    step::{Fence, FromMpi, MAX_PUBLISHED_BYTES, World},
    sys,
};

/// The sizes that every client is known to work with.
const MAX_KEY_BYTES: usize = 64;
const MAX_VALUE_BYTES: usize = 1024;
const MAX_LINE_BYTES: usize = 4 * MAX_VALUE_BYTES;

pub struct Pmi {
    world_size: usize,
    nodes: u32,
    connections: Vec<Connection>,
    values: HashMap<String, String>,
    /// What the ranks here have put since the last barrier, as a line for each key and its value.
    fresh: String,
}

/// What a rank needs to find the servers.
pub struct RankLink {
    pub socket: UnixStream,
    pub variables: Vec<Vec<u8>>,
}

struct Connection {
    rank: u32,
    /// `None` once the rank has closed it, or broken the protocol.
    socket: Option<UnixStream>,
    unread: Vec<u8>,
    is_at_barrier: bool,
}

impl Pmi {
    pub fn new(world: &World) -> Self {
        let mapping = Some(process_mapping(world)).filter(|mapping| mapping.len() < MAX_VALUE_BYTES);
        Self {
            world_size: world.nodes.iter().map(|(_, ranks)| ranks.len()).sum(),
            nodes: world.nodes.len() as u32,
            connections: Vec::new(),
            values: mapping.into_iter().map(|mapping| ("PMI_process_mapping".into(), mapping)).collect(),
            fresh: String::new(),
        }
    }

    pub fn connect(&mut self, rank: u32) -> io::Result<RankLink> {
        let (ours, socket) = UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        self.connections.push(Connection { rank, socket: Some(ours), unread: Vec::new(), is_at_barrier: false });
        let variables = [format!("PMI_RANK={rank}"), format!("PMI_SIZE={}", self.world_size)];
        Ok(RankLink { socket, variables: variables.map(String::into_bytes).into() })
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.connections.iter().flat_map(|connection| &connection.socket).map(AsFd::as_fd)
    }

    pub fn serve(&mut self) -> Vec<FromMpi> {
        let mut messages = Vec::new();
        for index in 0..self.connections.len() {
            for line in self.connections[index].read_lines() {
                if let Some(reply) = self.handle(index, &line, &mut messages) {
                    self.connections[index].write(&reply);
                }
            }
        }
        messages
    }

    /// Ends the barrier, with what every node has put.
    pub fn release(&mut self, data: &[u8]) {
        let data = String::from_utf8_lossy(data);
        self.values
            .extend(data.lines().filter_map(|line| line.split_once(' ')).map(|(key, it)| (key.into(), it.into())));
        for connection in &mut self.connections {
            connection.is_at_barrier = false;
            connection.write("cmd=barrier_out");
        }
    }

    fn handle(&mut self, index: usize, line: &str, messages: &mut Vec<FromMpi>) -> Option<String> {
        // A value is last in its line, and may hold spaces.
        let (head, value) = line.split_once(" value=").unwrap_or((line, ""));
        let field = |name: &str| head.split(' ').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
        let (rank, key) = (self.connections[index].rank, field("key").unwrap_or_default());
        Some(match field("cmd").or(field("mcmd"))? {
            "init" => {
                messages.push(FromMpi::Joined);
                let code = if field("pmi_version") == Some("1") { 0 } else { -1 };
                format!("cmd=response_to_init pmi_version=1 pmi_subversion=1 rc={code}")
            }
            "get_maxes" => {
                format!("cmd=maxes kvsname_max=256 keylen_max={MAX_KEY_BYTES} vallen_max={MAX_VALUE_BYTES} rc=0")
            }
            "get_appnum" => "cmd=appnum appnum=0 rc=0".into(),
            "get_universe_size" => format!("cmd=universe_size size={} rc=0", self.world_size),
            "get_my_kvsname" => "cmd=my_kvsname kvsname=peerq rc=0".into(),
            "put" if self.fresh.len() + line.len() > MAX_PUBLISHED_BYTES => {
                "cmd=put_result rc=-1 msg=too_much_data".into()
            }
            "put" => {
                self.fresh += &format!("{key} {value}\n");
                self.values.insert(key.into(), value.into());
                "cmd=put_result rc=0 msg=success".into()
            }
            "get" => match self.values.get(key) {
                Some(value) => format!("cmd=get_result rc=0 msg=success value={value}"),
                None => "cmd=get_result rc=-1 msg=key_not_found value=unknown".into(),
            },
            "barrier_in" => {
                let is_new = !mem::replace(&mut self.connections[index].is_at_barrier, true);
                if is_new && self.connections.iter().all(|connection| connection.is_at_barrier) {
                    let data = mem::take(&mut self.fresh).into_bytes().into();
                    messages.push(FromMpi::Entered { fence: Fence::Pmi, nodes: self.nodes, data });
                }
                return None;
            }
            "finalize" => {
                messages.push(FromMpi::Left(rank));
                "cmd=finalize_ack rc=0".into()
            }
            "abort" => {
                let code = field("exitcode").and_then(|code| code.parse().ok()).unwrap_or(1);
                messages.push(FromMpi::Aborted { rank, code });
                return None;
            }
            other => format!("cmd={}_result rc=-1 msg=not_supported", other.trim_end_matches("_name")),
        })
    }
}

impl Connection {
    fn read_lines(&mut self) -> Vec<String> {
        let Some(socket) = &self.socket else { return Vec::new() };
        let is_open = sys::read_into(socket, &mut self.unread, MAX_LINE_BYTES)
            .map_or_else(|it| sys::would_block(&it), |count| count > 0);
        let whole = self.unread.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1);
        let lines = String::from_utf8_lossy(&self.unread[..whole]).lines().map(Into::into).collect();
        self.unread.drain(..whole);
        if !is_open || self.unread.len() > MAX_LINE_BYTES {
            self.socket = None;
        }
        lines
    }

    /// A client waits for each reply, so there is room for it unless the client is broken.
    fn write(&mut self, line: &str) {
        self.socket.take_if(|socket| socket.write_all(format!("{line}\n").as_bytes()).is_err());
    }
}

/// Which ranks share a node: blocks of a first node, a count of nodes and the ranks of each, which repeat until every
/// rank has a node.
fn process_mapping(world: &World) -> String {
    let placed = world.nodes.iter().enumerate().flat_map(|(node, (_, ranks))| ranks.iter().map(move |&it| (it, node)));
    let mut placed: Vec<(u32, usize)> = placed.collect();
    placed.sort_unstable();
    let mut blocks: Vec<(usize, usize, usize)> = Vec::new();
    for run in placed.chunk_by(|one, next| one.1 == next.1) {
        match blocks.last_mut() {
            Some((first, count, each)) if *first + *count == run[0].1 && *each == run.len() => *count += 1,
            _ => blocks.push((run[0].1, 1, run.len())),
        }
    }
    if blocks.iter().all(|block| *block == blocks[0]) {
        blocks.truncate(1);
    }
    format!(
        "(vector{})",
        String::from_iter(blocks.iter().map(|(first, count, each)| format!(",({first},{count},{each})")))
    )
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn world(nodes: &[&[u32]]) -> World {
        World {
            name: String::new(),
            nodes: nodes.iter().map(|it| (String::new(), it.to_vec())).collect(),
            needs_pmix: false,
        }
    }

    #[test]
    fn the_mapping_says_which_ranks_share_a_node() {
        assert_eq!(process_mapping(&world(&[&[0, 1], &[2, 3], &[4]])), "(vector,(0,2,2),(2,1,1))");
        assert_eq!(process_mapping(&world(&[&[0, 2, 4], &[1, 3, 5]])), "(vector,(0,2,1))");
        assert_eq!(process_mapping(&world(&[&[1], &[0, 2]])), "(vector,(1,1,1),(0,2,1))");
    }

    proptest! {
        #[test]
        fn a_value_comes_back_whole_after_any_lines(
            noise in "((m?cmd=(put|get|init|abort|barrier_in|x)| key=| value=|[ =a-zé])*\n){0,6}",
            value in "[ -~]{0,40}",
        ) {
            let mut pmi = Pmi::new(&world(&[&[0]]));
            let mut socket = pmi.connect(0).unwrap().socket;
            socket.write_all(format!("{noise}cmd=put kvsname=peerq key=Key value={value}\n").as_bytes()).unwrap();
            (0..3).for_each(|_| drop(pmi.serve()));
            let reply = pmi.handle(0, "cmd=get kvsname=peerq key=Key", &mut Vec::new());
            prop_assert_eq!(reply, Some(format!("cmd=get_result rc=0 msg=success value={value}")));
        }
    }
}
