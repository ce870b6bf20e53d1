//! The read-only page, its JSON and its metrics, for `peerq up --http`.
//!
//! It has no login, so it serves only the views in [`snapshot`] and a job's report, which hold no script, environment,
//! log or path. It shares the daemon's one thread, so all its work is bounded, cached and done in slices.

mod http;
mod idle;
mod metrics;
mod snapshot;

use std::{
    cell::RefCell,
    net::{IpAddr, SocketAddr},
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use peerq_placement::model::JobNumber;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{Mutex, Semaphore},
    task::{spawn_blocking, spawn_local},
    time::{Instant, sleep},
};

use self::{
    http::{Response, Status},
    idle::IdleGpus,
    snapshot::Snapshot,
};
use crate::{history, node::Node};

/// One more is closed unread.
const MAX_CONNECTIONS: usize = 128;
const MAX_CONNECTIONS_PER_ADDRESS: usize = 32;
/// Also keeps a failure to accept from becoming a busy loop.
const ACCEPT_PAUSE: Duration = Duration::from_millis(1);
/// A snapshot is served for this long, or for so many times as long as it took to make.
const LEAST_FRESH: Duration = Duration::from_secs(1);
const FRESH_FACTOR: u32 = 10;
/// A report calls on other nodes, so few are made at once, and each is followed by a rest.
const MAX_REPORTS: usize = 4;
const LEAST_REPORT_REST: Duration = Duration::from_millis(100);

const JSON: &str = "application/json";
const ASSETS: [(&str, &str, &str); 3] = [
    ("/", "text/html; charset=utf-8", include_str!("page/index.html")),
    ("/page.css", "text/css; charset=utf-8", include_str!("page/page.css")),
    ("/page.js", "text/javascript; charset=utf-8", include_str!("page/page.js")),
];

struct Site {
    node: Rc<Node>,
    /// The names by which it may be asked for, beside any IP address.
    hosts: Vec<String>,
    idle: RefCell<IdleGpus>,
    latest: Mutex<Option<Published>>,
    reports: Arc<Semaphore>,
    visitors: RefCell<Vec<IpAddr>>,
}

#[derive(Clone)]
struct Published {
    json: Arc<[u8]>,
    metrics: Arc<[u8]>,
    stale_at: Instant,
}

pub async fn listen(address: SocketAddr) -> Result<TcpListener> {
    TcpListener::bind(address)
        .await
        .with_context(|| format!("cannot serve the page on {address}; give --http another address"))
}

pub async fn serve(node: Rc<Node>, listener: TcpListener, mut hosts: Vec<String>) {
    listener.local_addr().iter().for_each(|address| tracing::info!("the page is at http://{address}/"));
    let machine = nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned();
    hosts.extend(["localhost".into(), node.name(), machine]);
    let reports = Semaphore::new(MAX_REPORTS).into();
    let site = Rc::new(Site {
        node,
        hosts,
        reports,
        idle: RefCell::default(),
        latest: Mutex::default(),
        visitors: RefCell::default(),
    });
    let watcher = site.clone();
    spawn_local(async move {
        loop {
            watcher.idle.borrow_mut().look(&watcher.node.peer.borrow());
            sleep(idle::INTERVAL).await;
        }
    });
    loop {
        if let Ok((stream, visitor)) = listener.accept().await
            && site.admit(visitor.ip())
        {
            spawn_local(site.clone().converse(stream, visitor.ip()));
        }
        sleep(ACCEPT_PAUSE).await;
    }
}

impl Site {
    fn admit(&self, visitor: IpAddr) -> bool {
        let mut visitors = self.visitors.borrow_mut();
        let has_room = visitors.len() < MAX_CONNECTIONS
            && visitors.iter().filter(|other| **other == visitor).count() < MAX_CONNECTIONS_PER_ADDRESS;
        visitors.extend(has_room.then_some(visitor));
        has_room
    }

    async fn converse(self: Rc<Self>, mut stream: TcpStream, visitor: IpAddr) {
        match http::read_request(&mut stream, &self.hosts).await {
            Ok(request) => self.answer(&request.path).await.send(stream, request.wants_body).await,
            Err(refusal) => refusal.send(stream, true).await,
        }
        let mut visitors = self.visitors.borrow_mut();
        if let Some(place) = visitors.iter().position(|other| *other == visitor) {
            visitors.swap_remove(place);
        }
    }

    async fn answer(&self, path: &str) -> Response {
        if let Some((_, kind, text)) = ASSETS.iter().find(|(name, ..)| *name == path) {
            return Response::ok(kind, text.as_bytes().into());
        }
        match (path, path.strip_prefix("/api/report/")) {
            ("/api/cluster", _) => Response::ok(JSON, self.published().await.json),
            ("/metrics", _) => Response::ok(metrics::CONTENT_TYPE, self.published().await.metrics),
            (_, Some(id)) => self.report(id).await.unwrap_or_else(|cause| Response::refusal(Status::NotFound, &cause)),
            _ => Response::refusal(
                Status::NotFound,
                "there is no such page\ntry: /, /api/cluster, /api/report/ID or /metrics",
            ),
        }
    }

    /// Whoever comes while one is being made gets that one.
    async fn published(&self) -> Published {
        let mut latest = self.latest.lock().await;
        if let Some(fresh) = latest.as_ref().filter(|it| Instant::now() < it.stale_at) {
            return fresh.clone();
        }
        let began = Instant::now();
        let snapshot = Snapshot::take(&self.node, &self.idle).await;
        let encode = move || (serde_json::to_vec(&snapshot).unwrap_or_default(), metrics::text(&snapshot).into_bytes());
        let (json, metrics) = spawn_blocking(encode).await.unwrap_or_default();
        let stale_at = Instant::now() + LEAST_FRESH.max(began.elapsed() * FRESH_FACTOR);
        latest.insert(Published { json: json.into(), metrics: metrics.into(), stale_at }).clone()
    }

    async fn report(&self, id: &str) -> Result<Response, String> {
        let (number, task) = id.split_once('_').map_or((id, None), |(number, task)| (number, Some(task)));
        let parsed = number.parse().ok().zip(task.map(str::parse).transpose().ok());
        let (number, task) = parsed.ok_or("give a job's id, as in 11, or a task's, as in 11_5")?;
        let jobs: Vec<_> =
            self.node.peer.borrow().gossip().state().queue.numbered(JobNumber(number)).cloned().collect();
        let job = match &jobs[..] {
            [job] => job,
            [] => return Err(format!("this node knows of no job {number}")),
            _ => jobs
                .iter()
                .find(|job| job.info.origin == self.node.id)
                .ok_or(format!("the id {number} is ambiguous"))?,
        };
        let turn = self.reports.clone().acquire_owned().await;
        let began = Instant::now();
        let report_data = history::report_data(&self.node, job, task).await;
        spawn_local(async move {
            sleep(began.elapsed().max(LEAST_REPORT_REST)).await;
            drop(turn);
        });
        Ok(Response::ok(JSON, serde_json::to_vec(&report_data?.report(1.0)).unwrap_or_default().into()))
    }
}
