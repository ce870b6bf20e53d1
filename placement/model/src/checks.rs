//! Whether a request is within the limits, whatever the cluster is like.

use serde_bytes::ByteBuf;

use crate::{After, Command, Error, MemRate, OnLost, Payload, Request, Unmet, limits};

impl Request {
    pub fn check(&self) -> Result<(), Error> {
        let needs = &self.class.needs;
        let is_path = |path: &ByteBuf| (1..=limits::PATH_BYTES).contains(&path.len()) && !path.contains(&0);
        let is_size = |mib: u64| (1..=limits::MEMORY_MIB).contains(&mib);
        let are_names = |names: &[String], most: usize| {
            names.len() <= most && names.iter().all(|name| (1..=limits::NODE_NAME_BYTES).contains(&name.len()))
        };
        require(self.name.len() <= limits::NAME_BYTES && !self.name.contains('\0'), || {
            format!("a job's name takes at most {} bytes, and no NUL; shorten it", limits::NAME_BYTES)
        })?;
        let mut paths = [&self.output, &self.error, &self.input, &self.submit_dir].into_iter().flatten();
        require(is_path(&self.workdir) && self.workdir.starts_with(b"/") && paths.all(is_path), || {
            format!("the working folder, --output, --error and --input take paths of 1 to {} bytes", limits::PATH_BYTES)
        })?;
        require(self.comment.as_ref().is_none_or(|text| text.len() <= limits::COMMENT_BYTES), || {
            format!("a comment takes at most {} bytes; shorten it", limits::COMMENT_BYTES)
        })?;
        let counts = [self.layout.ranks_per_node, Some(self.layout.rank_count(self.class.nodes.max(1)))];
        require(counts.iter().flatten().all(|count| (1..=limits::RANKS).contains(count)), || {
            format!("a job has 1 to {} ranks", limits::RANKS)
        })?;
        match needs.mem_rate {
            Some(MemRate::PerGpu(_)) if needs.gpus.is_none() => Err("--mem-per-gpu needs a GPU; ask for one"),
            Some(MemRate::PerCpu(mib) | MemRate::PerGpu(mib)) if !is_size(mib) => {
                Err("--mem-per-cpu and --mem-per-gpu run from 1M to 1024T")
            }
            _ => Ok(()),
        }
        .map_err(Error::invalid)?;
        require(limits::PRIORITY.contains(&self.class.priority), || "--priority runs from -1000 to 1000".into())?;
        require(needs.cpus.is_none_or(|cpus| (1..=limits::CPUS).contains(&cpus)), || {
            format!("--cpus runs from 1 to {}", limits::CPUS)
        })?;
        require(needs.mem_mib.is_none_or(is_size) && needs.tmp_mib <= limits::MEMORY_MIB, || {
            "--mem and --tmp run from 1M to 1024T".into()
        })?;
        require(
            are_names(&needs.on, limits::ALLOWED_NODES) && are_names(&needs.not_on, limits::ALLOWED_NODES),
            || {
                let (names, bytes) = (limits::ALLOWED_NODES, limits::NODE_NAME_BYTES);
                format!("--on takes at most {names} names of 1 to {bytes} bytes, and so does --not-on")
            },
        )?;
        if let Some(gpus) = &needs.gpus {
            require((1..=limits::GPUS).contains(&gpus.count) && are_names(&gpus.kinds, limits::GPU_KINDS), || {
                format!("--gpus takes 1 to {} GPUs, of at most {} short type names", limits::GPUS, limits::GPU_KINDS)
            })?;
            require(gpus.share_mib.is_none_or(is_size), || "--gpu-share runs from 1M to 1024T".into())?;
        }
        require(self.class.time_limit.is_none_or(|limit| limits::TIME_LIMIT.contains(&limit)), || {
            "--time runs from 1 second to 3650 days; leave it out for no limit".into()
        })?;
        require(self.lease.is_none_or(|lease| limits::LEASE.contains(&lease)), || {
            "--lease runs from 2s to 24h".into()
        })?;
        require((1..=limits::GANG_NODES).contains(&self.class.nodes), || {
            format!("--nodes runs from 1 to {}", limits::GANG_NODES)
        })?;
        require(!self.class.is_gang() || self.on_lost != Some(OnLost::Race), || {
            "a job on several nodes cannot race; use --on-lost retry or wait".into()
        })?;
        let groups = [&self.class.payer.account, &self.class.partition, &self.class.qos];
        require(groups.into_iter().all(|name| are_names(name.as_slice(), 1)), || {
            format!("an account, partition or QOS has a name of 1 to {} bytes", limits::NODE_NAME_BYTES)
        })?;
        require(
            are_names(&needs.features.concat(), limits::FEATURES) && needs.features.len() <= limits::FEATURES,
            || format!("--constraint takes at most {} short names, joined by & and |", limits::FEATURES),
        )?;
        if let Some(set) = &self.class.node_set {
            let features: Vec<String> = set.counts.iter().flat_map(|(lists, _)| lists.concat()).collect();
            let lists = set.counts.iter().map(|(lists, _)| lists.len().max(1)).sum::<usize>();
            require(are_names(&features, limits::FEATURES) && lists <= limits::FEATURES, || {
                format!("--constraint counts at most {} features", limits::FEATURES)
            })?;
            let counted = set.counts.iter().map(|(_, count)| *count).fold(0, u32::saturating_add);
            let nodes = self.class.nodes;
            require(are_names(&set.including, nodes as usize) && counted <= nodes, || {
                format!("the job names or counts more nodes than its {nodes}; ask for more with --nodes")
            })?;
        }
        require(self.alternatives.len() < limits::ALTERNATIVES, || {
            format!("a job can name at most {} partitions", limits::ALTERNATIVES)
        })?;
        require(self.grace.is_none_or(|grace| grace <= limits::GRACE), || "--grace runs from 0s to 1h".into())?;
        require(
            self.name_in_files.as_ref().is_none_or(|it| it.len() <= limits::NAME_BYTES && !it.contains('\0')),
            || format!("a job's name takes at most {} bytes, and no NUL", limits::NAME_BYTES),
        )?;
        let has_list = self.singleton || self.after.iter().any(|dependency| dependency.after == After::EachOk);
        require(!(self.needs_one_dependency && has_list), || {
            "neither a singleton nor a dependency task by task can be one of several alternatives".into()
        })?;
        require(are_names(&Vec::from_iter(needs.capabilities.clone()), limits::CAPABILITIES), || {
            format!("a job can need at most {} capabilities of a release", limits::CAPABILITIES)
        })?;
        require(self.after.len() <= limits::DEPENDENCIES, || {
            format!("a job can depend on at most {} others; depend on an array instead", limits::DEPENDENCIES)
        })?;
        require(!self.requeue || !(self.no_requeue || self.attached), || {
            "--requeue goes with neither --no-requeue nor `peerq run`".into()
        })?;
        require(self.retries <= limits::RETRIES, || format!("--retries runs from 0 to {}", limits::RETRIES))?;
        require(self.retries == 0 || !(self.no_requeue || self.attached), || {
            "--retries goes with neither --no-requeue nor `peerq run`".into()
        })?;
        let is_short = |it: &Unmet| it.places.len() <= limits::ARRAY_SPANS && it.reason.len() <= limits::COMMENT_BYTES;
        require(self.unmet.as_ref().is_none_or(is_short), || {
            format!("the array that it follows has over {} ranges of tasks that did not complete", limits::ARRAY_SPANS)
        })?;
        require(self.warning.is_none_or(|warning| limits::SIGNALS.contains(&warning.signal)), || {
            "--signal takes a signal's name, or a number from 1 to 64".into()
        })?;
        require(self.keep.is_none_or(|keep| limits::KEEP.contains(&keep)), || {
            "--keep takes a time from 1s to 24h; for longer work, use `peerq submit`".into()
        })?;
        let Some(array) = &self.array else { return Ok(()) };
        require(!self.attached, || "an array cannot be attached to one terminal; use `peerq submit`".into())?;
        require(array.is_ordered() && (1..=limits::ARRAY_SPANS).contains(&array.spans.len()), || {
            format!("--array takes 1 to {} rising ranges that do not overlap", limits::ARRAY_SPANS)
        })?;
        require(array.max_running != Some(0), || "--array's %N must be at least 1".into())?;
        require(array.count() <= limits::ARRAY_TASKS, || {
            format!("this array has {} tasks, and the limit is {}; split it", array.count(), limits::ARRAY_TASKS)
        })
    }
}

impl Payload {
    /// The length of each argument and variable, as the kernel counts them.
    fn word_lengths(&self) -> impl Iterator<Item = usize> {
        let variables = self.inherited.environment.variables().map(|(name, value)| name.len() + 1 + value.len());
        self.command.words().iter().map(|argument| argument.len()).chain(variables)
    }

    fn word_bytes(&self) -> usize {
        self.word_lengths().map(|length| length + 1 + size_of::<usize>()).sum()
    }

    pub fn check(&self) -> Result<(), Error> {
        let script = self.command.script().map_or(0, <[u8]>::len);
        let is_empty = match &self.command {
            Command::Script { body, .. } => body.trim_ascii().is_empty(),
            Command::Program(words) => words.first().is_none_or(|program| program.is_empty()),
            Command::Nothing => false,
        };
        require(!is_empty, || "there is nothing to run; give a script that has a command, or `-- COMMAND`".into())?;
        require(script <= limits::SCRIPT_BYTES, || {
            format!("the script has {script} bytes, and the limit is 4 MiB; keep its data in a file of its own")
        })?;
        require(self.bundle.is_none_or(|bundle| bundle.bytes <= limits::BUNDLE_STORED_BYTES), || {
            "the files to send are over the limit of 10 GiB; leave data out with .gitignore".into()
        })?;
        require(self.script_path.as_ref().is_none_or(|path| path.len() <= limits::PATH_BYTES), || {
            format!("the script's path has over {} bytes; move it to a shorter one", limits::PATH_BYTES)
        })?;
        let fits = self.word_bytes() <= limits::ARGUMENT_BYTES;
        require(fits && self.word_lengths().all(|length| length <= limits::ONE_ARGUMENT_BYTES), || {
            "the arguments and environment are over the limit of 1 MiB in all and 128 KiB each; \
             unset large variables, or pass the data in a file"
                .into()
        })?;
        let login_path = self.inherited.login_path.as_ref().map_or(&[][..], |path| path);
        require(self.inherited.limits.len() <= 16 && login_path.len() <= limits::ONE_ARGUMENT_BYTES, || {
            "the job inherits too many limits, or too long a PATH".into()
        })?;
        let has_no_nul =
            self.inherited.environment.is_sound() && self.command.words().iter().all(|word| !word.contains(&0));
        require(has_no_nul, || "an argument or variable holds a NUL byte".into())
    }
}

fn require(holds: bool, problem: impl FnOnce() -> String) -> Result<(), Error> {
    if holds { Ok(()) } else { Err(Error::invalid(problem())) }
}
