//! Mail about the jobs that were submitted here. The origin sends it, so a job that never started, or whose runner
//! was lost, gets its mail too.

use std::{
    io,
    path::{Path, PathBuf},
    process::Stdio,
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use nix::unistd::geteuid;
use peerq_api::{JobView, Mail, text::printable};
use peerq_model::{Error, ErrorKind, JobKey, JobNumber, JobState, Result, Summary, Token, text::duration_text};
use peerq_placement::Peer;
use tokio::{
    io::AsyncWriteExt,
    sync::Semaphore,
    task::spawn_local,
    time::{sleep, timeout},
};

use crate::{
    config::Config,
    core::Core,
    history::History,
    store::Store,
    system::{programs::site_program, users},
};

const PREFIX: &str = "mail-";
/// Names the note of a submit whose job is not known yet.
const PENDING_PREFIX: &str = "submit-mail-";
/// How long a submit that was left unconfirmed may take to become a job, and still get its mail.
const MAX_CONFIRM_WAIT: Duration = Duration::from_secs(30 * 86_400);
/// How often the records are asked again while the nodes that have them do not answer.
const RECORD_RETRY: Duration = Duration::from_secs(30);
const DEFAULT_MAILER: &str = "/usr/bin/mail";
/// A thousand jobs that are cancelled together must not start a thousand mailers.
const MAX_MAILERS: usize = 4;

pub struct Mailer {
    core: Core,
    store: Rc<Store>,
    history: Rc<History>,
    program: PathBuf,
    time_limit: Duration,
    view: fn(&Peer, &Summary) -> JobView,
    turns: Semaphore,
}

impl Mailer {
    pub fn new(
        core: Core,
        store: Rc<Store>,
        history: Rc<History>,
        config: &Config,
        view: fn(&Peer, &Summary) -> JobView,
    ) -> Self {
        let program = config.mailer.clone().unwrap_or(DEFAULT_MAILER.into());
        Self {
            core,
            store,
            history,
            program,
            time_limit: config.hook_timeout,
            view,
            turns: Semaphore::new(MAX_MAILERS),
        }
    }

    /// Says why no mail can be sent.
    pub fn check(&self, mail: &Mail) -> Result<()> {
        mail.check()?;
        if !self.program.exists() {
            let name = self.core.name();
            return Err(Error::not_found(format!("{name} has no {DEFAULT_MAILER}, and no `mailer` in its --config")));
        }
        Ok(())
    }

    /// Stores the mail before its job is submitted, so that no crash leaves a job without it.
    pub fn record(&self, token: Token, mail: &Mail) -> Result<()> {
        match self.store.set_note(&pending_note_name(token), &(token, mail)) {
            // A repeat is never refused, since its job may exist. The first try has stored its mail.
            Err(error) if self.core.read(|peer| peer.number_of(token)).is_none() => Err(error.into()),
            _ => Ok(()),
        }
    }

    /// Once a submit has had its answer, hands its mail to the job that it made, if it made one.
    pub fn follow_submit(self: &Rc<Self>, token: Token, mail: Mail) {
        let (this, number) = (self.clone(), self.core.read(|peer| peer.number_of(token)));
        let Some(number) = number else { return drop(self.store.remove_note(&pending_note_name(token))) };
        spawn_local(async move {
            let (core, store, name) = (&this.core, &this.store, note_name(number));
            let is_own = |job: &&Arc<Summary>| job.info.origin == core.id();
            let find = || core.read(|peer| peer.gossip().state().queue.numbered(number).find(is_own).cloned());
            core.wait_until(MAX_CONFIRM_WAIT, || find().is_some()).await;
            // A repeated submit finds the note, so a job has at most one watcher.
            if let Some(job) = find().filter(|_| !matches!(store.note::<(JobKey, Mail)>(&name), Ok(Some(_)))) {
                let stored = store.set_note(&name, &(job.key, &mail));
                spawn_local(this.clone().watch(number, job.key, mail));
                if stored.is_err() {
                    return;
                }
            }
            drop(store.remove_note(&pending_note_name(token)));
        });
    }

    pub fn resume(self: &Rc<Self>) {
        let store = &self.store;
        for name in store.note_names().unwrap_or_default() {
            if let Some(Ok(number)) = name.strip_prefix(PREFIX).map(str::parse)
                && let Ok(Some((key, mail))) = store.note::<(JobKey, Mail)>(&name)
            {
                spawn_local(self.clone().watch(JobNumber(number), key, mail));
            } else if name.starts_with(PENDING_PREFIX)
                && let Ok(Some((token, mail))) = store.note::<(Token, Mail)>(&name)
            {
                self.follow_submit(token, mail);
            }
        }
    }

    /// Each is removed from the store after it is sent, so a crash can repeat a mail but not lose one.
    async fn watch(self: Rc<Self>, number: JobNumber, key: JobKey, mut mail: Mail) {
        let name = note_name(number);
        if mail.on_start {
            let latest = self.wait_for(number, key, |job| job.started.is_some() || job.state().is_final()).await;
            if let Some(job) = latest.filter(|job| job.started.is_some()) {
                self.send(&job, &mail, "started").await;
            }
            mail.on_start = false;
            drop(self.store.set_note(&name, &(key, &mail)));
        }
        let ended = self.wait_for(number, key, |job| job.state().is_final()).await;
        if let Some(job) = ended.filter(|job| mail.on_end || (mail.on_failure && job.state() != JobState::Completed)) {
            self.send(&job, &mail, &job.state().to_string()).await;
        }
        drop(self.store.remove_note(&name));
    }

    /// The job may have ended and left the queue while this node was away. `None` if no record of it is kept either.
    async fn wait_for(&self, number: JobNumber, key: JobKey, holds: fn(&Summary) -> bool) -> Option<Arc<Summary>> {
        let core = &self.core;
        let is_dropped = || core.read(|peer| peer.gossip().state().queue.is_pruned(key.ledger));
        core.wait_until(MAX_CONFIRM_WAIT, || core.job(key).is_some() || is_dropped()).await;
        if let Some(job) = core.job(key)
            && let Ok(latest) = core.wait_for_job(&job, holds).await
        {
            return Some(latest);
        }
        loop {
            let page = self.history.find_jobs(&[number]).await;
            let is_final = page
                .as_ref()
                .is_ok_and(|page| page.incomplete.as_ref().is_none_or(|it| it.reason.kind != ErrorKind::Unavailable));
            let found = page.into_iter().flat_map(|page| page.entries).find(|record| record.summary.key == key);
            if found.is_some() || is_final {
                return found.map(|record| record.summary.into());
            }
            sleep(RECORD_RETRY).await;
        }
    }

    async fn send(&self, job: &Summary, mail: &Mail, event: &str) {
        let _turn = self.turns.acquire().await;
        let view = self.core.read(|peer| (self.view)(peer, job));
        let sent = timeout(self.time_limit, run_mailer(&self.program, &view, mail, event)).await;
        if let Err(error) = sent.unwrap_or_else(|late| Err(late.into())) {
            let program = self.program.display();
            tracing::warn!("the mail about job {} was not sent, as {program} failed: {error}", view.id);
        }
    }
}

fn pending_note_name(token: Token) -> String {
    format!("{PENDING_PREFIX}{:x}", token.0)
}

fn note_name(number: JobNumber) -> String {
    format!("{PREFIX}{number}")
}

/// It is called as Slurm calls its `MailProg`, but as the job's user.
async fn run_mailer(program: &Path, job: &JobView, mail: &Mail, event: &str) -> io::Result<()> {
    let subject = format!("Peerq job {} ({}): {event}", job.id, printable(&job.name));
    let mut command = site_program(program, "/usr/local/bin:/usr/bin:/bin");
    command.args(["-s", &subject]).args(if mail.to.is_empty() { std::slice::from_ref(&job.user) } else { &mail.to });
    command.env("USER", &job.user).env("PEERQ_JOB_ID", job.id.to_string()).env("PEERQ_EVENT", event);
    command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
    if job.uid != geteuid().as_raw() {
        command.uid(job.uid).gid(users::gid_of(job.uid).await.map_err(io::Error::other)?);
    }
    let mut child = command.spawn()?;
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
