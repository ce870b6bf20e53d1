//! What is served, and to which requests.

use super::*;

#[test]
fn json_and_metrics_tell_the_cluster_and_no_script_environment_log_or_path() {
    let (_machine, cluster, address) = with_page(&[]);
    let node = &cluster[0];
    let options = ["submit", "--name", ODD_NAME, "--gpus", "2", "--output", "secret-path", "--comment", "secret"];
    let mut submit =
        node.command(&[&options[..], &["--", "sh", "-c", &format!("echo secret-log; {AWAIT_GO}")]].concat());
    let running = Outcome::of(submit.env("TOKEN", "secret-value")).ok().trim().to_string();
    node.await_state(&running, "running");
    node.finished(node.run(&["submit", "--name", "broken", "--", "/secret/command"]).ok().trim());
    node.submit(&["--gpus", "2"], "true");
    let states =
        |it: Value| format!("{} {} {}", it["jobs"][0]["state"], it["jobs"][1]["state"], it["recent"][0]["state"]);
    until_equal(|| states(get_json(&address, "/api/cluster")), r#""running" "pending" "failed""#);
    until("a reading", || {
        get(&address, "/metrics").contains("peerq_gpu_use_ratio{node=\"a\",gpu=\"0\",type=\"a100-40gb\"} 0.9\n")
    });

    let (snapshot, metrics) = (get_json(&address, "/api/cluster"), get(&address, "/metrics"));
    assert_eq!(snapshot["jobs"][0]["name"], ODD_NAME);
    assert!(snapshot["jobs"][1]["reason"].as_str().unwrap().contains("GPU"), "{snapshot}");
    let name = r#"name="<img src=x onerror=\"document.title='run'\">\\\"} 1\\npeerq_fake 1\\u{1b}""#;
    for part in ["peerq_jobs{state=\"pending\"} 1\n", "peerq_gpus{type=\"a100-40gb\",state=\"busy\"} 2\n", name] {
        assert!(metrics.contains(part), "{part} is not in:\n{metrics}");
    }
    for line in metrics.lines().filter(|line| !line.starts_with('#')) {
        let (name, value) = (line.split(['{', ' ']).next().unwrap(), line.rsplit(' ').next().unwrap());
        assert!(metrics.contains(&format!("# TYPE {name} gauge\n")) && value.parse::<f64>().is_ok(), "{line}");
    }
    let reports =
        [&running, &snapshot["recent"][0]["id"].to_string()].map(|id| get(&address, &format!("/api/report/{id}")));
    for served in reports.into_iter().chain([snapshot.to_string(), metrics]) {
        assert!(!served.contains("secret") && !served.contains("peerq-test-"), "{served}");
    }
}

#[test]
fn only_reads_under_a_known_host_name_are_served() {
    let (_machine, cluster, address) = with_page(&["--http-host", "peerq.lab.example"]);
    let status = |request: &str| exchange(&address, request.as_bytes()).get(9..12).unwrap_or_default().to_string();
    let with_host = |host: &str| format!("GET /metrics HTTP/1.1\r\nHost: {host}\r\n\r\n");
    for (request, expected) in [
        (with_host("localhost:8477"), "200"),
        (with_host("a"), "200"),
        (with_host("Peerq.Lab.Example"), "200"),
        (with_host("other.example:8477"), "403"),
        ("GET http://other.example/metrics HTTP/1.1\r\nHost: a\r\n\r\n".into(), "403"),
        (with_host("a\r\nHost: other.example"), "400"),
        (with_host(&"a".repeat(20_000)), "431"),
        ("GET / HTTP/1.0\r\n\r\n".into(), "400"),
        ("\u{0}\u{1}\n\n".into(), "400"),
        ("POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\n\r\n{}".into(), "405"),
    ] {
        assert_eq!(status(&request), expected, "{request:.80}");
    }
    for path in ["/../store.db", "/logs/11", "/api/report/11", "/api/report/x_y", "/api/report/99999999999999999999"] {
        assert!(request(&address, path).starts_with("HTTP/1.1 404 "), "{path}");
    }
    assert!(exchange(&address, b"HEAD / HTTP/1.1\r\nHost: a\r\n\r\n").ends_with("\r\n\r\n"));
    Outcome::of(&mut cluster.prepare("b", &["--http", &address]).up()).refused("give --http another address");
}

#[test]
fn visitors_who_say_nothing_are_bounded_and_hold_up_no_job() {
    let (_machine, cluster, address) = with_page(&[]);
    let silent: Vec<TcpStream> = (0..100).map(|_| TcpStream::connect(&address).unwrap()).collect();
    assert_eq!(cluster[0].run(&["run", "--", "echo", "served"]).ok(), "served\n");
    let was_admitted = |mut stream: &TcpStream| stream.read(&mut [0]).is_ok_and(|count| count == 1);
    // More than 32 only where the first ones ran out of time before the last had come.
    assert!((32..100).contains(&silent.iter().filter(|stream| was_admitted(stream)).count()));
    until("room again", || request(&address, "/").starts_with("HTTP/1.1 200 "));
}

#[test]
fn there_is_no_page_unless_it_is_asked_for() {
    let (_machine, mut cluster, address) = with_page(&[]);
    cluster[0].stop();
    cluster.nodes[0].arguments.retain(|word| word != "--http" && *word != address);
    cluster[0].start();
    assert!(TcpStream::connect(&address).is_err());
}
