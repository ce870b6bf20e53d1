//! The read-only page, its JSON and its metrics, for `peerq up --http`.
//!
//! It has no login, so it serves only the views in [`snapshot`] and a job's report, which hold no script, environment,
//! log or path. It shares the daemon's one thread, so all its work is bounded, cached and done in slices.

mod http;
mod metrics;
mod snapshot;

use std::{
    cell::RefCell,
    net::{IpAddr, SocketAddr},
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use hyper::{StatusCode, body::Bytes};
use peerq_model::{Error, JobNumber, Result, Summary};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{Mutex, Semaphore},
    task::{spawn_blocking, spawn_local},
    time::{Instant, sleep},
};

use self::{
    http::Response,
    snapshot::{IdleGpus, Snapshot},
};
use crate::{api::views, cluster::DataLoss, core::Core, history::History};

/// A connection beyond either limit is closed unread.
const MAX_CONNECTIONS: usize = 128;
const MAX_CONNECTIONS_PER_ADDRESS: usize = 32;
/// Also keeps a failure to accept from becoming a busy loop.
const ACCEPT_PAUSE: Duration = Duration::from_millis(1);
/// A snapshot is served for this long, or for so many times as long as it took to make.
const MIN_CACHE_TIME: Duration = Duration::from_secs(1);
const CACHE_TIME_FACTOR: u32 = 10;
/// A report calls on other nodes, so few are made at once, and each is followed by a pause.
const MAX_REPORTS: usize = 4;
const MIN_REPORT_PAUSE: Duration = Duration::from_millis(100);
const IDLE_INTERVAL: Duration = Duration::from_secs(1);

const JSON: &str = "application/json";
const ASSETS: [(&str, &str, &str); 3] = [
    ("/", "text/html; charset=utf-8", include_str!("page/index.html")),
    ("/page.css", "text/css; charset=utf-8", include_str!("page/page.css")),
    ("/page.js", "text/javascript; charset=utf-8", include_str!("page/page.js")),
];

struct Site {
    core: Core,
    history: Rc<History>,
    data_loss: Option<DataLoss>,
    /// The host names under which it is served, besides any IP address.
    hosts: Vec<String>,
    idle: RefCell<IdleGpus>,
    cache: Mutex<Option<Cached>>,
    reports: Arc<Semaphore>,
    clients: RefCell<Vec<IpAddr>>,
}

#[derive(Clone)]
struct Cached {
    json: Bytes,
    metrics: Bytes,
    expires: Instant,
}

pub async fn listen(address: SocketAddr) -> Result<TcpListener> {
    let refusal = |error| Error::failed(format!("cannot serve the page on {address}: {error}"));
    TcpListener::bind(address).await.map_err(|error| refusal(error).remedy("give --http another address"))
}

pub async fn serve(
    core: Core,
    history: Rc<History>,
    data_loss: Option<DataLoss>,
    listener: TcpListener,
    mut hosts: Vec<String>,
) {
    listener.local_addr().iter().for_each(|address| tracing::info!("the page is at http://{address}/"));
    let machine = nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned();
    hosts.extend(["localhost".into(), core.name().into(), machine]);
    let (idle, cache, clients) = Default::default();
    let reports = Semaphore::new(MAX_REPORTS).into();
    let site = Rc::new(Site { core, history, data_loss, hosts, idle, cache, reports, clients });
    spawn_local(site.clone().watch_idle_gpus());
    loop {
        if let Ok((stream, client)) = listener.accept().await
            && site.admit(client.ip())
        {
            spawn_local(site.clone().serve_client(stream, client.ip()));
        }
        sleep(ACCEPT_PAUSE).await;
    }
}

impl Site {
    async fn watch_idle_gpus(self: Rc<Self>) {
        loop {
            self.core.read(|peer| self.idle.borrow_mut().update(peer));
            sleep(IDLE_INTERVAL).await;
        }
    }

    fn admit(&self, client: IpAddr) -> bool {
        let mut clients = self.clients.borrow_mut();
        let has_room = clients.len() < MAX_CONNECTIONS
            && clients.iter().filter(|other| **other == client).count() < MAX_CONNECTIONS_PER_ADDRESS;
        clients.extend(has_room.then_some(client));
        has_room
    }

    async fn serve_client(self: Rc<Self>, stream: TcpStream, client: IpAddr) {
        drop(stream.set_nodelay(true));
        http::serve(stream, &self.hosts, async |path| {
            self.route(path).await.unwrap_or_else(|error| http::refusal(StatusCode::NOT_FOUND, &error))
        })
        .await;
        let mut clients = self.clients.borrow_mut();
        if let Some(place) = clients.iter().position(|other| *other == client) {
            clients.swap_remove(place);
        }
    }

    async fn route(&self, path: &str) -> Result<Response> {
        if let Some((_, content_type, text)) = ASSETS.into_iter().find(|(name, ..)| *name == path) {
            return Ok(http::ok(content_type, text));
        }
        match (path, path.strip_prefix("/api/report/")) {
            ("/api/cluster", _) => Ok(http::ok(JSON, self.snapshot().await.json)),
            ("/metrics", _) => Ok(http::ok(metrics::CONTENT_TYPE, self.snapshot().await.metrics)),
            (_, Some(id)) => self.report(id).await,
            _ => Err(Error::not_found("there is no such page").remedy("/, /api/cluster, /api/report/ID or /metrics")),
        }
    }

    /// A client that comes while a snapshot is being made gets that one.
    async fn snapshot(&self) -> Cached {
        let mut cache = self.cache.lock().await;
        if let Some(fresh) = cache.as_ref().filter(|it| Instant::now() < it.expires) {
            return fresh.clone();
        }
        let began = Instant::now();
        let snapshot = Snapshot::take(&self.core, self.data_loss.as_ref(), &self.idle).await;
        let encode =
            move || (serde_json::to_vec(&snapshot).unwrap_or_default(), metrics::text(&snapshot).unwrap_or_default());
        let (json, metrics) = spawn_blocking(encode).await.unwrap_or_default();
        let expires = Instant::now() + MIN_CACHE_TIME.max(began.elapsed() * CACHE_TIME_FACTOR);
        cache.insert(Cached { json: json.into(), metrics: metrics.into(), expires }).clone()
    }

    async fn report(&self, id: &str) -> Result<Response> {
        let (number, task) = id.split_once('_').map_or((id, None), |(number, task)| (number, Some(task)));
        let parsed = number.parse().ok().zip(task.map(str::parse).transpose().ok());
        let (number, task) =
            parsed.ok_or_else(|| Error::invalid("give a job's id, as in 11, or a task's, as in 11_5"))?;
        let permit = self.reports.clone().acquire_owned().await;
        let began = Instant::now();
        let data = async {
            let job = self.job(JobNumber(number)).await?;
            self.history.report_data(&job, task, self.core.read(|peer| views::job_state(peer, &job))).await
        }
        .await;
        spawn_local(async move {
            sleep(began.elapsed().max(MIN_REPORT_PAUSE)).await;
            drop(permit);
        });
        Ok(http::ok(JSON, serde_json::to_vec(&data?.report(1.0)).unwrap_or_default()))
    }

    async fn job(&self, number: JobNumber) -> Result<Arc<Summary>> {
        let jobs: Vec<_> = self.core.read(|peer| peer.gossip().state().queue.numbered(number).cloned().collect());
        match &jobs[..] {
            [job] => Ok(job.clone()),
            [] => (self.history.job(number).await?.map(|record| record.summary.into()))
                .ok_or_else(|| Error::not_found(format!("this node knows of no job {number}"))),
            _ => (jobs.iter().find(|job| job.info.origin == self.core.id()).cloned())
                .ok_or_else(|| Error::invalid(format!("more than one job has the id {number}"))),
        }
    }
}
