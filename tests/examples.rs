//! The manual's examples are run as they are written, each page on a cluster of its own.
//!
//! Lines that need `sudo`, a fixed port or a build are left to `tests/systemd`, `.ci/full` and the parser's own test.

use std::{fs, os::unix::fs::PermissionsExt, path::Path, process::Stdio};

use crate::support::{BINARY, Cluster, Outcome};

const PAGES: [&str; 14] = [
    "README.md",
    "docs/tutorial.md",
    "docs/using/jobs.md",
    "docs/using/interactive.md",
    "docs/using/files.md",
    "docs/using/everyday.md",
    "docs/using/scheduling.md",
    "docs/using/sizing.md",
    "docs/using/history.md",
    "docs/using/multi-node.md",
    "docs/using/preemption.md",
    "docs/using/gpus.md",
    "docs/using/migrating.md",
    "docs/using/troubleshooting.md",
];

/// `attach` and `forward` go on until they are ended. Each must last a second without printing an error.
const PRELUDE: &str = r#"
set -e
peerq() {
    case $1 in
    attach | forward) timeout -s KILL 1 peerq "$@" 2>said || [ $? = 137 ] && ! grep try: said ;;
    *) command peerq "$@" ;;
    esac
}
"#;

fn blocks<'a>(page: &'a str, language: &str) -> Vec<&'a str> {
    page.split("```").skip(1).step_by(2).filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n')).collect()
}

fn is_run_here(line: &&str) -> bool {
    !["sudo ", "cargo ", "peerq up ", "peerq doctor"].iter().any(|start| line.starts_with(start))
}

/// Four nodes of eight GPUs, and programs that do nothing under the names that the examples use.
fn lab() -> Cluster {
    let mut cluster = Cluster::empty();
    let config = cluster.write("node.toml", "[[gpu]]\ntype = \"a100\"\nmemory = \"40G\"\n".repeat(8));
    (1..=4).for_each(|number| cluster.add(&format!("gpu{number}"), &["--config", &config, "--cpus", "16"]));
    for dir in ["bin", "project", ".local/share/bash-completion/completions"] {
        fs::create_dir_all(cluster.work.join(dir)).unwrap();
    }
    std::os::unix::fs::symlink(BINARY, cluster.work.join("bin/peerq")).unwrap();
    for program in ["bin/python", "bin/torchrun", "bin/nvidia-smi"] {
        fs::set_permissions(cluster.write(program, "#!/bin/sh\n"), fs::Permissions::from_mode(0o755)).unwrap();
    }
    // A trial run must last long enough for advice.
    cluster.write("project/train.sh", "#!/bin/sh\necho trained >result\n[ \"$2\" != 100 ] || sleep 11\n");
    cluster
}

fn follow(name: &str) {
    let page = fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(name)).unwrap();
    let cluster = lab();
    cluster.write("project/rules.toml", blocks(&page, "toml").concat());
    let shell = |script: &str| {
        let mut bash = std::process::Command::new("bash");
        bash.args(["-c", script]).env_clear().current_dir(cluster.work.join("project")).stdin(Stdio::null());
        bash.env("PATH", format!("{}/bin:/usr/bin:/bin", cluster.work.display())).env("HOME", &cluster.work);
        bash.env("PEERQ_DIR", &cluster[0].dir).env("USER", "ada").env("PEERQ_SEND_DIR", &cluster.work);
        bash
    };
    // The job that examples call 11.
    let mut client = shell("exec peerq run --keep 30m -- sleep 1000").spawn().unwrap();
    crate::support::until("job 11", || cluster[0].run(&["exec", "11", "--", "true"]).code == Some(0));
    client.kill().and_then(|()| client.wait()).unwrap();

    let mut followed = 0;
    for block in blocks(&page, "sh") {
        let lines: Vec<&str> = block.lines().filter(is_run_here).collect();
        let script = if block.starts_with("#!") {
            cluster.write("project/example.sh", block);
            "peerq wait $(peerq submit --nodes 2 --gpus 8 example.sh)".into()
        } else {
            lines.join("\n")
        };
        let outcome = Outcome::of(&mut shell(&format!("{PRELUDE}{script}")));
        assert_eq!(outcome.code, Some(0), "{name}:\n{block}\n{outcome:?}");
        followed += lines.len();
    }
    assert!(followed > 0, "{name} has no example");
}

#[test]
fn the_first_pages_work_as_written() {
    PAGES[..PAGES.len() / 2].iter().copied().for_each(follow);
}

#[test]
fn the_other_pages_work_as_written() {
    PAGES[PAGES.len() / 2..].iter().copied().for_each(follow);
}
