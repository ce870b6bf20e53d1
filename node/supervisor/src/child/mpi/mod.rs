//! Tells the MPI programs of a step about each other. It runs in a step runner, as the job's user.
//!
//! MPICH and Intel MPI speak PMI-1, and Open MPI speaks PMIx. Each runs as separate copies if it finds only the other's.

mod library;
mod pmi;
mod pmix;

use std::{collections::BTreeMap, io, os::fd::BorrowedFd};

use peerq_model::Error;

pub use self::pmi::RankLink;
use self::{pmi::Pmi, pmix::Pmix};
use crate::{
    protocol::Launch,
    step::{Fence, FromMpi, MAX_PUBLISHED_BYTES, Ranks, ToMpi, World},
};

pub struct Mpi {
    pmi: Pmi,
    pmix: Option<Pmix>,
    /// The nodes' data so far, of the fences whose last piece has yet to come.
    gathered: BTreeMap<Fence, Vec<u8>>,
    has_joined: bool,
}

impl Mpi {
    /// Also returns a remark, if an Open MPI program is likely to miss PMIx.
    pub fn start(world: World, ranks: &Ranks, command: &Launch) -> Result<(Self, Option<String>), Error> {
        let mut all: Vec<u32> = world.nodes.iter().flat_map(|(_, ranks)| ranks).copied().collect();
        all.sort_unstable();
        let own = world.nodes.get(ranks.node_rank as usize).map(|(_, own)| own.iter().copied());
        if !all.into_iter().eq(0..ranks.world_size)
            || !own.is_some_and(|it| it.eq(ranks.each.iter().map(|it| it.number)))
        {
            return Err(Error::invalid("the step's ranks are not those that MPI would be told of"));
        }
        let pmi = Pmi::new(&world);
        let started = library::load(command).and_then(|library| Pmix::start(library, &world, ranks.node_rank, command));
        let (pmix, remark) = match started.map_err(|error| error.remedy("install libpmix, which comes with Open MPI")) {
            Ok(pmix) => (Some(pmix), None),
            Err(error) if world.needs_pmix => return Err(error),
            Err(error) => {
                let error = error.within("without PMIx, an Open MPI program runs as separate copies or fails");
                (None, library::may_need_pmix(command).then(|| error.to_string()))
            }
        };
        Ok((Self { pmi, pmix, gathered: BTreeMap::new(), has_joined: false }, remark))
    }

    pub fn connect(&mut self, rank: u32) -> io::Result<RankLink> {
        let mut link = self.pmi.connect(rank)?;
        link.variables.extend(self.pmix.as_ref().map(|pmix| pmix.variables(rank)).transpose()?.into_iter().flatten());
        Ok(link)
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.pmi.descriptors().chain(self.pmix.as_ref().map(Pmix::descriptor))
    }

    /// Answers what it can by itself, and returns what is for the client.
    pub fn serve(&mut self) -> Result<Vec<FromMpi>, Error> {
        let mut messages = self.pmi.serve();
        messages.extend(self.pmix.iter_mut().flat_map(Pmix::serve));
        let mut for_client = Vec::new();
        for message in messages {
            match message {
                FromMpi::Entered { data, .. } | FromMpi::Answer { data: Some(data), .. }
                    if data.len() > MAX_PUBLISHED_BYTES =>
                {
                    let most = MAX_PUBLISHED_BYTES >> 20;
                    return Err(
                        Error::invalid(format!("its MPI ranks have published over {most} MiB")).remedy("mpirun")
                    );
                }
                FromMpi::Entered { fence, nodes: 1, data } => self.take(ToMpi::Gathered { fence, data, is_last: true }),
                FromMpi::Joined if std::mem::replace(&mut self.has_joined, true) => {}
                message => for_client.push(message),
            }
        }
        Ok(for_client)
    }

    pub fn take(&mut self, message: ToMpi) {
        match (message, &mut self.pmix) {
            (ToMpi::Gathered { fence, data, is_last }, pmix) => {
                self.gathered.entry(fence.clone()).or_default().extend(data);
                match (is_last.then(|| self.gathered.remove_entry(&fence)).flatten(), pmix) {
                    (Some((Fence::Pmi, data)), _) => self.pmi.release(&data),
                    (Some((Fence::Pmix(ranks), data)), Some(pmix)) => pmix.release(&ranks, data),
                    _ => {}
                }
            }
            (ToMpi::Ask { id, node_rank, rank }, Some(pmix)) => pmix.look_up(id, node_rank, rank),
            (ToMpi::Answer { id, data }, Some(pmix)) => pmix.answer(id, data.map(|data| data.into_vec())),
            (_, None) => {}
        }
    }
}
