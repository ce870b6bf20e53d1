//! Commands that are refused, with the cause, and that leave nothing behind.

use serde_json::json;

use crate::support::Cluster;

fn check_refusals(cluster: &Cluster, cases: &[(&str, &str)]) {
    for (command, cause) in cases {
        cluster[0].run(&command.split(' ').collect::<Vec<_>>()).refused(cause);
    }
    assert_eq!(cluster[0].json(&["jobs", "--all"]), json!([]));
}

#[test]
fn bad_options_and_numbers_are_refused() {
    let cases = [
        ("submit --cpu 2 -- true", "--cpus"),
        ("submit --mem 4X -- true", "not a unit of size"),
        ("submit --time 5x -- true", "not a unit of time"),
        ("submit --cpus 0 -- true", "--cpus"),
        ("submit --cpus -1 -- true", "--cpus"),
        ("submit --cpus 99999999999999999999 -- true", "--cpus"),
        ("submit --mem 0 -- true", "between 1M and 1024T"),
        ("submit --mem -4G -- true", "positive size"),
        ("submit --mem 99999999999999999999G -- true", "between 1M and 1024T"),
        ("submit --time 0 -- true", "between 1s and 3650d"),
        ("submit --gpus -1 -- true", "count from 0 to 1024"),
        ("submit --array 5-1 -- true", "must rise"),
        ("submit --array 1-5,3-9 -- true", "do not overlap"),
        ("submit --array 1-5%0 -- true", "at least 1"),
        ("submit --array 0-1000000 -- true", "the limit is 1000000"),
        ("submit --priority 1001 -- true", "-1000..=1000"),
        ("submit --lease 1s -- true", "from 2s to 24h"),
        ("submit --on-lost again -- true", "retry, wait, race"),
        ("submit", "nothing to run"),
        ("run --array 1-2 -- true", "use `peerq submit`"),
        ("show eleven", "the number that `peerq submit` printed"),
        ("wait 991", "there is no job 991"),
        ("logs 18446744073709551615", "there is no job"),
    ];
    check_refusals(&Cluster::of(1), &cases);
}

#[test]
fn what_is_no_script_is_refused() {
    let cluster = Cluster::of(1);
    cluster.write("empty.sh", "\u{feff}\r\n");
    cluster.write("data", [1, 0, 2]);
    let cases = [
        ("submit missing.sh", "cannot read the script missing.sh"),
        ("submit empty.sh", "is empty"),
        ("submit data", "is not text"),
        ("submit /bin/true", "`peerq submit -- /bin/true`"),
        ("submit /dev/zero", "too large"),
        ("submit .", "Is a directory"),
    ];
    check_refusals(&cluster, &cases);
}

#[test]
fn a_job_that_no_node_could_run_is_told_the_largest_there_is() {
    let mut cluster = Cluster::of(1);
    cluster.add("big", &["--cpus", "8", "--mem", "2G"]);
    let cases = [
        ("submit --cpus 9 -- true", "it needs 9 cores and the largest, big, has 8 cores"),
        ("submit --mem 5G -- true", "it needs 5G of memory and the largest, a, has 4G"),
        ("submit --cpus 8 --mem 3G -- true", "the largest that has the rest, big, has 2G"),
        ("submit --cpus 8 --on a -- true", "none of the nodes named by --on"),
        ("submit --on c -- true", "one of a, big"),
        ("run --gpus 1 -- true", "it needs 1 GPU and they have none"),
    ];
    check_refusals(&cluster, &cases);
}
