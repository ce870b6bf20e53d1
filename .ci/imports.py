#!/usr/bin/env python3
"""Checks that imports run one way. Run it in the repository's root, with crate folders to check only those.

A file depends on the files that define the items it names, whatever re-exports lie between. `mod x;` and a mere
`pub use` are no dependency, and test code is ignored. Within each folder, a subfolder counts as one node.

Plain files of one folder may form a circle, since they are the parts of one module. A circle is an error if it takes
in a subfolder or the folder's own `mod.rs` or `lib.rs`, or lies at the root of a crate that has folders.
"""

import re
import sys
import tomllib
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

ENGINE = "peerq-placement"
CRATES_WITHOUT_ENGINE = ("node/api", "cli")
RAFT_ADAPTER = Path("placement/src/ledger/consensus")
RAFT_CRATES = ("raft", "protobuf")

TOKEN = re.compile(
    r"""//[^\n]* | /\*.*?\*/ | [bc]?r(\#*)".*?"\1 | [bc]?"(?:\\.|[^"\\])*" | b?'(?:\\.[^']*|[^'\\])' | '\w+
    | (?P<code>\w+ | :: | \.\. | \S)""",
    re.VERBOSE | re.DOTALL,
)
ITEM_KEYWORDS = {"struct", "enum", "union", "trait", "type", "fn", "const", "static"}
BLOCK_KEYWORDS = {"fn", "impl", "mod", "struct", "enum", "trait", "use", "type", "const", "static"}
PARENT = "mod.rs"

Names = tuple[str, ...]


@dataclass(eq=False)
class Module:
    file: Path
    parent: "Module | None"
    children: dict[str, "Module"] = field(default_factory=dict)
    items: set[str] = field(default_factory=set)
    imports: dict[str, list[Names]] = field(default_factory=lambda: defaultdict(list))
    globs: list[Names] = field(default_factory=list)
    # Each path in the code or in a private `use`, with its line.
    mentions: list[tuple[Names, int]] = field(default_factory=list)

    def walk(self) -> Iterator["Module"]:
        yield self
        for child in self.children.values():
            yield from child.walk()


@dataclass(frozen=True)
class Edge:
    source: Path
    line: int
    name: str
    target: Path


class Parser:
    """Reads the modules of one file, and of the files that it declares."""

    def __init__(self, file: Path) -> None:
        text, line, offset = file.read_text(), 1, 0
        self.words: list[str] = []
        self.lines: list[int] = []
        self.at = 0
        for match in TOKEN.finditer(text):
            if match["code"]:
                line, offset = line + text.count("\n", offset, match.start()), match.start()
                self.words.append(match["code"])
                self.lines.append(line)

    def peek(self, ahead: int = 0) -> str:
        return self.words[self.at + ahead] if 0 <= self.at + ahead < len(self.words) else ""

    def take(self) -> str:
        self.at += 1
        return self.peek(-1)

    def skip_item(self) -> None:
        """Passes over one item, field or statement."""
        depth, is_block = 0, False
        while self.peek() and (depth or self.peek() not in ")]}"):
            word = self.take()
            depth += (word in "([{") - (word in ")]}")
            is_block |= word in BLOCK_KEYWORDS
            if depth == 0 and (word in ";}" or (word == "," and not is_block)):
                return

    def use_tree(self, path: Names) -> Iterator[tuple[str, Names, int]]:
        """Yields the local name, path and line of each leaf."""
        while self.peek() not in ("", ",", ";", "{", "}", "as"):
            word = self.take()
            if word != "::" and (word != "self" or not path):
                path += (word,)
        line = self.lines[self.at - 1]
        if self.peek() == "{":
            while self.take() not in ("", "}"):
                yield from self.use_tree(path) if self.peek() != "}" else ()
        elif self.peek() == "as":
            self.take()
            yield self.take(), path, line
        elif path:
            yield path[-1], path, line

    def use(self, module: Module) -> None:
        is_public = self.peek(-2) in ("pub", ")")
        for name, path, line in self.use_tree(()):
            if name == "*":
                module.globs.append(path[:-1])
            else:
                module.imports[name].append(path)
                module.mentions += [] if is_public else [(path, line)]

    def child(self, module: Module, folder: Path) -> None:
        name = self.take()
        if self.take() == "{":
            module.children[name] = self.module(Module(module.file, module), folder / name)
        for file in (folder / f"{name}.rs", folder / name / PARENT):
            if name not in module.children and file.exists():
                module.children[name] = Parser(file).module(Module(file, module), folder / name)

    def module(self, module: Module, folder: Path) -> Module:
        depth = 0
        while depth >= 0 and self.peek():
            if "".join(self.words[self.at : self.at + 7]) in ("#[cfg(test)]", "#[cfg(all(test"):
                self.skip_item()
                continue
            before, word = self.peek(-1), self.take()
            depth += (word in "([{") - (word in ")]}")
            if word == "use" and self.peek() != "<":
                self.use(module)
            elif word == "mod":
                self.child(module, folder)
            elif word in ITEM_KEYWORDS and depth == 0 and self.peek() not in ITEM_KEYWORDS:
                module.items.add(self.take())
            elif word == "macro_rules":
                module.items.add(self.peek(1))
            elif word.isidentifier() and before not in (".", "::", "fn", "let") and self.peek() != ":":
                path, line = [word], self.lines[self.at - 1]
                while self.peek() == "::" and self.peek(1).isidentifier():
                    self.take()
                    path.append(self.take())
                # A lone word in lower case is a variable, unless it is called.
                if len(path) > 1 or word[0].isupper() or self.peek() in ("(", "!", "::"):
                    module.mentions.append((tuple(path), line))
        return module


def resolve(module: Module, path: Names, seen: frozenset[tuple[Module, str]] = frozenset()) -> Module | Path | None:
    """The module that a path names, or the file that defines its item, or `None` if it is outside the crate."""
    if not path:
        return module
    name, rest = path[0], path[1:]
    if name == "self":
        return resolve(module, rest, seen)
    if name in ("super", "crate") and module.parent:
        return resolve(module.parent, rest if name == "super" else path, seen)
    if name == "crate":
        return resolve(module, rest, seen)
    # A function may share its name with a module, and only the module can have more after it.
    if rest and name in module.children:
        return resolve(module.children[name], rest, seen)
    if name in module.items and (not rest or name[0].isupper()):
        return module.file
    if (module, name) in seen:
        return None
    seen |= {(module, name)}
    for imported in module.imports.get(name, []):
        if found := resolve(module, imported + rest, seen):
            return found
    if name in module.children:
        return module.children[name]
    for glob in module.globs:
        source = resolve(module, glob, seen)
        if isinstance(source, Module) and (found := resolve(source, path, seen)):
            return found
    return None


def position(file: Path, source: Path) -> Names:
    """A file's place in the crate's tree, in which `a.rs` beside a folder `a` is `a/mod.rs`."""
    *folders, name = file.relative_to(source).parts
    if not folders and name in ("lib.rs", "main.rs"):
        return (PARENT,)
    has_parts = any(part.stem != "tests" for part in file.with_suffix("").glob("*"))
    return (*folders, file.stem, PARENT) if has_parts else (*folders, name)


def shortest_circle(graph: dict[str, dict[str, Edge]], start: str) -> list[Edge]:
    queue: deque[tuple[str, list[Edge]]] = deque([(start, [])])
    seen = set()
    while queue:
        node, route = queue.popleft()
        for target, edge in graph.get(node, {}).items():
            if target == start:
                return [*route, edge]
            if target not in seen:
                seen.add(target)
                queue.append((target, [*route, edge]))
    return []


def circles(root: Module) -> Iterator[str]:
    source = root.file.parent
    positions = {module.file: position(module.file, source) for module in root.walk()}
    graphs: dict[Names, dict[str, dict[str, Edge]]] = defaultdict(lambda: defaultdict(dict))
    for module in root.walk():
        for path, line in module.mentions:
            target = resolve(module, path)
            if isinstance(target, Path) and positions[target] != positions[module.file]:
                here, there = positions[module.file], positions[target]
                level = next(index for index, name in enumerate(here) if name != there[index])
                edge = Edge(module.file, line, "::".join(path), target)
                graphs[here[:level]][here[level]].setdefault(there[level], edge)
    has_folders = any(len(it) > 1 for it in positions.values())
    for folder, graph in sorted(graphs.items()):
        is_strict = has_folders and not folder
        starts = [node for node in graph if is_strict or node == PARENT or not node.endswith(".rs")]
        found = {frozenset(circle): circle for node in starts if (circle := shortest_circle(graph, node))}
        for circle in sorted(found.values(), key=len):
            steps = (f"\n    {it.source}:{it.line} uses {it.name}, from {it.target}" for it in circle)
            yield f"an import circle in {source.joinpath(*folder)}:{''.join(steps)}"


def raft_mentions(root: Module) -> Iterator[str]:
    for module in root.walk():
        if module.file.is_relative_to(RAFT_ADAPTER):
            continue
        imported = [path for paths in module.imports.values() for path in paths] + module.globs
        paths = imported + [path for path, _ in module.mentions if len(path) > 1]
        for name in sorted({path[0] for path in paths}.intersection(RAFT_CRATES)):
            yield f"{module.file} names the crate `{name}`, which only {RAFT_ADAPTER} may"


def problems(crate: Path) -> Iterator[str]:
    manifest = tomllib.loads((crate / "Cargo.toml").read_text())
    tables = [manifest, *manifest.get("target", {}).values()]
    if crate.as_posix() in CRATES_WITHOUT_ENGINE and any(ENGINE in it.get("dependencies", {}) for it in tables):
        yield f"{crate}/Cargo.toml depends on {ENGINE}, and may use only the model, peerq-model"
    for file in (crate / "src/lib.rs", crate / "src/main.rs"):
        if file.exists():
            root = Parser(file).module(Module(file, None), file.parent)
            yield from circles(root)
            yield from raft_mentions(root)


def main() -> int:
    crates = sys.argv[1:] or tomllib.loads(Path("Cargo.toml").read_text())["workspace"]["members"]
    found = [problem for crate in crates for problem in problems(Path(crate))]
    print("\n".join(found) or "imports run one way")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
