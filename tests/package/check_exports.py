"""Checks that a library exports what include/isobit/ declares, and nothing else.

python3 tests/package/check_exports.py build/libisobit.so.0
"""

import json
import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
INCLUDE = HERE.parents[1] / "include"
FUNCTIONS = ("FunctionDecl", "CXXMethodDecl", "CXXConstructorDecl", "CXXDestructorDecl")


def output_of(*command, given=""):
    return subprocess.run(
        command, input=given, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def demangled(symbols):
    return set(output_of("c++filt", given="\n".join(symbols)).splitlines())


def walk(nodes):
    for node in nodes:
        yield node
        yield from walk(node.get("inner", []))


def declarations():
    source = "".join(f'#include "{header}"\n' for header in sorted(INCLUDE.glob("isobit/*.h")))
    options = "-std=c++20 -fsyntax-only -Xclang -ast-dump=json -Xclang -ast-dump-filter=isobit"
    dump = output_of("clang++-22", f"-I{INCLUDE}", *options.split(), "-xc++", "-", given=source)
    return list(walk(json.loads("[" + dump.replace("}\n{", "},{") + "]")))


def is_defined_in_the_library(node):
    has_body = any(part.get("kind") == "CompoundStmt" for part in node.get("inner", []))
    needs_none = node.keys() & {"isImplicit", "explicitlyDefaulted", "explicitlyDeleted", "pure"}
    return node["kind"] in FUNCTIONS and not has_body and not needs_none


def main(library):
    nodes = declarations()
    named = [node for node in nodes if "mangledName" in node]
    allowed = demangled(node["mangledName"] for node in named if "isImplicit" not in node)
    needed = demangled(node["mangledName"] for node in named if is_defined_in_the_library(node))
    classes = {node.get("name") for node in nodes if node.get("completeDefinition")}

    def describes_a_public_class(symbol):
        found = re.fullmatch(r"(?:vtable|typeinfo|typeinfo name) for isobit::([\w:]+)", symbol)
        return found and set(found[1].split("::")) <= classes

    symbols = output_of("nm", "--dynamic", "--defined-only", "--just-symbols", library).split()
    exported = demangled(symbols)
    released = set((HERE / "released_symbols.txt").read_text().split())
    faults = [
        *(f"not exported: {name}" for name in needed - exported),
        *(f"in a release, and now missing: {name}" for name in demangled(released - set(symbols))),
        *(
            f"not public: {name}"
            for name in exported - allowed
            if not describes_a_public_class(name)
        ),
    ]
    if faults:
        sys.exit("\n".join(sorted(faults)))
    print(f"{Path(library).name} exports {len(symbols)} symbols, all of them public.")


if __name__ == "__main__":
    main(sys.argv[1])
