"""Checks that the folders of headrace/ include one way, and that the first few avoid LibTorch."""

import re
from collections.abc import Iterator
from pathlib import Path

# A layer includes only from itself and the layers before it.
WITHOUT_LIBTORCH = ["base", "schedule", "layout", "codegen", "linalg"]
LAYERS = [
    *WITHOUT_LIBTORCH,
    *["dispatch", "comm", "graph", "compile", "shard", "plan", "checkpoint", "runtime", "pipeline"],
]

INCLUDE = re.compile(r'\s*#\s*include\s*(?:"(?P<quoted>[^"]+)"|<(?P<angled>[^>]+)>)')
LIBTORCH = re.compile(r"(ATen|c10|caffe2|torch)/")
PYTHON = re.compile(r"Python\.h|pybind11/|torch/(python|extension|csrc/utils/pybind)\.h")


def objection(layer: str, header: str, quoted: bool) -> str | None:
    """Why `layer` may not include `header`, if it may not."""
    if PYTHON.match(header):
        return "only python/ may use Python"
    if LIBTORCH.match(header):
        return f"{layer} must build without LibTorch" if layer in WITHOUT_LIBTORCH else None
    if not quoted and not header.startswith("headrace/"):
        return None
    if not header.startswith("headrace/") or ".." in header:
        return 'our headers are written "headrace/layer/file.h"'
    allowed = LAYERS[: LAYERS.index(layer) + 1]
    if header.split("/")[1] not in allowed:
        return f"{layer} may include only from {', '.join(allowed)}"
    return None


def violations(root: Path) -> Iterator[str]:
    """One message for each breach in the repository at `root`."""
    for path in sorted(root.glob("headrace/*/**/*")):
        if path.suffix not in (".h", ".cpp", ".in"):
            continue
        name = path.relative_to(root)
        layer = name.parts[1]
        if layer not in LAYERS:
            yield f"{name}: {layer} is not a layer. Give it a place in tools/layers.py."
            continue
        for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), start=1):
            if include := INCLUDE.match(line):
                header = include["quoted"] or include["angled"]
                if reason := objection(layer, header, quoted=bool(include["quoted"])):
                    yield f"{name}:{number}: includes {header}, but {reason}."
