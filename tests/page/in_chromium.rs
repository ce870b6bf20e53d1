//! One visit to the page, as a browser takes seconds to start.

use super::*;

#[test]
fn the_page_follows_the_cluster_on_a_desk_and_on_a_phone() {
    let Some(mut browser) = Browser::start() else { return };
    let (_machine, mut cluster, address) = with_page(&[]);
    cluster.add("b", &[]);
    browser.resize(1280, 900, false);
    browser.open(&format!("http://{address}/"));
    browser.await_text("#free", "a100-40gb3 of 3");
    browser.await_text("#health", "2 of 2 nodes up");

    // All that follows must show with no reload.
    let running = cluster[1].submit(&["--name", ODD_NAME, "--gpus", "2"], AWAIT_GO);
    cluster[1].await_state(&running, "running");
    let waiting = cluster[1].submit(&["--name", "next-in-line", "--gpus", "2"], "true");
    browser.await_text("#free", "a100-40gb1 of 3");
    browser.await_text("#waiting", cluster[0].show(&waiting)["reason"].as_str().unwrap());
    browser.await_text("#running", "<img src=x onerror=");
    browser.await_text("#idle", "1 of 2 GPUs for ");
    assert_eq!(["#map .busy.gpu", "#map .idle.gpu", "#map .free.gpu"].map(|it| browser.count(it)), [1, 1, 1]);

    browser.value("document.querySelector('#map a.idle').click()");
    browser.await_text("dialog[open]", "It held 2 GPUs and used 1");
    browser.await_text("dialog[open] code", "--gpus 1");
    assert!(browser.count("dialog svg path").as_u64() >= Some(4));
    assert_eq!((browser.count("img"), browser.value("document.title")), (0.into(), "Peerq".into()));
    browser.value("document.getElementById('close').click()");

    let background =
        |browser: &mut Browser| browser.value("+getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]");
    assert!(background(&mut browser).as_u64() > Some(200));
    browser.resize(360, 740, true);
    assert!(background(&mut browser).as_u64().unwrap() < 50);
    assert_eq!(browser.value("document.documentElement.scrollWidth"), 360);

    browser.value("{ const box = document.getElementById('filter'); box.value = 'NEXT-in'; box.oninput() }");
    assert_eq!([browser.count("#waiting a"), browser.count("#running a")], [1, 0]);
    cluster[1].kill();
    browser.await_text("#health", "Node b is down");
    cluster[0].kill();
    browser.await_text("#live", "No answer since");
    cluster[0].start();
    browser.await_text("#live", "Live");

    let elsewhere =
        "performance.getEntriesByType('resource').filter(it => !it.name.startsWith(location.origin)).length";
    assert_eq!(browser.value(elsewhere), 0);
    assert_eq!(browser.errors, [Value::Null; 0]);
}
