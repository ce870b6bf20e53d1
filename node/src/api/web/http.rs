//! One GET or HEAD on each connection, within limits, and only under a host name of this node.

use std::{
    convert::Infallible,
    net::{Ipv4Addr, Ipv6Addr},
    time::Duration,
};

use http_body_util::Full;
use hyper::{
    Method, Request, StatusCode,
    body::{Bytes, Incoming},
    header::{HOST, HeaderValue},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use peerq_model::Error;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    sync::Notify,
    time::{sleep, timeout},
};

const MAX_HEAD_BYTES: usize = 16 << 10;
const MAX_HEADERS: usize = 64;
const READ_LIMIT: Duration = Duration::from_secs(5);
const WRITE_LIMIT: Duration = Duration::from_secs(30);
const CLOSE_LIMIT: Duration = Duration::from_secs(1);

/// The page may load nothing from elsewhere and run no inline script, whatever a job's name holds.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'";
const HEADERS: [(&str, &str); 5] = [
    ("content-security-policy", POLICY),
    ("x-content-type-options", "nosniff"),
    ("cross-origin-resource-policy", "same-origin"),
    ("cache-control", "no-store"),
    ("allow", "GET, HEAD"),
];
/// When a request comes too late, hyper only closes the connection.
const TIMED_OUT: &[u8] = b"HTTP/1.1 408 Request Timeout\r\nContent-Length: 0\r\nConnection: close\r\n\r\n";

pub type Response = hyper::Response<Full<Bytes>>;

/// Serves one connection. `route` gets the path of a request that passed the checks, without its query.
pub async fn serve(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    hosts: &[String],
    route: impl AsyncFn(&str) -> Response,
) {
    let answered = Notify::new();
    let service = service_fn(|request: Request<Incoming>| {
        let (route, answered) = (&route, &answered);
        async move {
            let response = match check(&request, hosts) {
                Ok(()) => route(request.uri().path()).await,
                Err((status, error)) => refusal(status, &error),
            };
            answered.notify_one();
            Ok::<_, Infallible>(response)
        }
    });
    let connection = http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .title_case_headers(true)
        .max_headers(MAX_HEADERS)
        .max_header_size(MAX_HEAD_BYTES)
        .timer(TokioTimer::new())
        .header_read_timeout(READ_LIMIT)
        .serve_connection(TokioIo::new(&mut stream), service);
    let is_late = tokio::select! {
        result = connection => result.is_err_and(|error| error.is_timeout()),
        () = async { answered.notified().await; sleep(WRITE_LIMIT).await } => return,
    };
    let closing = async {
        if is_late {
            stream.write_all(TIMED_OUT).await?;
            stream.shutdown().await?;
        }
        // Closing with some of the request unread would reset the connection, and could lose the response.
        tokio::io::copy(&mut stream.take(MAX_HEAD_BYTES as u64), &mut tokio::io::sink()).await
    };
    drop(timeout(CLOSE_LIMIT, closing).await);
}

fn check(request: &Request<Incoming>, hosts: &[String]) -> Result<(), (StatusCode, Error)> {
    let mut named = request.headers().get_all(HOST).iter();
    let (Some(host), None) = (named.next(), named.next()) else {
        return Err((StatusCode::BAD_REQUEST, Error::invalid("a request needs exactly one Host header")));
    };
    let in_target = request.uri().authority().is_none_or(|host| is_ours(host.as_str(), hosts));
    if !in_target || !str::from_utf8(host.as_bytes()).is_ok_and(|host| is_ours(host, hosts)) {
        let error = Error::denied("this node does not serve that host name");
        Err((StatusCode::FORBIDDEN, error.remedy("use its IP address, or `peerq up --http-host NAME`")))
    } else if ![Method::GET, Method::HEAD].contains(request.method()) {
        Err((StatusCode::METHOD_NOT_ALLOWED, Error::denied("the page is read-only")))
    } else {
        Ok(())
    }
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

pub fn ok(content_type: &'static str, body: impl Into<Bytes>) -> Response {
    let mut response = Response::new(Full::new(body.into()));
    for (name, value) in HEADERS.into_iter().chain([("content-type", content_type)]) {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

pub fn refusal(status: StatusCode, error: &Error) -> Response {
    let mut response = ok("text/plain; charset=utf-8", format!("{error}\n"));
    *response.status_mut() = status;
    response
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Sends the bytes to a server that answers with the path, and returns all that comes back.
    fn exchange(request: &[u8]) -> String {
        let (mut client, server) = tokio::io::duplex(MAX_HEAD_BYTES * 4);
        tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(async {
            client.write_all(request).await.unwrap();
            if !request.is_empty() {
                client.shutdown().await.unwrap();
            }
            serve(server, &["gpu1".into()], async |path| ok("text/plain", path.to_string())).await;
            let mut response = String::new();
            client.read_to_string(&mut response).await.unwrap();
            response
        })
    }

    #[test]
    fn a_request_beyond_a_limit_is_refused() {
        let status = |headers: String| exchange(format!("GET / HTTP/1.1\r\nHost: gpu1\r\n{headers}\r\n").as_bytes());
        assert!(status("A: b\r\n".repeat(MAX_HEADERS - 1)).starts_with("HTTP/1.1 200 "));
        assert!(status("A: b\r\n".repeat(MAX_HEADERS)).starts_with("HTTP/1.1 431 "));
        assert!(status(format!("A: {}\r\n", "b".repeat(MAX_HEAD_BYTES - 100))).starts_with("HTTP/1.1 200 "));
        assert!(status(format!("A: {}\r\n", "b".repeat(MAX_HEAD_BYTES))).starts_with("HTTP/1.1 431 "));
        assert!(exchange(b"").starts_with("HTTP/1.1 408 "));
    }

    #[test]
    fn answers_and_refusals_carry_the_security_headers() {
        for (start, status) in [("HEAD /a HTTP/1.1\r\nHost: gpu1", "200"), ("GET / HTTP/1.1\r\nHost: other", "403")] {
            let response = exchange(format!("{start}\r\n\r\n").as_bytes());
            assert_eq!((&response[9..12], response.ends_with("\r\n\r\n")), (status, status == "200"));
            for header in ["Content-Security-Policy: default-src 'none';", "nosniff", "Connection: close"] {
                assert!(response.contains(header), "{response}");
            }
        }
    }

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
            let is_served = exchange(&head).get(9..12) == Some("200");
            prop_assert!(!is_served || head.windows(4).any(|name| name.eq_ignore_ascii_case(b"gpu1")));
        }
    }
}
