#!/usr/bin/env python3
"""Checks Rust declarations of a C API against the vendor's header.

Each function, constant, type alias and #[repr(C)] struct whose name starts with the prefix is
restated in C++, and compared with the header's. A constant is any
`NAME = integer`, so tables in macros count. A function with no `->` returns a 32-bit status.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

PRELUDE = Path(__file__).resolve().with_name("abi_prelude.hpp")
INTEGER = r"-?(?:0x[0-9a-fA-F_]+|[0-9][0-9_]*)"


def declared(fields: str) -> list[tuple[str, str]]:
    """The names and types in a list of arguments or fields."""
    return re.findall(r"(\w+)\s*:\s*([^,]+?)\s*(?:,|$)", fields)


class Translator:
    """Restates Rust declarations as C++ conditions, each with the name that it is about."""

    def __init__(self, source: str, prefix: str) -> None:
        self.source = re.sub(r"//.*", "", source)
        self.name = rf"\b((?i:{re.escape(prefix)})\w*)"
        self.aliases = dict(re.findall(r"\btype (\w+)\s*=\s*([^;\[]+|\[.*?\]);", self.source))

    def type(self, rust: str) -> str:
        """The C++ spelling. A name that is no alias is a primitive, or the header's own."""
        if pointer := re.fullmatch(r"\*(mut|const) (.+)", rust, re.DOTALL):
            return f"{self.type(pointer[2])} {pointer[1].removeprefix('mut')}*"
        if array := re.fullmatch(r"\[(.+); (\w+)\]", rust):
            return f"std::array<{self.type(array[1])}, {array[2]}>"
        if rust == "()":
            return "void"
        if rust.startswith("Option<"):  # a function pointer that may be null
            return "void*"
        name = rust.rpartition("::")[2]
        return self.type(self.aliases[name]) if name in self.aliases else name

    def functions(self) -> Iterator[tuple[str, str]]:
        pattern = rf"\bfn {self.name}\(([^()]*)\)\s*(?:->\s*([^;{{]+?))?\s*[;{{]"
        for name, arguments, result in re.findall(pattern, self.source):
            types = ", ".join(self.type(rust) for _, rust in declared(arguments))
            ours = f"{self.type(result or 'i32')}({types})"
            # A macro that renames a function means that the plain symbol is an older version.
            yield name, f'alike<{ours}, decltype({name})> && EXPANDS_TO({name}, "{name}")'

    def constants(self) -> Iterator[tuple[str, str]]:
        pattern = (
            rf"(?<!let )(?<!: ){self.name}(?::\s*\w+)?\s*=\s*({INTEGER}(?: << \d+)?)\s*[;,|=\n]"
        )
        for name, value in re.findall(pattern, self.source):
            yield name, f"(i64)({name}) == ({value.replace('_', '')})"

    def types(self) -> Iterator[tuple[str, str]]:
        for name in filter(re.compile(self.name).fullmatch, self.aliases):
            yield name, f"alike<{self.type(name)}, {name}>"

    def structs(self) -> Iterator[tuple[str, str]]:
        pattern = rf"#\[repr\(C\)\][^{{;]*?struct {self.name}\s*{{(.*?)}}"
        for name, body in re.findall(pattern, self.source, re.DOTALL):
            fields = declared(re.sub(r"pub\(\w+\)", "", body))
            members = " ".join(f"{self.type(rust)} {field};" for field, rust in fields)
            # A field whose name starts with `_` stands for some that are not used.
            same = [f"SAME_FIELD(Ours, {name}, {f})" for f, _ in fields if not f.startswith("_")]
            same += [f"{size}(Ours) == {size}({name})" for size in ("sizeof", "alignof")]
            yield name, f"[] {{ struct Ours {{ {members} }}; return {' && '.join(same)}; }}()"


def passes(header: str, flags: list[str], body: str) -> bool:
    """Compiles and runs the checks. What fails is on stderr."""
    source = f'#include <{header}>\n#include "{PRELUDE}"\nint main() {{\n{body}return failed; }}'
    with tempfile.TemporaryDirectory() as folder:
        program = f"{folder}/check"
        compiler = ["g++", "-std=c++20", "-w", *flags, "-o", program, "-x", "c++", "-"]
        built = subprocess.run(compiler, input=source, text=True, check=False)
        return built.returncode == 0 and subprocess.run([program], check=False).returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--header", required=True, help="as it is written in #include <...>")
    parser.add_argument("--prefix", required=True, help="of the vendor's names, in any case")
    parser.add_argument("--flag", action="append", default=[], help="for g++, as --flag=-Idir")
    parser.add_argument("files", nargs="+", type=Path)
    args = parser.parse_args()

    rust = Translator("\n".join(file.read_text() for file in args.files), args.prefix)
    checks = {
        "functions": list(rust.functions()),
        "constants": list(rust.constants()),
        "aliases": list(rust.types()),
        "structs": list(rust.structs()),
    }
    if not any(checks.values()):
        sys.exit(f"those files declare nothing that starts with {args.prefix!r}")
    body = "".join(f'expect("{n}", {holds});\n' for kind in checks.values() for n, holds in kind)
    if not passes(args.header, args.flag, body):
        return 1
    counts = ", ".join(f"{len(found)} {kind}" for kind, found in checks.items())
    print(f"{counts} agree with {args.header}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
