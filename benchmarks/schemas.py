"""How often a strict schema is held exactly, on JSONSchemaBench's schemas and their instances.

    python -m benchmarks.schemas CHECKOUT [--sample 1596] [--seed 1] [--verbose]

CHECKOUT is a copy of https://github.com/guidance-ai/jsonschemabench. Each schema is a strict
`response_format`. An instance is admitted if xgrammar accepts it and the final check passes it. A
schema is right if it is not refused, and just its valid instances are admitted.
"""

import argparse
import json
import random
from collections import Counter
from pathlib import Path

from proxy.core.errors import InvalidRequest
from proxy.core.events import Finish, TextDelta, Usage
from proxy.core.request import Constraint
from proxy.formats import Formats
from proxy.grammar.build import Builder
from proxy.grammar.check import Check, Violation
from proxy.grammar.wanted import Wanted
from tests.grammar.oracle import DIALECT, xgr

BUILDER = Builder(Formats(), "xgrammar", ["structural_tag"], 1, DIALECT == "legacy")
# Matching text needs no vocabulary, and compiling is far quicker without one.
COMPILER = xgr.GrammarCompiler(xgr.TokenizerInfo([]), max_threads=1, cache_enabled=False)


def sample(folder, size, seed):
    """The first cases that have instances, in a seeded order."""
    paths = sorted(folder.glob("*.json"))
    random.Random(seed).shuffle(paths)
    for path in paths:
        case = json.loads(path.read_bytes())
        if size and case.get("tests"):
            size -= 1
            yield path.name, case


def passes(wanted, text):
    try:
        Check(wanted, "m", ()).feed([TextDelta(text), Finish("stop", Usage())])
    except Violation:
        return False
    return True


def judge(case, counts):
    """The verdict on one schema, and its cause."""
    answer = Constraint("json_schema", case["schema"], "response_format", strict=True)
    wanted = Wanted((), (), False, False, answer, "raw", False)
    try:
        compiled = COMPILER.compile_structural_tag(BUILDER.build(wanted).value)
    except (InvalidRequest, RuntimeError) as error:
        return "refused", str(error).strip()
    verdict = "right", ""
    for at, test in enumerate(case["tests"]):
        text = json.dumps(test["data"], ensure_ascii=False)
        matcher = xgr.GrammarMatcher(compiled, terminate_without_stop_token=True)
        written = matcher.accept_string(text) and matcher.is_terminated()
        admitted = written and passes(wanted, text)
        if test["valid"] and not admitted:
            counts["valid instances lost"] += 1
            verdict = "lose a valid instance", f"{at}, by the {'check' if written else 'grammar'}"
        elif written and not test["valid"]:
            counts["invalid instances " + ("admitted" if admitted else "left to the check")] += 1
            verdict = ("admit an invalid instance", str(at)) if admitted else verdict
    return verdict


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--sample", type=int, default=1596)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--verbose", action="store_true", help="name each schema that is not right")
    args = parser.parse_args()
    if not (folder := args.checkout / "maskbench" / "data").is_dir():
        parser.error(f"there is no folder {folder}")
    counts = Counter({"invalid instances admitted": 0})
    for name, case in sample(folder, args.sample, args.seed):
        verdict, cause = judge(case, counts)
        counts.update(["schemas", f"schemas that {'are ' * (' ' not in verdict)}{verdict}"])
        if args.verbose and cause:
            print(name, verdict, cause[:300], sep="\t", flush=True)
    for what, count in sorted(counts.items()):
        print(f"{count:6} {what}")


if __name__ == "__main__":
    main()
