//! The state of each task of an array, as far as gossip can tell.

use std::{collections::BTreeMap, ops::Range};

use peerq_api::TasksView;
use peerq_model::{Array, JobState, Summary};
use peerq_placement::Peer;

use super::jobs::job_state;

pub fn tasks(peer: &Peer, job: &Summary) -> Vec<TasksView> {
    let Some(array) = &job.info.request.array else { return Vec::new() };
    let (gossip, whole) = (peer.gossip(), job_state(peer, job));
    let mut running: BTreeMap<Option<u32>, (Vec<String>, u64)> = BTreeMap::new();
    for &node in &job.nodes {
        let tenants = gossip.state().load(node).into_iter().flat_map(|load| &load.tenants);
        for tenant in tenants.filter(|tenant| tenant.job == Some(job.key)) {
            running.entry(tenant.task).or_insert((Vec::new(), tenant.since.0)).0.push(gossip.members().name(node));
        }
    }
    for live in &job.live {
        let known = || (vec![gossip.members().name(live.runner)], live.since.0);
        running.entry(job.info.task_at(live.place)).or_insert_with(known);
    }

    let view = |places: Range<u32>, state| TasksView {
        indices: Array::joining(array.spans_at(places), None),
        state,
        nodes: Vec::new(),
        started_ms: None,
    };
    let (count, mut views, mut next) = (job.info.task_count(), Vec::new(), 0);
    let default_state = if whole.is_final() { whole } else { JobState::Pending };
    for (places, state) in gossip.state().queue.task_states(job.key, 0..count).chain([(count..count, default_state)]) {
        views.extend((next < places.start).then(|| view(next..places.start, default_state)));
        next = places.end;
        match state {
            _ if places.is_empty() => {}
            JobState::Running if !whole.is_final() => views.extend(places.map(|place| {
                let (nodes, since) = running.remove(&array.index_at(place)).unzip();
                let state = if whole == JobState::Suspended { whole } else { state };
                TasksView { nodes: nodes.unwrap_or_default(), started_ms: since, ..view(place..place + 1, state) }
            })),
            _ => views.push(view(places, if state.is_final() { state } else { default_state })),
        }
    }
    views
}
