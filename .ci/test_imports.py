"""Runs imports.py on small crates with planted faults."""

import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

LAYERED = {
    "src/lib.rs": "mod high; mod low; pub use high::High;",
    "src/high/mod.rs": "mod part; pub use part::High;",
    "src/high/part.rs": "use crate::low::{self, Low};\npub struct High(Low);",
    "src/low/mod.rs": "mod a; mod b; pub use a::Low;",
    "src/low/a.rs": "pub struct Low;",
    "src/low/b.rs": "",
}


def check(changes: dict[str, str], crate: str = "node") -> str:
    """Returns the complaints about LAYERED with these files changed."""
    with tempfile.TemporaryDirectory() as root:
        for name, text in {"Cargo.toml": "", **LAYERED, **changes}.items():
            file = Path(root, crate, name)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
        command = [sys.executable, str(Path(__file__).resolve().with_name("imports.py")), crate]
        result = subprocess.run(command, cwd=root, capture_output=True, text=True, check=False)
    return result.stdout + result.stderr if result.returncode else ""


class Imports(unittest.TestCase):
    def test_a_circle_is_followed_through_reexports_and_named_by_line(self) -> None:
        self.assertEqual(check({}), "")
        found = check({"src/low/b.rs": "\nuse crate::{High as Other};"})
        self.assertIn("node/src/low/b.rs:2 uses crate::High, from node/src/high/part.rs", found)
        self.assertIn("node/src/high/part.rs:1 uses crate::low::Low, from node/src/low/a.rs", found)

    def test_inline_paths_and_globs_count(self) -> None:
        for text in ("fn f(_: super::super::high::High) {}", "use crate::*; fn f(_: High) {}"):
            self.assertIn("an import circle in node/src:", check({"src/low/b.rs": text}))

    def test_tests_comments_and_strings_do_not_count(self) -> None:
        text = '// crate::High\nconst A: &str = "crate::High";\n#[cfg(test)]\nmod tests { use crate::High; }\n'
        self.assertEqual(check({"src/low/b.rs": text}), "")
        self.assertIn("circle", check({"src/low/b.rs": text + "use crate::High;"}))

    def test_siblings_may_form_a_circle_but_not_with_their_parent_or_at_the_root(self) -> None:
        siblings = {"src/low/a.rs": "pub struct Low(super::b::B);", "src/low/b.rs": "pub struct B(super::Low);"}
        self.assertEqual(check(siblings), "")
        parent = {"src/low/mod.rs": "mod a; pub use a::Low; struct P(Low);", "src/low/a.rs": "struct Low(super::P);"}
        self.assertIn("an import circle in node/src/low:", check(parent))
        root = {"src/lib.rs": "mod low; mod x; mod y;", "src/x.rs": "struct X(crate::y::Y);"}
        self.assertIn("an import circle in node/src:", check({**root, "src/y.rs": "struct Y(crate::x::X);"}))

    def test_clients_may_use_the_engine_only_in_tests(self) -> None:
        self.assertIn("peerq-placement", check({"Cargo.toml": "[dependencies]\npeerq-placement = '1'"}, "cli"))
        self.assertEqual(check({"Cargo.toml": "[dev-dependencies]\npeerq-placement = '1'"}, "cli"), "")

    def test_only_the_adapter_names_raft(self) -> None:
        self.assertIn("names the crate `raft`", check({"src/low/b.rs": "pub use raft::Config;"}, "placement"))
        adapter = {"src/lib.rs": "mod ledger { mod consensus; }", "src/ledger/consensus/mod.rs": "use raft::Config;"}
        self.assertEqual(check(adapter, "placement"), "")


if __name__ == "__main__":
    unittest.main()
