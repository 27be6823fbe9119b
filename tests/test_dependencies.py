import ast
import re
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parent.parent
NAMED_OTHERWISE = {
    "dotenv": "python-dotenv",
    "google.protobuf": "protobuf",
    "grpc": "grpcio",
    "jwt": "pyjwt",
    "opentelemetry": "opentelemetry-api",
    "opentelemetry.sdk": "opentelemetry-sdk",
}


def imported():
    for path in (ROOT / "proxy").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


def distribution(module):
    top, *rest = module.split(".")
    known = NAMED_OTHERWISE.get(".".join([top, *rest[:1]])) or NAMED_OTHERWISE.get(top)
    return known or top.replace("_", "-")


def test_every_library_that_the_source_imports_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    groups = project["dependencies"], *project["optional-dependencies"].values()
    declared = {re.match(r"[\w-]+", line)[0] for group in groups for line in group}
    own = {"proxy", *sys.stdlib_module_names}
    needed = {distribution(module) for module in imported() if module.split(".")[0] not in own}
    assert "starlette" in needed and needed - declared == set()
