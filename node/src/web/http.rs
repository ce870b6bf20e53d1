//! As much of HTTP/1.1 as a read-only page needs: one GET or HEAD on each connection.

use std::{
    net::{Ipv4Addr, Ipv6Addr},
    sync::Arc,
    time::Duration,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};

const MAX_HEAD_BYTES: usize = 16 << 10;
const MAX_HEADERS: usize = 64;
const READ_LIMIT: Duration = Duration::from_secs(5);
const WRITE_LIMIT: Duration = Duration::from_secs(30);
const CLOSE_LIMIT: Duration = Duration::from_secs(1);

/// The page may load nothing from elsewhere and run no inline script, whatever a job's name holds.
const SAFEGUARDS: &str = "Content-Security-Policy: default-src 'none'; script-src 'self'; style-src 'self'; \
    connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'\r\n\
    X-Content-Type-Options: nosniff\r\nCross-Origin-Resource-Policy: same-origin\r\nCache-Control: no-store\r\n";

pub struct Request {
    /// Without its query.
    pub path: String,
    pub wants_body: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Status {
    Ok,
    BadRequest,
    Forbidden,
    NotFound,
    NotAllowed,
    Timeout,
    TooLarge,
}

pub struct Response {
    status: Status,
    kind: &'static str,
    body: Arc<[u8]>,
}

pub async fn read_request(stream: &mut TcpStream, hosts: &[String]) -> Result<Request, Response> {
    let reading = async {
        let (mut head, mut length) = (vec![0; MAX_HEAD_BYTES], 0);
        while length < head.len() {
            let Ok(count @ 1..) = stream.read(&mut head[length..]).await else {
                return Err(Response::refusal(Status::BadRequest, "the request is cut short"));
            };
            length += count;
            // Parsing starts from the top each time, so it waits for the end of a line.
            if head[length - count..length].contains(&b'\n')
                && let Some(request) = parse(&head[..length], hosts)?
            {
                return Ok(request);
            }
        }
        Err(Response::refusal(Status::TooLarge, &format!("a request takes at most {MAX_HEAD_BYTES} bytes")))
    };
    timeout(READ_LIMIT, reading)
        .await
        .unwrap_or_else(|_| Err(Response::refusal(Status::Timeout, "the request took too long")))
}

/// `None` while it is incomplete.
fn parse(head: &[u8], hosts: &[String]) -> Result<Option<Request>, Response> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    let parsed = request
        .parse(head)
        .map_err(|error| Response::refusal(Status::BadRequest, &format!("this is not HTTP: {error}")));
    if parsed?.is_partial() {
        return Ok(None);
    }
    let mut named = request.headers.iter().filter(|header| header.name.eq_ignore_ascii_case("host"));
    let (Some(host), None) = (named.next(), named.next()) else {
        return Err(Response::refusal(Status::BadRequest, "a request needs one Host header"));
    };
    if !str::from_utf8(host.value).is_ok_and(|host| is_ours(host, hosts)) {
        let cause = "this node does not serve that host name\ntry: its IP address, or `peerq up --http-host NAME`";
        return Err(Response::refusal(Status::Forbidden, cause));
    }
    let Some(method @ ("GET" | "HEAD")) = request.method else {
        return Err(Response::refusal(Status::NotAllowed, "the page is read-only"));
    };
    let path = request.path.and_then(|target| target.split('?').next()).unwrap_or_default();
    Ok(Some(Request { path: path.into(), wants_body: method == "GET" }))
}

/// Another site can point a name of its own at this address, and then read the page through a visitor's browser. It
/// cannot do that with an IP address, or with a name that is ours.
fn is_ours(host: &str, names: &[String]) -> bool {
    let host = host.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok()).map_or(host, |(host, _)| host);
    let bracketed = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
    bracketed.is_some_and(|address| address.parse::<Ipv6Addr>().is_ok())
        || host.parse::<Ipv4Addr>().is_ok()
        || names.iter().any(|name| name.trim_end_matches('.').eq_ignore_ascii_case(host.trim_end_matches('.')))
}

impl Response {
    pub fn ok(kind: &'static str, body: Arc<[u8]>) -> Self {
        Self { status: Status::Ok, kind, body }
    }

    pub fn refusal(status: Status, cause: &str) -> Self {
        Self { status, kind: "text/plain; charset=utf-8", body: format!("{cause}\n").as_bytes().into() }
    }

    pub async fn send(self, mut stream: TcpStream, with_body: bool) {
        let status = match self.status {
            Status::Ok => "200 OK",
            Status::BadRequest => "400 Bad Request",
            Status::Forbidden => "403 Forbidden",
            Status::NotFound => "404 Not Found",
            Status::NotAllowed => "405 Method Not Allowed",
            Status::Timeout => "408 Request Timeout",
            Status::TooLarge => "431 Request Header Fields Too Large",
        };
        let (kind, length) = (self.kind, self.body.len());
        let head = format!(
            "HTTP/1.1 {status}\r\nContent-Type: {kind}\r\nContent-Length: {length}\r\nAllow: GET, HEAD\r\n\
             {SAFEGUARDS}Connection: close\r\n\r\n"
        );
        let writing = async {
            stream.set_nodelay(true)?;
            stream.write_all(head.as_bytes()).await?;
            stream.write_all(if with_body { &self.body } else { &[] }).await?;
            stream.shutdown().await
        };
        if let Ok(Ok(())) = timeout(WRITE_LIMIT, writing).await {
            // Closing with some of the request unread would reset the connection, and could lose the response.
            let mut rest = stream.take(MAX_HEAD_BYTES as u64);
            drop(timeout(CLOSE_LIMIT, tokio::io::copy(&mut rest, &mut tokio::io::sink())).await);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn only_addresses_and_our_own_names_are_served() {
        let is_served = |host: &str| is_ours(host, &["gpu1".into()]);
        assert!(["gpu1", "GPU1.:8080", "10.0.0.1", "10.0.0.1:80", "[::1]", "[::1]:8080"].into_iter().all(is_served));
        let others =
            ["", "gpu1.example", "xgpu1", "10.0.0.1.example", "example:80:80", "[example]", "gpu1:x", "gpu1@x"];
        assert!(!others.into_iter().any(is_served));
    }

    proptest! {
        #[test]
        fn a_damaged_request_is_served_only_if_its_host_still_stands(place in 0..40usize, byte: u8) {
            let mut head = *b"GET /metrics?a HTTP/1.1\r\nHost: gpu1\r\n\r\n ";
            head[place] = byte;
            let is_served = matches!(parse(&head, &["gpu1".into()]), Ok(Some(_)));
            prop_assert!(!is_served || head.windows(4).any(|name| name.eq_ignore_ascii_case(b"gpu1")));
        }
    }
}
