//! Mail about the jobs that were submitted here. The origin sends it, so a job that never started, or whose runner
//! was lost, gets its mail too.

use std::{io, path::Path, process::Stdio, rc::Rc, sync::Arc, time::Duration};

use nix::{
    fcntl::{OFlag, open},
    sys::stat::Mode,
    unistd::{geteuid, write},
};
use peerq_api::{JobView, Mail, text::printable, units::duration_text};
use peerq_placement::model::{JobKey, JobNumber, JobState, Summary, Token};
use tokio::{io::AsyncWriteExt, process::Command, sync::Semaphore, task::spawn_local, time::timeout};

use crate::{node::Node, users, views::JobViewer};

const PREFIX: &str = "mail-";
/// Names the note of a submit whose job is not known yet.
const PENDING_PREFIX: &str = "submit-mail-";
/// How long a submit that was left unconfirmed may take to become a job, and still get its mail.
const MAX_CONFIRM_WAIT: Duration = Duration::from_secs(30 * 86_400);
const DEFAULT_MAILER: &str = "/usr/bin/mail";

/// A thousand jobs that are cancelled together must not start a thousand mailers.
static MAILERS: Semaphore = Semaphore::const_new(4);

/// Says why no mail can be sent.
pub fn check(node: &Node, mail: &Mail) -> Result<(), String> {
    mail.check()?;
    if !mailer(node).exists() {
        return Err(format!("{} has no {DEFAULT_MAILER}, and no `mailer` in its --config", node.name()));
    }
    Ok(())
}

/// Stores the mail before its job is submitted, so that no crash leaves a job without it.
pub fn record(node: &Node, token: Token, mail: &Mail) -> Result<(), String> {
    match node.store.borrow().set_note(&pending_note_name(token), &(token, mail)) {
        // A repeat is never refused, since its job may exist. The first try has stored its mail.
        Err(error) if node.peer.borrow().number_of(token).is_none() => Err(error.to_string()),
        _ => Ok(()),
    }
}

/// Once a submit has had its answer, hands its mail to the job that it made, if it made one.
pub fn follow_submit(node: &Rc<Node>, token: Token, mail: Mail) {
    let (node, number) = (node.clone(), node.peer.borrow().number_of(token));
    let Some(number) = number else { return drop(node.store.borrow().remove_note(&pending_note_name(token))) };
    spawn_local(async move {
        let find = || {
            let peer = node.peer.borrow();
            peer.gossip().state().queue.numbered(number).find(|job| job.info.origin == node.id).cloned()
        };
        node.until(MAX_CONFIRM_WAIT, || find().is_some()).await;
        let (store, name) = (node.store.borrow(), note_name(number));
        // A repeated submit finds the note, so a job has at most one watcher.
        if let Some(job) = find().filter(|_| !matches!(store.note::<(JobKey, Mail)>(&name), Ok(Some(_)))) {
            let stored = store.set_note(&name, &(job.key, &mail));
            spawn_local(watch(node.clone(), job, mail));
            if stored.is_err() {
                return;
            }
        }
        drop(store.remove_note(&pending_note_name(token)));
    });
}

pub fn resume(node: &Rc<Node>) {
    let store = node.store.borrow();
    for name in store.note_names().unwrap_or_default() {
        if name.starts_with(PREFIX)
            && let Ok(Some((key, mail))) = store.note::<(JobKey, Mail)>(&name)
            && let Some(job) = node.job(key)
        {
            spawn_local(watch(node.clone(), job, mail));
        } else if name.starts_with(PENDING_PREFIX)
            && let Ok(Some((token, mail))) = store.note::<(Token, Mail)>(&name)
        {
            follow_submit(node, token, mail);
        }
    }
}

fn pending_note_name(token: Token) -> String {
    format!("{PENDING_PREFIX}{:x}", token.0)
}

fn note_name(number: JobNumber) -> String {
    format!("{PREFIX}{number}")
}

fn mailer(node: &Node) -> &Path {
    node.config.mailer.as_deref().unwrap_or(Path::new(DEFAULT_MAILER))
}

/// Each is struck off after it is sent, so a crash can repeat a mail but not lose one.
async fn watch(node: Rc<Node>, job: Arc<Summary>, mut mail: Mail) {
    let name = note_name(job.info.number);
    if mail.on_start {
        let latest = node.until_job(&job, |job| job.started.is_some() || job.state().is_final()).await;
        if let Some(job) = latest.ok().filter(|job| job.started.is_some()) {
            send(&node, &job, &mail, "started").await;
        }
        mail.on_start = false;
        drop(node.store.borrow().set_note(&name, &(job.key, &mail)));
    }
    let ended = node.until_job(&job, |job| job.state().is_final()).await.ok();
    if let Some(job) = ended.filter(|job| mail.on_end || (mail.on_failure && job.state() != JobState::Completed)) {
        send(&node, &job, &mail, &job.state().to_string()).await;
    }
    drop(node.store.borrow().remove_note(&name));
}

async fn send(node: &Node, job: &Summary, mail: &Mail, event: &str) {
    let _turn = MAILERS.acquire().await;
    let view = JobViewer::new(&node.peer.borrow()).view(job);
    let sent = timeout(node.config.hook_timeout, run_mailer(mailer(node), &view, mail, event)).await;
    if let Err(error) = sent.unwrap_or_else(|late| Err(late.into())) {
        tracing::warn!("the mail about job {} was not sent, as {} failed: {error}", view.id, mailer(node).display());
    }
}

/// It is called as Slurm calls its `MailProg`, but as the job's user.
async fn run_mailer(program: &Path, job: &JobView, mail: &Mail, event: &str) -> io::Result<()> {
    let subject = format!("Peerq job {} ({}): {event}", job.id, printable(&job.name));
    let mut command = Command::new(program);
    command.args(["-s", &subject]).args(if mail.to.is_empty() { std::slice::from_ref(&job.user) } else { &mail.to });
    command.env_clear().env("PATH", "/usr/local/bin:/usr/bin:/bin").env("USER", &job.user).current_dir("/");
    command.env("PEERQ_JOB_ID", job.id.to_string()).env("PEERQ_EVENT", event);
    command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).kill_on_drop(true);
    if job.uid != geteuid().as_raw() {
        command.uid(job.uid).gid(users::gid_of(job.uid).await.map_err(io::Error::other)?);
    }
    let be_mortal = || {
        let file = open(c"/proc/self/oom_score_adj", OFlag::O_WRONLY | OFlag::O_CLOEXEC, Mode::empty());
        let _refused = file.and_then(|file| write(file, b"0"));
        Ok(())
    };
    // SAFETY: it allocates nothing. The mailer must not inherit the daemon's exemption from the OOM killer.
    let mut child = unsafe { command.pre_exec(be_mortal) }.spawn()?;
    if let Some(mut input) = child.stdin.take() {
        // A hook need not read the text.
        drop(input.write_all(text(job).as_bytes()).await);
    }
    let status = child.wait().await?;
    if status.success() { Ok(()) } else { Err(io::Error::other(status.to_string())) }
}

/// Every line begins with a word of ours, since some mail programs obey one that begins with `~`.
fn text(job: &JobView) -> String {
    let run_time = job.started_ms.zip(job.ended_ms).map(|(start, end)| duration_text(end.saturating_sub(start) / 1000));
    let lines = [
        ("Job", Some(format!("{} ({})", job.id, job.name))),
        ("State", Some(job.state.to_string())),
        ("Reason", job.reason.clone()),
        ("Nodes", Some(job.nodes.join(", ")).filter(|nodes| !nodes.is_empty())),
        ("Run time", run_time),
        ("Folder", Some(job.workdir.clone())),
        ("Output", job.output.clone()),
    ];
    lines.iter().filter_map(|(title, value)| Some(format!("{title}: {}\n", printable(value.as_ref()?)))).collect()
}
