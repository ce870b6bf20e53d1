#!/usr/bin/env python3
"""Turns a copy of the source into a later release, by the steps of docs/internals/format.md.

The job option `--planted TEXT` reaches the job as $PLANTED through the supervisor, and `show` prints it. A user's rule
gains the key `planted`, and every summary of a job gains a field that only the later release fills in.
"""

import re
import sys
from pathlib import Path

ROOT = Path(sys.argv[1])


def replace(path: str, pattern: str, new: str) -> None:
    text, count = re.subn(pattern, new, (ROOT / path).read_text(), count=1, flags=re.DOTALL)
    if count == 0:
        sys.exit(f"{path} no longer has {pattern!r}\ntry: bring {__file__} in line with it")
    (ROOT / path).write_text(text)


def add_field(path: str, struct: str, field: str) -> None:
    replace(path, rf"(pub struct {struct} \{{\n.*?\n)(    pub unknown: Unknown,\n)?\}}", rf"\1    {field},\n\2}}")


replace("Cargo.toml", r'\nversion = "([^"]*)"', r'\nversion = "\1-later"')

# `Request`, `Rule` and `Summary` are in `FIELD_COUNTS` already.

add_field("placement/model/src/job.rs", "Request", "pub planted: Option<String>")
replace("placement/model/src/lib.rs", r"(CAPABILITIES: &\[&str\] = &\[)", r'\1"planted", ')
add_field("cli/src/commands/job_options/scheduling.rs", "Scheduling", "#[arg(long)] planted: Option<String>")
replace(
    "cli/src/commands/job_options/scheduling.rs",
    r"let class = spec\.class\(\);",
    r"spec.request.planted = self.planted.clone(); \g<0>"
    r' class.needs.capabilities.extend(self.planted.map(|_| "planted".into()));',
)

add_field("node/supervisor/src/protocol.rs", "Launch", "pub planted: Option<String>")
replace("node/src/execution/launch.rs", r"\n +protocol::Launch \{", r"\g<0> planted: info.request.planted.clone(),")
replace(
    "node/supervisor/src/server/run.rs",
    r"pub fn new\(launch: Launch\) -> Self \{",
    r"pub fn new(mut launch: Launch) -> Self {"
    r' launch.node_env.extend(launch.planted.take().map(|it| (b"PLANTED".to_vec().into(), it.into_bytes().into())));',
)

add_field("node/api/src/views.rs", "JobView", "pub planted: Option<String>")
replace("node/src/api/views/jobs.rs", r"\n        JobView \{", r"\g<0> planted: request.planted.clone(),")

add_field("placement/model/src/summary.rs", "Summary", "pub planted: bool")
replace("placement/model/src/summary.rs", r"fn of_new_job.*?\n +Self \{", r"\g<0> planted: false,")
replace("placement/src/ledger/job/summary.rs", r"\n +Summary \{", r"\g<0> planted: true,")
replace("node/src/history/migrated.rs", r"= Summary \{", r"\g<0> planted: false,")

add_field("placement/model/src/rule.rs", "Rule", "pub planted: Option<u32>")
replace("node/api/src/rules.rs", r"RuleKind::User =>[\s{]*&\[", r'\g<0>"planted", ')
replace("node/api/src/rules.rs", r'"shares" => ', r'"planted" => rule.planted = count(1)?, \g<0>')
replace("node/api/src/rules.rs", r'\("shares", ', r'("planted", number(rule.planted)), \g<0>')
