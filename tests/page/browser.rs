//! Headless Chromium, driven over its debugging pipe. It can resolve no name, so it reaches only loopback.

use std::{
    io::{BufRead, BufReader, Write},
    os::unix::process::CommandExt,
    path::Path,
    process::{Child, Command, Stdio},
    sync::mpsc::{Receiver, channel},
    thread,
};

use nix::{
    sys::signal::{Signal, killpg},
    unistd::Pid,
};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{PATIENCE, skip, until_equal};

const START: &str = "exec chromium --headless --no-sandbox --disable-gpu --remote-debugging-pipe --hide-scrollbars \
    --no-proxy-server --disable-background-networking --disable-component-update --disable-crash-reporter \
    --host-resolver-rules='MAP * ~NOTFOUND, EXCLUDE 127.*' --user-data-dir=\"$HOME\" 3<&0 4>&1 </dev/null >/dev/null";

pub struct Browser {
    process: Child,
    messages: Receiver<Value>,
    session: Option<String>,
    calls: u64,
    /// Uncaught exceptions, and what the page's own policy blocked.
    pub errors: Vec<Value>,
    _profile: TempDir,
}

impl Browser {
    /// `None` where the test must be skipped.
    pub fn start() -> Option<Self> {
        if !std::env::split_paths(&std::env::var_os("PATH")?).any(|dir| dir.join("chromium").exists()) {
            skip("chromium");
            return None;
        }
        let profile = tempfile::tempdir().unwrap();
        let mut command = Command::new("sh");
        command.args(["-c", START]).env("HOME", profile.path()).env("TMPDIR", profile.path()).process_group(0);
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let ((sender, messages), output) = (channel(), BufReader::new(process.stdout.take().unwrap()));
        let mut parsed = output.split(0).map_while(|message| serde_json::from_slice::<Value>(&message.ok()?).ok());
        thread::spawn(move || parsed.try_for_each(|message| sender.send(message)));
        let mut browser = Self { process, messages, session: None, calls: 0, errors: Vec::new(), _profile: profile };
        let target = browser.call("Target.createTarget", json!({"url": "about:blank"}))["targetId"].clone();
        let attached = browser.call("Target.attachToTarget", json!({"targetId": target, "flatten": true}));
        browser.session = attached["sessionId"].as_str().map(Into::into);
        browser.call("Runtime.enable", json!({}));
        browser.call("Log.enable", json!({}));
        Some(browser)
    }

    #[track_caller]
    pub fn call(&mut self, method: &str, parameters: Value) -> Value {
        self.calls += 1;
        let mut request = json!({"id": self.calls, "method": method, "params": parameters});
        self.session.iter().for_each(|session| request["sessionId"] = json!(session));
        write!(self.process.stdin.as_ref().unwrap(), "{request}\0").unwrap();
        loop {
            let message = self.messages.recv_timeout(PATIENCE).expect("Chromium does not answer");
            if message["id"] == self.calls {
                assert!(message["error"].is_null(), "{method}: {message}");
                return message["result"].clone();
            } else if message["method"] == "Runtime.exceptionThrown"
                || message["params"]["entry"]["source"] == "security"
            {
                self.errors.push(message);
            }
        }
    }

    pub fn open(&mut self, url: &str) {
        self.call("Page.navigate", json!({"url": url}));
    }

    pub fn resize(&mut self, width: u32, height: u32, is_dark: bool) {
        let size = json!({"width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < 600});
        self.call("Emulation.setDeviceMetricsOverride", size);
        let scheme = json!({"name": "prefers-color-scheme", "value": if is_dark { "dark" } else { "light" }});
        self.call("Emulation.setEmulatedMedia", json!({"features": [scheme]}));
    }

    /// The value of a JavaScript expression, or null if it throws.
    #[track_caller]
    pub fn value(&mut self, expression: &str) -> Value {
        let parameters = json!({"expression": expression, "returnByValue": true, "awaitPromise": true});
        self.call("Runtime.evaluate", parameters)["result"]["value"].clone()
    }

    pub fn count(&mut self, selector: &str) -> Value {
        self.value(&format!("document.querySelectorAll({selector:?}).length"))
    }

    #[track_caller]
    pub fn await_text(&mut self, selector: &str, part: &str) {
        let expression = format!("document.querySelector({selector:?}).textContent");
        let mut text = || self.value(&expression).as_str().unwrap_or_default().to_string();
        until_equal(|| Some(text()).filter(|text| !text.contains(part)), None::<String>);
    }

    pub fn photograph(&mut self, path: &Path) {
        let picture = self.call("Page.captureScreenshot", json!({}));
        std::fs::write(path, data_encoding::BASE64.decode(picture["data"].as_str().unwrap().as_bytes()).unwrap())
            .unwrap();
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _already_gone = killpg(Pid::from_raw(self.process.id() as i32), Signal::SIGKILL);
        drop(self.process.wait());
    }
}
