//! The file of `--multi-prog`, which gives each task its own command.

use std::{ffi::OsString, fs::File, io::Read, os::unix::ffi::OsStringExt};

use peerq_model::Result;
use peerq_supervisor::protocol::ByteBuf;

use crate::compat::common::{invalid, reject};

/// As in Slurm.
const MAX_FILE_BYTES: u64 = 60_000;

pub struct Programs {
    path: OsString,
    /// The tasks of each line, and their command.
    lines: Vec<(String, String)>,
    /// These go after every command's own arguments.
    more: Vec<OsString>,
}

impl Programs {
    /// `words` are the file's name, and then arguments.
    pub fn read(words: &[OsString]) -> Result<Self> {
        let Some((path, more)) = words.split_first() else { reject!("--multi-prog needs a file") };
        let lines = lines(&text_of(path)?).map_err(|error| error.within(path.display()))?;
        Ok(Self { path: path.clone(), lines, more: more.into() })
    }

    /// How many tasks it takes to reach the last one that the file names.
    pub fn least_tasks(&self) -> Option<u32> {
        let named = self.lines.iter().flat_map(|(list, _)| list.split([',', '-']));
        named.filter_map(|task| task.parse::<u32>().ok()?.checked_add(1)).max()
    }

    /// The command of each task.
    pub fn commands(&self, tasks: u32) -> Result<Vec<Vec<ByteBuf>>> {
        let commands = commands(&self.lines, tasks).map_err(|error| error.within(self.path.display()))?;
        let more = || self.more.iter().map(|word| word.clone().into_vec());
        let whole = |own: Vec<String>| own.into_iter().map(String::into_bytes).chain(more()).map(Into::into).collect();
        Ok(commands.into_iter().map(whole).collect())
    }
}

fn text_of(path: &OsString) -> Result<String> {
    let (mut text, name) = (String::new(), path.display());
    let read = File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_string(&mut text));
    if read.map_err(|error| invalid!("cannot read {name}: {error}"))? as u64 > MAX_FILE_BYTES {
        reject!("{name} has over {MAX_FILE_BYTES} bytes", remedy = "ranges of tasks, such as 1-100");
    }
    Ok(text.trim_start_matches('\u{feff}').into())
}

fn lines(text: &str) -> Result<Vec<(String, String)>> {
    let text = text.replace("\r\n", "\n").replace("\\\n", "");
    let split = |line: &str| {
        let (list, command) = line.split_once([' ', '\t']).ok_or(invalid!("{line:?} has no command"))?;
        Ok((list.into(), command.into()))
    };
    text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#')).map(split).collect()
}

fn commands(lines: &[(String, String)], tasks: u32) -> Result<Vec<Vec<String>>> {
    let mut commands: Vec<Option<Vec<String>>> = vec![None; tasks as usize];
    for (list, command) in lines {
        let named: Vec<u32> = match &**list {
            "*" => (0..tasks).filter(|task| commands[*task as usize].is_none()).collect(),
            _ => numbers(list, tasks).ok_or(invalid!("{list:?} is not a list of tasks from 0 to {}", tasks - 1))?,
        };
        for (offset, task) in named.into_iter().enumerate() {
            if commands[task as usize].replace(words(command, task, offset)).is_some() {
                reject!("task {task} has two commands");
            }
        }
    }
    let command =
        |(task, it): (usize, Option<_>)| it.ok_or(invalid!("task {task} has no command", remedy = "a last line for *"));
    commands.into_iter().enumerate().map(command).collect()
}

/// `1,4-6`. Slurm lets a range run past the last task.
fn numbers(list: &str, tasks: u32) -> Option<Vec<u32>> {
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        let (first, last): (u32, u32) = (first.parse().ok()?, last.parse().ok()?);
        (first <= last && first < tasks).then(|| first..=last.min(tasks - 1))
    };
    Some(
        list.split(',')
            .map(range)
            .collect::<Option<Vec<_>>>()?
            .into_iter()
            .flatten()
            .take(tasks as usize + 1)
            .collect(),
    )
}

/// Single quotes and backslashes keep text as it is. Elsewhere `%t` is the task, and `%o` its place in its line's list.
fn words(command: &str, task: u32, offset: usize) -> Vec<String> {
    let (mut words, mut word, mut is_quoted, mut letters) =
        (Vec::new(), None::<String>, false, command.chars().peekable());
    while let Some(letter) = letters.next() {
        if letter.is_whitespace() && !is_quoted {
            words.extend(word.take());
            continue;
        }
        let word = word.get_or_insert_default();
        match letter {
            '\'' => is_quoted = !is_quoted,
            '\\' if !is_quoted => word.extend(letters.next()),
            '%' if !is_quoted && letters.next_if_eq(&'t').is_some() => *word += &task.to_string(),
            '%' if !is_quoted && letters.next_if_eq(&'o').is_some() => *word += &offset.to_string(),
            _ => word.push(letter),
        }
    }
    words.extend(word);
    words
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_task_gets_one_command() {
        let parse = |text, tasks| commands(&lines(text)?, tasks);
        let commands = parse("# A comment\r\n3,1 echo %t:%o \\\r\n'a %t' ''\r\n*\thostname\r\n", 4).unwrap();
        let expected = ["hostname", "echo|1:1|a %t|", "hostname", "echo|3:0|a %t|"];
        assert_eq!(Vec::from_iter(commands.iter().map(|it| it.join("|"))), expected);
        let cause = |text| parse(text, 2).unwrap_err().cause;
        assert_eq!(["0 a", "0-9 a\n1 b"].map(cause), ["task 1 has no command", "task 1 has two commands"]);
        assert!(cause("2 a").contains("from 0 to 1"));
    }
}
