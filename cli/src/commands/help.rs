//! The examples at the end of each command's help.

use clap::Command;

pub const OVERVIEW: &str = "\
Examples:
  peerq run -- echo hello                    run a command through the queue
  peerq submit --gpus a100:2 train.sh        queue a script, and print its id
  peerq logs -f 11                           follow its output, from any node
  peerq up                                   create a cluster on this machine
  peerq up --join TICKET                     join one, with a ticket from `peerq invite`

PEERQ_DIR names the node's state folder, for `up` and for every other command.";

/// For the commands that do not bring their own.
const EXAMPLES: &[(&str, &[&str])] = &[
    (
        "submit",
        &[
            "--gpus a100:2 --time 12h train.sh",
            "--array 1-100%10 -- sh -c 'python fit.py --seed $PEERQ_TASK_ID'",
            "--after-ok 11 --mail fail evaluate.sh",
            "--retries 2 download.sh",
            "--dry-run train.sh",
        ],
    ),
    ("run", &["--gpus 1 -- bash", "--cpus 8 --mem 32G -- make test"]),
    ("attach", &["11"]),
    ("exec", &["11 -- nvidia-smi"]),
    ("forward", &["11 8888"]),
    ("wait", &["11 21", "$(peerq submit train.sh) && echo done"]),
    ("logs", &["-f 11", "21_5"]),
    ("cancel", &["11 21", "31_5"]),
    ("signal", &["USR1 11"]),
    ("jobs", &["--user $USER", "--all --json", "--state failed,timeout --name 'sweep-*' --dir .", "21 --state failed"]),
    ("show", &["11", "21_5 --json", "11 --script"]),
    (
        "history",
        &[
            "--user $USER --since 1d",
            "21 --state failed",
            "--name 'sweep-*' --node gpu3 --dir .",
            "--since 2027-01-01 --until 2027-03-31 --limit 1000000 --csv",
        ],
    ),
    ("why", &["11"]),
    ("update", &["11 --time 24h", "21 --priority 10"]),
    ("audit", &["--since 7d", "--job 11", "--user ada --action 'set*' --json"]),
    ("drain", &["gpu3", "'gpu[01-08]' --wait", "--at 2027-01-05T08:00 --all"]),
    (
        "set",
        &[
            "partition short nodes='gpu[1-4]' max_time=4h",
            "user '*' max_gpus=16",
            "export > rules.toml",
            "file rules.toml --prune --dry-run",
        ],
    ),
    ("links", &["~/.local/peerq"]),
    ("completions", &["bash > ~/.local/share/bash-completion/completions/peerq", "fish | source"]),
    ("man", &["~/.local/share/man/man1"]),
];

pub fn with_examples(peerq: Command) -> Command {
    peerq.mut_subcommands(|command| match EXAMPLES.iter().find(|(name, _)| *name == command.get_name()) {
        Some((name, lines)) if command.get_after_help().is_none() => command.after_help(
            lines.iter().fold("Examples:".to_string(), |all, line| format!("{all}\n  peerq {name} {line}")),
        ),
        _ => command,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `tests/examples.rs` runs most of them, but none that needs `sudo` or a fixed port.
    #[test]
    fn every_command_in_the_manual_that_sets_up_a_node_is_accepted() {
        let root = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
        let pages = ignore::Walk::new(root.join("docs")).map(|entry| entry.unwrap().into_path());
        let pages = pages.filter(|path| path.extension().is_some_and(|it| it == "md")).chain([root.join("README.md")]);
        let manual: String = pages.map(|path| std::fs::read_to_string(path).unwrap()).collect();
        let sets_up = |line: &&str| ["sudo peerq ", "sudo ./peerq ", "peerq up"].iter().any(|it| line.starts_with(it));
        let lines: Vec<&str> = manual.lines().filter(sets_up).filter_map(|line| line.split('#').next()).collect();
        assert!(lines.len() > 10, "{lines:?}");
        for line in lines {
            let words = line.split_whitespace().skip_while(|word| *word == "sudo");
            crate::commands::parser().try_get_matches_from(words).unwrap_or_else(|error| panic!("{line}: {error}"));
        }
    }

    #[test]
    fn every_example_without_shell_syntax_is_accepted() {
        for (command, lines) in EXAMPLES {
            for line in lines.iter().filter(|line| !line.contains(['(', '>', '|'])) {
                let words = ["peerq", command].into_iter().chain(line.split(' ').map(|word| word.trim_matches('\'')));
                crate::commands::parser()
                    .try_get_matches_from(words)
                    .unwrap_or_else(|error| panic!("{command} {line}: {error}"));
            }
        }
    }
}
