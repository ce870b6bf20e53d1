#!/usr/bin/env python3
"""Checks that every crate in the binary may be shipped under Peerq's licence. With --notices, prints their notices."""

import doctest
import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

Crate = dict[str, Any]

# Each asks only that its notice be kept.
ALLOWED = {"0BSD", "Apache-2.0", "BSD-2-Clause", "BSD-3-Clause", "ISC", "MIT", "Unicode-3.0", "Unlicense", "Zlib"}


def is_allowed(expression: str) -> bool:
    """Whether an SPDX expression can be met with allowed licences alone.

    >>> [is_allowed(it) for it in ["MIT/Apache-2.0", "GPL-3.0 OR MIT", "(MPL-2.0 OR MIT) AND ISC"]]
    [True, True, True]
    >>> [is_allowed(it) for it in ["", "GPL-3.0", "(MIT OR ISC) AND MPL-2.0", "MIT WITH Odd-clause"]]
    [False, False, False, False]
    """
    operators = {"(": "(", ")": ")", "/": "or", "OR": "or", "AND": "and", "WITH": "and"}
    words = re.findall(r"[()/]|[^\s()/]+", expression)
    # Every word becomes an operator, True or False, so none of a crate's own text is evaluated.
    return bool(eval(" ".join(operators.get(word, str(word in ALLOWED)) for word in words) or "False"))


def cargo(*words: str) -> str:
    return subprocess.check_output(["cargo", *words, "--locked"], cwd=Path(__file__).parent.parent, text=True)


def shipped() -> list[Crate]:
    tree = cargo("tree", "--package=peerq", "--edges=normal,no-proc-macro", "--prefix=none", "--format={p}")
    names = {tuple(line.split()[:2]) for line in tree.splitlines()}
    packages = json.loads(cargo("metadata", "--format-version=1", "--filter-platform=host-tuple"))["packages"]
    crates = [crate for crate in packages if (crate["name"], "v" + crate["version"]) in names]
    assert len(crates) == len(names), "cargo metadata leaves out a crate that cargo tree lists"
    return crates


def print_notices(crates: list[Crate]) -> None:
    holders: dict[str, list[str]] = {}
    for crate in crates:
        files = sorted(Path(crate["manifest_path"]).parent.iterdir())
        files = [it for it in files if it.is_file() and re.match("(UN)?LICEN[CS]E|COPY|NOTICE", it.name.upper())]
        bare = f"{crate['license']}, by {', '.join(crate['authors']) or 'its authors'}. The crate includes no text."
        for text in [file.read_text(errors="replace") for file in files] or [bare]:
            holders.setdefault(text.strip(), []).append(f"{crate['name']} {crate['version']}")
    for text, names in holders.items():
        print("=" * 80, ", ".join(names), "", text, "", sep="\n")


if doctest.testmod().failed:
    sys.exit(1)
crates = shipped()
refused = [f"{it['name']} {it['version']} ({it['license']})" for it in crates if not is_allowed(it["license"] or "")]
if refused:
    sys.exit(f"not known to allow shipping: {', '.join(refused)}\ntry: another crate, or read the licence and allow it")
if sys.argv[1:] == ["--notices"]:
    print_notices([crate for crate in crates if crate["source"]])
else:
    print(f"the licences of all {len(crates)} crates in the binary allow shipping it")
