"""An install of the build at hand serves an outside project, and refuses any other PyTorch.

tools/try_install.sh covers the ways of installing that compile the library again.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
OUTSIDE = ROOT / "tests/install"
CMAKE = Path(sys.executable).with_name("cmake")
RELEASE = re.match(r"\d+\.\d+\.\d+", torch.__version__)[0]


def run(*command, **environment):
    environment = {**os.environ, **environment}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)


def output(*command):
    result = run(*command)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def refusal(*command, **environment):
    result = run(*command, **environment)
    assert result.returncode == 1, result.stdout + result.stderr
    return " ".join(result.stderr.split())


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """Moved after it was installed, to a name with a space."""
    folder = tmp_path_factory.mktemp("install")
    output(CMAKE, "--install", ROOT / "build/dev", "--prefix", folder / "first")
    return (folder / "first").rename(folder / "a prefix")


@pytest.fixture(scope="module")
def program(prefix, tmp_path_factory):
    build = tmp_path_factory.mktemp("outside")
    package = output(prefix / "bin/headrace", "info", "--cmake-dir").strip()
    output(CMAKE, "-S", OUTSIDE, "-B", build, f"-DHeadrace_DIR={package}")
    output(CMAKE, "--build", build)
    return build / "main_job"


def configuring(prefix, folder, text):
    """The command that configures a project of this text."""
    start = "cmake_minimum_required(VERSION 3.25)\nproject(Outside CXX)\n"
    (folder / "CMakeLists.txt").write_text(start + text)
    return CMAKE, "-S", folder, "-B", folder / "build", f"-DCMAKE_PREFIX_PATH={prefix}"


def test_an_outside_project_gets_the_plain_gradients(program):
    assert output(program) == "the same gradients\n"


def test_the_python_job_of_the_full_trials(tmp_path):
    assert output(sys.executable, OUTSIDE / "main_job.py", tmp_path) == "the same gradients\n"


def test_the_public_headers_need_only_each_other_and_libtorch(prefix):
    seen, pending = set(), {"headrace/headrace.h", "headrace/comm/mpi.h"}
    while pending:
        seen.add(header := pending.pop())
        if header.startswith("headrace/"):
            text = (prefix / "include" / header).read_text()
            pending |= set(re.findall(r'#include ["<](.*?)[">]', text)) - seen
    libraries = {header.partition("/")[0] for header in seen if "/" in header}
    assert libraries == {"headrace", "ATen", "c10"}


def test_the_libraries_name_no_gpu_library_and_no_build_folder(prefix):
    libraries = list(prefix.glob("lib*/libheadrace*.so"))
    assert libraries
    for library in libraries:
        dynamic = output("readelf", "--dynamic", library)
        assert "[libtorch.so]" in dynamic
        assert "cuda.so" not in dynamic
        assert str(ROOT / "build") not in dynamic


def test_the_mpi_component(prefix, tmp_path):
    text = "find_package(Headrace REQUIRED mpi)\nget_target_property(file Headrace::mpi LOCATION)\n"
    text += 'message(STATUS "${file}")'
    assert re.search(
        r"a prefix/.*/libheadrace_mpi.so", output(*configuring(prefix, tmp_path, text))
    )


def test_an_unknown_component_is_refused(prefix, tmp_path):
    command = configuring(prefix, tmp_path, "find_package(Headrace REQUIRED nccl)")
    assert "Headrace lacks the component nccl. Its only one is mpi" in refusal(*command)


def test_cmake_refuses_another_libtorch(prefix, tmp_path):
    other = tmp_path / "libtorch"
    (other / "lib").mkdir(parents=True)
    (other / "lib/libtorch_cpu.so").touch()
    (other / "include/torch/headeronly").mkdir(parents=True)
    parts = {"MAJOR": 2, "MINOR": 99, "PATCH": 1}
    defines = "".join(f"#define TORCH_VERSION_{name} {part}\n" for name, part in parts.items())
    (other / "include/torch/headeronly/version.h").write_text(defines)
    command = configuring(prefix, tmp_path, "find_package(Headrace REQUIRED)")
    message = refusal(*command, f"-DLibTorch_ROOT={other}")
    assert f"Headrace was built for PyTorch {RELEASE}, but CMake found 2.99.1." in message
    assert "Or rebuild Headrace" in message


def test_a_program_refuses_another_libtorch(program, tmp_path):
    source, other = tmp_path / "other.c", tmp_path / "other.so"
    source.write_text("long aoti_torch_abi_version(void) { return 0x0263010000000000; }")
    output("cc", "-shared", "-o", other, source)
    message = refusal(program, LD_PRELOAD=str(other))
    assert f"Headrace was built for PyTorch {RELEASE}, but this program loaded 2.99.1." in message
    assert "build Headrace and the program again" in message


IMPORT_UNDER_EACH = """
import sys, torch
for torch.__version__ in sys.argv[1:]:
    try:
        import headrace
    except ImportError as error:
        print(error)
    print("headrace._C" in sys.modules)
"""


def test_python_refuses_another_pytorch_before_it_loads_the_extension():
    others = ["2.99.1+cpu", f"{RELEASE}1", f"{RELEASE}a0+git1234567", f"{RELEASE}.dev20260101+cpu"]
    lines = output(
        sys.executable, "-c", IMPORT_UNDER_EACH, *others, f"{RELEASE}+cu130"
    ).splitlines()
    assert lines[1::2] == ["False"] * len(others)
    assert lines[-1] == "True"
    for other, message in zip(others, lines[:-1:2], strict=True):
        assert message.startswith(f"Headrace was built for PyTorch {RELEASE}, but {other} is")
        assert "`pip install --no-build-isolation --no-deps --force-reinstall .`" in message
