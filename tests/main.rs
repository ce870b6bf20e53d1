//! End-to-end tests: the real binary, real sockets and real cgroups. Each file covers one behaviour.

mod attached;
mod bad_requests;
mod bad_starts;
mod cluster;
mod crashes;
mod declines;
mod dialects;
mod forwarding;
mod gpus;
mod lab_life;
mod logs;
mod mail;
mod manners;
mod on_lost;
mod operating;
mod placing;
mod private;
mod real_faults;
mod scheduling;
mod steps;
mod stopping;
mod stores;
mod submitting;
mod support;
mod terminals;
mod trust;
