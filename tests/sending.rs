//! `--send` and `peerq fetch`.

use std::{
    collections::BTreeMap,
    fs,
    io::Read,
    os::unix::fs::{PermissionsExt, symlink},
    path::PathBuf,
    process::Stdio,
};

use nix::unistd::geteuid;

use crate::support::{Cluster, NOBODY, Node, Outcome, has_root, until};

/// A folder of code, and an empty one for the runners.
fn project(cluster: &Cluster) -> PathBuf {
    ["project/src", "project/.git", "runners"]
        .iter()
        .for_each(|dir| fs::create_dir_all(cluster.work.join(dir)).unwrap());
    fs::set_permissions(cluster.work.join("runners"), fs::Permissions::from_mode(0o1777)).unwrap();
    let files = [
        (".gitignore", "\u{feff}*.data\r\n"),
        (".git/HEAD", ""),
        ("big.data", ""),
        (".env", "A=1\n"),
        ("notes", "old\n"),
    ];
    files.iter().for_each(|(name, text)| _ = cluster.write(&format!("project/{name}"), text));
    // A repository of dotfiles around it has this.
    cluster.write(".gitignore", "*\n");
    let tool = cluster.write("project/src/a tool", "#!/bin/sh\necho ran\n");
    fs::set_permissions(cluster.work.join(tool), fs::Permissions::from_mode(0o755)).unwrap();
    symlink("src/a tool", cluster.work.join("project/tool")).unwrap();
    cluster.work.join("project")
}

fn in_project(node: &Node, uid: Option<u32>, arguments: &[&str]) -> Outcome {
    let (work, mut command) = (node.dir.with_file_name("work"), node.command_as(uid, arguments));
    Outcome::of(command.current_dir(work.join("project")).env("PEERQ_SEND_DIR", work.join("runners")))
}

fn submit(node: &Node, options: &[&str], shell: &str) -> String {
    in_project(node, None, &[&["submit", "--send", "."], options, &["--", "sh", "-c", shell]].concat())
        .ok()
        .trim()
        .into()
}

fn names(folder: PathBuf) -> Vec<String> {
    let mut names: Vec<_> =
        fs::read_dir(folder).unwrap().map(|it| it.unwrap().file_name().into_string().unwrap()).collect();
    names.sort_unstable();
    names
}

/// Bytes that do not compress.
fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fs::File::open("/dev/urandom").unwrap().read_exact(&mut bytes).unwrap();
    bytes
}

/// The size of each piece of this user's on a node's disk.
fn stored_pieces(node: &Node) -> BTreeMap<PathBuf, u64> {
    let entries = fs::read_dir(node.dir.join(format!("payloads/{}", geteuid()))).into_iter().flatten().flatten();
    let pieces = entries.filter(|entry| entry.path().extension().is_some_and(|kind| kind == "piece"));
    pieces.filter_map(|entry| Some((entry.path(), entry.metadata().ok()?.len()))).collect()
}

#[test]
fn files_outlast_their_origin_and_only_results_come_back() {
    let cluster = Cluster::of(3);
    let project = project(&cluster);
    let shell =
        "mkdir out; ./tool >out/said; LC_ALL=C ls -A; echo new >notes; seq 500000 >out/long; ln -s out/said short";
    let id = submit(&cluster[0], &["--hold", "--on", "c"], shell);
    cluster.await_voters(3);
    fs::remove_dir_all(project.join("src")).unwrap();
    cluster[0].kill();
    cluster[1].run(&["release", &id]).ok();
    assert_eq!(cluster[1].finished(&id)["state"], "completed");
    let listing = format!(".env\n.gitignore\n.peerq-sent\nnotes\nout\nslurm-{id}.out\nsrc\ntool\n");
    assert_eq!(cluster[1].run(&["logs", &id]).ok(), listing);

    cluster[1].run(&["fetch", &id, "--into", "fresh"]).ok();
    assert_eq!(names(cluster.work.join("fresh")), ["notes", "out", "short", &format!("slurm-{id}.out")]);
    assert_eq!(
        (cluster.read("fresh/short"), cluster.read("fresh/out/long").lines().count()),
        ("ran\n".into(), 500_000)
    );

    // What is here is not lost by accident, and neither is what is there.
    in_project(&cluster[1], None, &["fetch", &id, "--remove"]).refused("notes differs from what is here");
    assert_eq!((cluster.read("project/notes"), names(cluster.work.join("runners")).len()), ("old\n".into(), 1));
    in_project(&cluster[1], None, &["fetch", &id, "--remove", "--overwrite"]).ok();
    assert_eq!((cluster.read("project/notes"), names(cluster.work.join("runners")).len()), ("new\n".into(), 0));
}

#[test]
fn the_tasks_of_an_array_share_their_files_and_any_job_gives_named_paths() {
    let cluster = Cluster::of(2);
    project(&cluster);
    let id = submit(&cluster[0], &["--array", "1-12", "--output", "/dev/null"], "./tool >result$PEERQ_TASK_ID");
    assert_eq!(cluster[0].finished(&id)["state"], "completed");
    cluster[0].run(&["fetch", &id, "--into", "all"]).ok();
    assert_eq!(names(cluster.work.join("all")).len(), 12);

    let plain = cluster[0].submit(&["--on", "b"], "true");
    cluster[0].finished(&plain);
    cluster[0].run(&["fetch", &plain]).refused("not submitted with --send");
    cluster[0].run(&["fetch", &plain, "missing"]).refused("missing");
    cluster[0].run(&["fetch", &plain, "project/src", "--into", "some"]).ok();
    assert_eq!(names(cluster.work.join("some/project/src")), ["a tool"]);
}

#[test]
fn no_path_or_link_leaves_its_folder() {
    let cluster = Cluster::of(1);
    let (project, node) = (project(&cluster), &cluster[0]);
    cluster.write("secret", "kept\n");
    let id = submit(node, &[], "ln -s ../.. up; ln -s /etc etc; mkdir dir; echo planted >dir/secret");
    node.finished(&id);
    fs::create_dir(cluster.work.join("into")).unwrap();
    symlink("..", cluster.work.join("into/dir")).unwrap();
    node.run(&["fetch", &id, "--into", "into", "--overwrite"]).refused("skipped 3 files");
    assert_eq!((cluster.read("secret"), names(cluster.work.join("into")).len()), ("kept\n".into(), 2));
    ["../../secret", "/etc/passwd", "up/secret"]
        .iter()
        .for_each(|path| node.run(&["fetch", &id, path]).refused("leads out"));

    let send = |path| in_project(node, None, &["submit", "--send", path, "--", "true"]);
    send("../secret").refused("outside the current folder");
    send("missing").refused("cannot send missing");
    symlink("../secret", project.join("leak")).unwrap();
    [".", "leak"].into_iter().for_each(|path| send(path).refused("leak is a link that leads out"));
}

#[test]
fn too_much_is_refused_with_the_largest_file() {
    let cluster = Cluster::of(1);
    let project = project(&cluster);
    fs::File::create(project.join("weights")).unwrap().set_len(10 << 30).unwrap();
    let refusal = "over the limit of 10 GiB; the largest is weights (10G)";
    in_project(&cluster[0], None, &["run", "--send", ".", "--", "true"]).refused(refusal);
}

#[test]
fn a_large_file_arrives_whole_and_an_edit_sends_little_more() {
    let cluster = Cluster::of(2);
    let project = project(&cluster);
    let mut content = noise(100 << 20);
    let send = |content: &[u8]| {
        fs::write(project.join("weights"), content).unwrap();
        let original = project.join("weights").display().to_string();
        let sent =
            in_project(&cluster[0], None, &["submit", "--send", ".", "--on", "b", "--", "cmp", "weights", &original]);
        let remarks = sent.err.clone();
        assert_eq!(cluster[0].finished(sent.ok().trim())["state"], "completed");
        remarks
    };
    send(&content);
    let before = stored_pieces(&cluster[0]);
    assert!(before.values().sum::<u64>() >= 100 << 20);

    content.splice(40 << 20..40 << 20, *b"an insertion, which moves all that follows");
    let remarks = send(&content);
    let added: u64 = stored_pieces(&cluster[0]).iter().filter(|it| !before.contains_key(it.0)).map(|it| it.1).sum();
    assert!((1..6 << 20).contains(&added), "{added} bytes were added");
    assert!(remarks.contains("M of 101M; the node had the rest"), "{remarks}");
}

#[test]
fn an_upload_goes_on_after_its_node_restarts() {
    let cluster = Cluster::of(1);
    let (project, node) = (project(&cluster), &cluster[0]);
    let original = project.join("weights");
    fs::write(&original, noise(80 << 20)).unwrap();
    let mut command = node.command(&["submit", "--send", ".", "--", "cmp", "weights", original.to_str().unwrap()]);
    command.current_dir(&project).env("PEERQ_SEND_DIR", cluster.work.join("runners"));
    let client = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    until("some pieces to be stored", || stored_pieces(node).len() > 2);
    node.kill();
    node.start();
    let sent = Outcome::of_child(client);
    assert!(sent.err.contains("the node had the rest"), "{sent:?}");
    assert_eq!(node.finished(sent.ok().trim())["state"], "completed");
}

#[test]
fn files_are_their_users_own() {
    if !has_root() {
        return;
    }
    let cluster = Cluster::of(1);
    project(&cluster);
    let id = in_project(&cluster[0], Some(NOBODY), &["submit", "--send", "src", "--", "stat", "-c", "%u %a", "."]).ok();
    cluster[0].finished(id.trim());
    assert_eq!(cluster[0].run(&["logs", id.trim()]).ok(), format!("{NOBODY} 700\n"));
    cluster[0].run_as(1, &["fetch", id.trim()]).refused("permission denied");
}
