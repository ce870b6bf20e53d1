//! Rewords the node's advice, which names Peerq's options, for a command that has other ones.

use peerq_api::units::parse_duration;

#[derive(Clone, Copy, PartialEq)]
pub enum OptionsOf {
    Slurm,
    Pbs,
    Lsf,
    Scontrol,
}

/// One of Peerq's options, and what each of those calls it. One that ends in `=` or `:` is joined to its value.
const OPTIONS: [(&str, [&str; 4]); 13] = [
    ("--account", ["--account", "-A", "-P", "Account="]),
    ("--array", ["--array", "-J", "-J", "ArrayTaskThrottle="]),
    ("--constraint", ["--constraint", "-l", "-R", "Features="]),
    ("--cpus", ["--cpus-per-task", "-l ncpus=", "-n", "MinCPUsNode="]),
    ("--exclusive", ["--exclusive", "-l place=excl", "-x", "--exclusive"]),
    ("--gpus", ["--gpus", "-l ngpus=", "-gpu num=", "Gres=gpu:"]),
    ("--mem", ["--mem", "-l mem=", "-M", "MinMemoryNode="]),
    ("--nodes", ["--nodes", "-l select=", "-nnodes", "NumNodes="]),
    ("--not-on", ["--exclude", "-l host=", "-m", "ExcNodeList="]),
    ("--on", ["--nodelist", "-l host=", "-m", "ReqNodeList="]),
    ("--partition", ["--partition", "-q", "-q", "Partition="]),
    ("--time", ["--time", "-l walltime=", "-W", "TimeLimit="]),
    ("--tmp", ["--tmp", "-l file=", "-R rusage[tmp]", "MinTmpDiskNode="]),
];

/// What stands between backticks is a whole command, and stays.
pub fn reword(text: &str, dialect: OptionsOf) -> String {
    let parts = text
        .split('`')
        .enumerate()
        .map(|(at, part)| if at % 2 == 0 { reword_options(part, dialect) } else { part.into() });
    parts.collect::<Vec<_>>().join("`")
}

fn reword_options(text: &str, dialect: OptionsOf) -> String {
    let (mut said, mut rest) = (String::new(), text);
    while let Some(start) = rest.find("--") {
        let end =
            rest[start..].find(|it: char| it != '-' && !it.is_ascii_lowercase()).map_or(rest.len(), |it| start + it);
        let (option, after) = (&rest[start..end], &rest[end..]);
        let own = OPTIONS
            .iter()
            .find(|(native, _)| *native == option && !after.starts_with('='))
            .map_or(option, |it| it.1[dialect as usize]);
        let value = after
            .strip_prefix(' ')
            .and_then(|it| it.split([' ', ',', '\n']).next())
            .filter(|it| it.starts_with(|it: char| it.is_ascii_digit()));
        said += &rest[..start];
        rest = &after[value.map_or(0, |value| value.len() + 1)..];
        said += &match value.map(|value| (value, parse_duration(value).ok().filter(|_| option == "--time"))) {
            None => own.trim_end_matches(['=', ':']).into(),
            Some((value, time)) => {
                let value = time.map_or(value.into(), |time| clock_time(time.as_secs(), dialect));
                format!("{own}{}{value}", if own.ends_with(['=', ':']) { "" } else { " " })
            }
        };
    }
    said + rest
}

/// LSF has no seconds.
fn clock_time(seconds: u64, dialect: OptionsOf) -> String {
    let (hours, minutes) = (seconds / 3600, seconds / 60 % 60);
    if dialect == OptionsOf::Lsf {
        format!("{hours}:{minutes:02}")
    } else {
        format!("{hours}:{minutes:02}:{:02}", seconds % 60)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn options_and_times_are_the_commands_own_and_whole_commands_stay() {
        let text = "a smaller --cpus, --time 2h or less, --mem-per-gpu, or `peerq update 11 --time 2h`";
        let rest = "or less, --mem-per-gpu, or `peerq update 11 --time 2h`";
        let starts = ["--cpus-per-task, --time 2:00:00", "-l ncpus, -l walltime=2:00:00", "-n, -W 2:00"];
        assert_eq!(
            [OptionsOf::Slurm, OptionsOf::Pbs, OptionsOf::Lsf].map(|it| reword(text, it)),
            starts.map(|start| format!("a smaller {start} {rest}"))
        );
    }
}
