//! What makes the commands pleasant: a next step, help, colour, progress, and the live view.

use std::process::{Command, Stdio};

use nix::sys::signal::Signal;

use crate::support::{AWAIT_GO, BINARY, Cluster, Node, Outcome, Terminal, signal};

/// Through `env`, since the terminal calls itself dumb.
fn on_terminal(node: &Node, words: &str) -> Terminal {
    let mut command = node.program("env");
    command.args(["-u", "NO_COLOR", "TERM=xterm"]).args(words.replace("peerq", BINARY).split(' '));
    Terminal::run(command)
}

#[test]
fn the_bare_command_shows_how_things_stand_and_a_next_step() {
    let cluster = Cluster::of(1);
    let (node, shown) = (&cluster[0], || cluster[0].run(&[]).ok());
    assert!(shown().contains("1 up") && shown().contains("Next: `peerq submit SCRIPT`"), "{}", shown());
    node.submit(&["--hold", "--name", "first"], "true");
    assert!(shown().contains("first") && shown().contains("Next: `peerq why 11`"), "{}", shown());
    node.stop();
    assert!(shown().starts_with("No node is running here."), "{}", shown());
}

#[test]
fn help_has_examples_completions_man_pages_and_guesses() {
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    assert!(node.run(&["submit", "--help"]).ok().contains("Examples:\n  peerq submit --gpus"));
    cluster.write("completions", node.run(&["completions", "bash"]).ok());
    let complete = "source completions; COMP_WORDS=(peerq submit --after-n); COMP_CWORD=2; \
                    _peerq peerq --after-n submit; echo $COMPREPLY";
    assert_eq!(Outcome::of(node.program("bash").args(["-c", complete])).ok(), "--after-not-ok\n");
    node.run(&["man", "man1"]).ok();
    assert!(
        cluster.read("man1/peerq-submit.1").contains(r"\-\-after\-ok") && cluster.read("man1/peerq.1").contains(".TH")
    );
    node.run(&["sumbit"]).refused("'submit'");
    node.run(&["submit", "--gups", "1", "x"]).refused("'--gpus'");
    node.shell("sbatch --partiton=gpu --wrap true").refused("did you mean --partition?");
}

#[test]
fn a_closed_pipe_is_no_news() {
    let cluster = Cluster::of(1);
    cluster[0].finished(&cluster[0].submit(&[], "echo output"));
    for words in ["peerq", "peerq jobs --all", "peerq logs 11", "peerq completions zsh", "peerq top", "squeue", "sinfo"]
    {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut command: Command = cluster[0].program("env");
        command.args(words.replace("peerq", BINARY).split(' ')).stdout(writer).stderr(Stdio::piped());
        let outcome = Outcome::of_child(command.spawn().unwrap());
        assert_eq!((outcome.code, &*outcome.err), (Some(141), ""), "{words}");
    }
}

#[test]
fn colour_is_only_for_a_terminal_that_wants_it() {
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    on_terminal(node, "peerq nodes").see("\x1b[32mup\x1b[0m");
    assert!(!on_terminal(node, "NO_COLOR=1 peerq nodes").see("4/4").contains('\x1b'));
    assert!(!Outcome::of(node.command(&["nodes"]).env("TERM", "xterm")).ok().contains('\x1b'));
}

#[test]
fn wait_shows_an_arrays_progress_only_on_a_terminal() {
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    node.submit(&["--array", "1-4"], &format!("[ $PEERQ_TASK_ID = 4 ] || exit $((PEERQ_TASK_ID / 3)); {AWAIT_GO}"));
    let piped = node.command(&["wait", "11"]).stderr(Stdio::piped()).spawn().unwrap();
    let mut terminal = on_terminal(node, "peerq wait 11");
    terminal.see("██████████████████░░░░░░ 3/4, 1 running, 1 not completed");
    cluster.write("go", "");
    terminal.see("\x1b[2Kpeerq: job 11 ended as failed");
    assert_eq!(terminal.exit_code(), Some(1));
    assert!(Outcome::of_child(piped).err.starts_with("peerq: job 11 ended as failed"));
}

#[test]
fn top_follows_the_queue_and_a_jobs_output_and_puts_the_terminal_back() {
    let mut cluster = Cluster::empty();
    let config = cluster.write("node.toml", "[[gpu]]\ntype = \"a100\"\nmemory = \"40G\"\n".repeat(2));
    cluster.add("a", &["--config", &config]);
    let node = &cluster[0];
    let mut top = on_terminal(node, "NO_COLOR=1 peerq top").await_raw();
    top.see("No job is queued");
    node.submit(&["--gpus", "1", "--name", "x\x1b[31m"], AWAIT_GO);
    node.submit(&["--name", "talker"], &format!("printf 'old\\rsaid \\033[5m\\n'; {AWAIT_GO}"));
    top.see("1/2 GPUs free   1/4 cores free   2 jobs running");
    top.see(r"▶ 11  x\u{1b}[31m");
    top.press("\x1b[B\r");
    top.see("▶ 21");
    top.see("Output of job 21");
    assert!(!top.see(r"said \u{1b}[5m").contains("old"));
    assert!(node.run(&["top"]).ok().contains("  ##"));
    top.resize(3, 10);
    top.see("↑↓ choose \x1b");
    top.resize(30, 100);
    top.press("m");
    top.see("(only yours)");
    node.kill();
    top.see("no node is running");
    top.press("q");
    assert_eq!((top.exit_code(), top.is_raw()), (Some(0), false));

    node.start();
    let mut top = on_terminal(node, "peerq top").await_raw();
    signal(top.child.id(), Signal::SIGTERM);
    top.see("\x1b[?1049l");
    assert_eq!((top.exit_code(), top.is_raw()), (Some(0), false));
}
