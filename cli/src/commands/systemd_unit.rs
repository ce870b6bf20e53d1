//! The text of the node's systemd unit. Each setting is one that systemd 219 knows, or can do without.

use anyhow::{Result, bail};
use peerq_model::Error;
use peerq_node::UNIT_VARIABLE;

use crate::client::SYSTEM_DIR;

pub const NAME: &str = "peerq.service";
pub const PATH: &str = "/etc/systemd/system/peerq.service";

/// `options` follow `up`, and come from [`quote`] or [`options_in`].
pub fn text(program: &str, options: &str) -> String {
    format!(
        r#"# `peerq install` rewrites this file. Make your own changes with `systemctl edit peerq`.
[Unit]
Description=Peerq node
Documentation=man:peerq(1)
Wants=network-online.target
After=network-online.target nss-user-lookup.target remote-fs.target

[Service]
Type=notify
Environment={UNIT_VARIABLE}={NAME}
ExecStart={program} up{options}
Restart=on-failure
RestartSec=5
TimeoutStartSec=10min
LimitMEMLOCK=infinity
TasksMax=infinity
# Jobs and their supervisor outlive the daemon, in cgroups that the supervisor makes.
Delegate=yes
KillMode=process
# At shutdown a supervisor whose folder is gone kills its jobs. They count as lost, not as failed, and are retried.
ExecStopPost=/bin/sh -c 'test "$$(systemctl is-system-running)" != stopping || rm -rf {SYSTEM_DIR}/supervisor-*'

[Install]
WantedBy=multi-user.target
"#
    )
}

pub fn options_in(text: &str) -> &str {
    let command = text.lines().find_map(|line| line.strip_prefix("ExecStart="));
    command.and_then(|command| command.split_once(" up")).map_or("", |(_, options)| options)
}

/// The quoted options of `stated`, after those of `former` that it does not give again.
pub fn merge_options(former: &str, stated: &str) -> String {
    // A quote inside a word is escaped, so this never cuts one.
    const START: &str = " \"--";
    let is_kept =
        |option: &&str| !option.split_once('=').is_some_and(|it| stated.contains(&format!("{START}{}=", it.0)));
    let mut parts = former.split(START);
    let unquoted = parts.next().unwrap_or_default();
    parts.filter(is_kept).fold(unquoted.to_string(), |merged, option| merged + START + option) + stated
}

/// Each word with a space before it, and such that systemd expands nothing in it.
pub fn quote(words: &[String]) -> Result<String> {
    if let Some(word) = words.iter().find(|word| word.contains(char::is_control)) {
        let cause = format!("{word:?} has a control character, which a unit cannot hold");
        bail!(Error::invalid(cause).remedy("a name without control characters"));
    }
    let escape = |word: &str| word.replace('\\', r"\\").replace('"', "\\\"").replace('%', "%%").replace('$', "$$");
    Ok(words.iter().map(|word| format!(" \"{}\"", escape(word))).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_option_that_is_given_again_replaces_only_itself() {
        let quoted = |words: &[&str]| quote(&words.iter().map(|word| word.to_string()).collect::<Vec<_>>()).unwrap();
        let config = "--config=/a \"--cpus=1";
        let former = quoted(&["--cpus=2", config, "--http=[::1]:80", "--http-host=a", "--http-host=b"]);
        assert_eq!(merge_options(&former, ""), former);
        assert_eq!(
            merge_options(&former, &quoted(&["--cpus=4", "--http-host=c"])),
            quoted(&[config, "--http=[::1]:80", "--cpus=4", "--http-host=c"])
        );
    }

    #[test]
    fn options_are_quoted_and_found_again() {
        let options = quote(&["--cpus=2".into(), r#"--config=/a up/"100%" $\"#.into()]).unwrap();
        assert_eq!(options, r#" "--cpus=2" "--config=/a up/\"100%%\" $$\\""#);
        assert_eq!(options_in(&text("/usr/bin/peerq", &options)), options);
        assert_eq!(options_in(&text("/usr/bin/peerq", "")), "");
        assert!(quote(&["--config=/a\nExecStartPre=/b".into()]).is_err());
    }
}
