//! The names of a task's files, from patterns as Slurm spells them.

use crate::{Dialect, JobInfo};

/// Slurm pads to no more than this.
const WIDEST_NUMBER: usize = 10;

impl JobInfo {
    fn output_pattern(&self) -> Option<&[u8]> {
        match (&self.request.output, &self.request.array) {
            (Some(pattern), _) => Some(pattern),
            (None, _) if self.request.attached => None,
            (None, Some(_)) => Some(b"slurm-%A_%a.out"),
            (None, None) => Some(b"slurm-%j.out"),
        }
    }

    /// An absolute path, or `None` if the output goes only to an attached client.
    pub fn output_path(&self, task: Option<u32>, node: &str) -> Option<Vec<u8>> {
        Some(self.path_of(self.output_pattern()?, task, node))
    }

    /// `None` if stderr goes with the output.
    pub fn error_path(&self, task: Option<u32>, node: &str) -> Option<Vec<u8>> {
        let path = self.path_of(self.request.error.as_ref()?, task, node);
        Some(path).filter(|path| Some(path) != self.output_path(task, node).as_ref())
    }

    /// Whether the output file's name is a default, which the user never said may be overwritten.
    pub fn has_default_output(&self) -> bool {
        self.request.output.as_ref().is_none_or(|pattern| self.is_default_name(pattern))
    }

    pub fn has_default_error(&self) -> bool {
        self.request.error.as_ref().is_some_and(|pattern| self.is_default_name(pattern))
    }

    /// `qsub` and `bsub` write out their defaults, in a folder that the user may have chosen.
    fn is_default_name(&self, pattern: &[u8]) -> bool {
        let name = pattern.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
        match self.request.dialect {
            Dialect::Native | Dialect::Slurm => false,
            Dialect::Pbs => matches!(name.split_at_checked(6), Some((b"%x.o%A" | b"%x.e%A", b"" | b".%a" | b"-%a"))),
            Dialect::Lsf => matches!(name, b"lsf-%j.out" | b"%j.out" | b"%j.err"),
        }
    }

    pub fn input_path(&self, task: Option<u32>, node: &str) -> Option<Vec<u8>> {
        Some(self.path_of(self.request.input.as_ref()?, task, node))
    }

    fn path_of(&self, pattern: &[u8], task: Option<u32>, node: &str) -> Vec<u8> {
        let mut path = Vec::new();
        if !pattern.starts_with(b"/") {
            path.extend(self.request.workdir.strip_suffix(b"/").unwrap_or(&self.request.workdir));
            path.push(b'/');
        }
        let mut rest = pattern;
        while let Some((&byte, after)) = rest.split_first() {
            let digits = after.iter().take_while(|byte| byte.is_ascii_digit()).count();
            let width = str::from_utf8(&after[..digits]).ok().and_then(|digits| digits.parse().ok()).unwrap_or(0);
            let letter = after.get(digits).filter(|_| byte == b'%');
            match letter.and_then(|&letter| self.expand(letter, WIDEST_NUMBER.min(width), task, node)) {
                Some(text) => {
                    path.extend(text.bytes());
                    rest = &after[digits + 1..];
                }
                None => {
                    path.push(byte);
                    rest = after;
                }
            }
        }
        path
    }

    /// Whether several tasks write one file, which none of them may then truncate.
    pub fn tasks_share_output(&self) -> bool {
        self.task_count() > 1 && self.output_path(Some(0), "") == self.output_path(Some(1), "")
    }

    pub fn tasks_share_error(&self) -> bool {
        self.task_count() > 1 && self.error_path(Some(0), "") == self.error_path(Some(1), "")
    }

    fn expand(&self, letter: u8, width: usize, task: Option<u32>, node: &str) -> Option<String> {
        let number = self.number.0;
        Some(match (letter, task) {
            (b'%', _) => "%".into(),
            // In Slurm each task has an id of its own, and people rely on that to keep the files apart.
            (b'j' | b'J', Some(task)) => match self.number.task_id(task).filter(|_| self.request.has_task_ids) {
                Some(id) => id.to_string(),
                None => format!("{number:0width$}_{task}"),
            },
            (b'j' | b'J' | b'A', _) => format!("{number:0width$}"),
            (b'a', _) => format!("{:0width$}", task.unwrap_or(0)),
            (b'b', _) => format!("{:0width$}", task.unwrap_or(0) % 10),
            // The script is rank 0 on node 0.
            (b't' | b'n', _) => format!("{:0width$}", 0),
            (b's', _) => "batch".into(),
            (b'x', _) => one_component(self.request.name_in_files.as_ref().unwrap_or(&self.request.name)),
            (b'u', _) => one_component(&self.user.name),
            (b'N', _) => one_component(node),
            _ => return None,
        })
    }
}

/// A name must not steer the file into another folder.
fn one_component(text: &str) -> String {
    if matches!(text, "" | "." | "..") {
        return "_".repeat(text.len().max(1));
    }
    text.replace(|letter: char| letter == '/' || letter.is_control(), "_")
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use peerq_gossip::{NodeId, WallTime};

    use crate::*;

    fn check(pattern: Option<&str>, name: &str, task: Option<u32>, expected: &str) {
        let array = task.map(|_| Array { spans: vec![Span { first: 1, last: 9, step: 1 }], max_running: None });
        let mut info = JobInfo {
            number: JobNumber(11),
            origin: NodeId(1),
            user: User { name: "ada".into(), uid: 1000 },
            submitted: WallTime(11),
            lease: Duration::from_secs(5),
            on_lost: OnLost::Retry,
            request: Request { array, workdir: b"/home/ada".to_vec().into(), ..Request::default() },
            unknown: Default::default(),
        };
        info.request.output = pattern.map(|pattern| pattern.as_bytes().to_vec().into());
        info.request.name = name.into();
        assert_eq!(String::from_utf8(info.output_path(task, "gpu1").unwrap()).unwrap(), expected);
    }

    #[test]
    fn the_default_names_are_slurms() {
        check(None, "", None, "/home/ada/slurm-11.out");
        check(None, "", Some(3), "/home/ada/slurm-11_3.out");
    }

    #[test]
    fn patterns_expand() {
        check(Some("/logs/%x-%A-%3a-%u-%N"), "train", Some(7), "/logs/train-11-007-ada-gpu1");
        check(Some("%j"), "", Some(7), "/home/ada/11_7");
        check(Some("100%%-%q-%9"), "", None, "/home/ada/100%-%q-%9");
    }

    #[test]
    fn a_name_stays_in_its_folder() {
        check(Some("%x.out"), "../a\n%j", None, "/home/ada/.._a_%j.out");
        check(Some("%x/out"), "..", None, "/home/ada/__/out");
    }
}
