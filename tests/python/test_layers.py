"""The check that layers include one way."""

from pathlib import Path

import pytest

import layers


def violations(root: Path, file: str, line: str) -> list[str]:
    path = root / "headrace" / file
    path.parent.mkdir(parents=True)
    path.write_text(f"#pragma once\n{line}\n")
    return list(layers.violations(root))


@pytest.mark.parametrize(
    ("file", "line"),
    [
        ("base/a.h", "#include <vector>"),
        ("base/a.cpp", '#include "headrace/base/a.h"'),
        ("codegen/a.h", '#include "headrace/layout/mesh.h"'),
        ("dispatch/a.h", "#include <ATen/core/Tensor.h>"),
        ("pipeline/a.h", '#include "headrace/checkpoint/save.h"'),
        ("schedule/a.h", '// #include "headrace/graph/graph.h"'),
        ("headrace.h", '#include "headrace/pipeline/pipeline.h"'),
    ],
)
def test_allows(tmp_path: Path, file: str, line: str) -> None:
    assert violations(tmp_path, file, line) == []


@pytest.mark.parametrize(
    ("file", "line", "reason"),
    [
        ("graph/a.cpp", '#include "headrace/compile/b.h"', "graph may include only from"),
        ("graph/ops/a.cpp", "#  include <headrace/shard/b.h>", "graph may include only from"),
        ("pipeline/a.h", '#include "headrace/headrace.h"', "pipeline may include only from"),
        ("codegen/a.h", "#include <c10/util/Half.h>", "codegen must build without LibTorch"),
        ("layout/a.h", '#include "torch/types.h"', "layout must build without LibTorch"),
        ("base/a.h", '#include "../graph/b.h"', "our headers are written"),
        ("base/a.h", '#include "headrace/base/../graph/b.h"', "our headers are written"),
        ("pipeline/a.h", "#include <pybind11/pybind11.h>", "only python/ may use Python"),
        ("utilities/a.h", "", "utilities is not a layer"),
    ],
)
def test_refuses(tmp_path: Path, file: str, line: str, reason: str) -> None:
    (message,) = violations(tmp_path, file, line)
    assert reason in message


def test_message_names_the_place_and_what_is_legal(tmp_path: Path) -> None:
    assert violations(tmp_path, "schedule/a.h", '#include "headrace/graph/b.h"') == [
        "headrace/schedule/a.h:2: includes headrace/graph/b.h, "
        "but schedule may include only from base, schedule."
    ]
