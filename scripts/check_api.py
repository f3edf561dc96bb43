#!/usr/bin/env python3
"""Checks that the library crates still have all of their released API. Run it through with-oldest-rust.

tests/api/released has one file for each crate, with a line for each promise: an item and its signature, a
trait that a type implements, the variants of an exhaustive enum, the fields of a struct that users can
build, or the methods that a trait's implementors must write. Every line must still be true. New ones may
be added. At a release, `--record` rewrites the files.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
RELEASED = ROOT / "tests/api/released"
# The start of a line, up to the end of the path by which users name the item.
OWN_PATH = re.compile(r"(?:#\[.*?\] )*pub (?:\w+ )*[\w:]+")
MODULES = re.compile(r"(?<![\w:])(?!std::|core::|alloc::)([a-z_0-9]+)(?:::[a-z_0-9]+)+(?=::[A-Z])")
PARAMETER_NAME = re.compile(r"(?<=[( ])(?!self:)[a-z_][a-z_0-9]*: ")
PRIVATE_TUPLE = re.compile(r"\(_(?:, _)*\)")
# A trait may come to be implemented, stable Rust cannot name Freeze, and nobody can call `drop`.
NO_PROMISE = re.compile(r" !core::|marker::Freeze |drop::Drop |::drop\(&mut self\)$")


def cargo(*arguments: str, cwd: Path) -> str:
    env = os.environ | {"RUSTDOC": str(ROOT / "tests/api/rustdoc-json")}
    command = ["cargo", "-q", "--locked", *arguments]
    return subprocess.run(command, cwd=cwd, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout


def normalized(line: str) -> str:
    """Drops what users cannot depend on: where types are defined, parameters' names, and private fields."""
    if "pub struct " in line:
        line = PRIVATE_TUPLE.sub("", line)
    own_path = OWN_PATH.match(line)
    end = own_path.end() if own_path else 0
    return line[:end] + PARAMETER_NAME.sub("", MODULES.sub(r"\1", line[end:]))


def closed_lists(crate: dict[str, Any]) -> Iterator[str]:
    """The lists to which even an addition breaks users."""
    index = crate["index"]
    for item in index.values():
        [(kind, inner)] = item["inner"].items()
        if item["crate_id"] != 0 or "non_exhaustive" in item["attrs"]:
            continue
        name, members = item["name"], None
        if kind == "enum":
            promise, members = "has only the variants", inner["variants"]
        elif kind == "trait":
            promise = "requires only"
            members = [id for id in inner["items"] if is_required(index[str(id)]["inner"])]
        elif kind in ("struct", "variant") and isinstance(shape := inner["kind"], dict):
            [fields] = shape.values()
            promise = "has only the fields"
            if isinstance(fields, list):
                members = None if None in fields else fields
            elif not fields["has_stripped_fields"]:
                members = fields["fields"]
        if members is not None:
            yield f"{kind} {name} {promise} {sorted(index[str(id)]['name'] for id in members)}"


def is_required(member: dict[str, Any]) -> bool:
    [inner] = member.values()
    return not (inner.get("has_body") or inner.get("value") or "bounds" in inner and inner["type"])


def apis(workspace: Path) -> Iterator[tuple[str, set[str]]]:
    """The name and the promises of each library crate that is published."""
    metadata = json.loads(cargo("metadata", "--format-version=1", "--no-deps", cwd=workspace))
    names = [
        package["name"]
        for package in metadata["packages"]
        if package["publish"] != [] and any("lib" in target["kind"] for target in package["targets"])
    ]
    docs = Path(metadata["target_directory"], "doc")
    # Checkouts share this folder, and one must never be judged by another's files.
    for stale in docs.glob("*.json"):
        stale.unlink()
    cargo("doc", "--lib", "--no-deps", "--workspace", cwd=workspace)
    for name in names:
        path = docs / (name.replace("-", "_") + ".json")
        items = cargo("run", str(path), cwd=ROOT / "tests/api").splitlines()
        lines = {normalized(item) for item in items if not NO_PROMISE.search(item)}
        yield name, lines | set(closed_lists(json.loads(path.read_text())))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", metavar="CHECKOUT", type=Path, help="record the API of this release")
    release = parser.parse_args().record
    if release:
        for name, lines in apis(release):
            (RELEASED / f"{name}.txt").write_text("".join(f"{line}\n" for line in sorted(lines)))
        return 0

    current = dict(apis(ROOT))
    promises = [
        (file.stem, line) for file in sorted(RELEASED.iterdir()) for line in file.read_text().splitlines()
    ]
    # A function that has become const still keeps its promise.
    kept = {(name, form) for name in current for line in current[name] for form in (line, without_const(line))}
    broken = [promise for promise in promises if promise not in kept]
    for name, line in broken:
        print(f"{name} was released with: {line}")
    print(f"{len(broken)} of {len(promises)} promises of the released API are broken")
    return int(bool(broken) or not promises)


def without_const(line: str) -> str:
    return re.sub(r"^pub const (?=(unsafe )?fn )", "pub ", line)


if __name__ == "__main__":
    sys.exit(main())
