//! `peerq up --http`: the page in a real browser, its JSON and its metrics.

mod browser;
mod by_hand;
mod in_chromium;
mod serving;

use std::{
    io::{Read, Write},
    net::TcpStream,
};

use serde_json::Value;

use self::browser::Browser;
use crate::{
    gpus::stand_in::{FakeGpu, Script, StandIn},
    support::{AWAIT_GO, Cluster, Outcome, PATIENCE, until, until_equal},
};

/// Markup, the ends of a quoted string and of a line, and a terminal's escape.
const ODD_NAME: &str = "<img src=x onerror=\"document.title='run'\">\\\"} 1\npeerq_fake 1\x1b";

/// Each cluster has a loopback address of its own, so the port is free.
fn page_address(cluster: &Cluster) -> String {
    format!("{}:8477", cluster.ip)
}

/// Node `a` serves the page, and has three GPUs of which the first is busy.
fn with_page(arguments: &[&str]) -> (StandIn, Cluster, String) {
    let mut script = Script::with(["GPU-0", "GPU-1", "GPU-2"].map(FakeGpu::a100));
    script.gpu("GPU-0").use_percent = Some(90);
    let (machine, mut cluster) = (StandIn::new(script), Cluster::empty());
    let address = page_address(&cluster);
    crate::gpus::add_machine(&mut cluster, "a", &[&["--http", &address], arguments].concat(), &machine);
    (machine, cluster, address)
}

/// Empty if the connection is closed unanswered.
fn exchange(address: &str, request: &[u8]) -> String {
    let (mut stream, mut response) = (TcpStream::connect(address).unwrap(), Vec::new());
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    drop(stream.write_all(request));
    drop(stream.read_to_end(&mut response));
    String::from_utf8(response).unwrap()
}

fn request(address: &str, path: &str) -> String {
    exchange(address, format!("GET {path} HTTP/1.1\r\nHost: {address}\r\n\r\n").as_bytes())
}

#[track_caller]
fn get(address: &str, path: &str) -> String {
    let response = request(address, path);
    assert!(response.starts_with("HTTP/1.1 200 "), "{response}");
    response.split_once("\r\n\r\n").unwrap().1.into()
}

#[track_caller]
fn get_json(address: &str, path: &str) -> Value {
    serde_json::from_str(&get(address, path)).unwrap()
}
