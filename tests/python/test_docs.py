"""Every example in the README and docs/ runs as written, and every link leads somewhere.

CONTRIBUTING.md says what each kind of block means.
"""

import contextlib
import doctest
import io
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from support import assert_close, llama_twins

import headrace as hr
import manual
from manual import PAGES, ROOT

# The only commands that are not run: those that set up, build, install, test or time the project.
# They take minutes or need a network, and CI itself is `make`.
EXEMPT = re.compile(
    r"""(\w+=\S*\ )* (\S*/)?
    (make | cmake | ctest | pip | pytest | git | apt-get | perf
     | python3?\ (-m\ (pip|venv|build|pytest) | bench/\S+))(\s|$)""",
    re.VERBOSE,
)
# Launchers stay on this machine's loopback, and run as root and on few cores.
LOCAL = {
    "FIRST": "127.0.0.1",
    "PET_LOCAL_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def output_of(command, stderr=subprocess.PIPE):
    """If it does not end in time, so do all the processes that it started."""
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = os.environ | LOCAL | {"PATH": path, "PET_MASTER_PORT": str(free_port())}
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": stderr}
    with subprocess.Popen(command, env=environment, text=True, process_group=0, **streams) as run:
        try:
            output, errors = run.communicate(timeout=600)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(run.pid, signal.SIGTERM)
    assert run.returncode == 0, errors or output
    return output


def assert_shown(printed, shown):
    assert doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS), printed


class Reader:
    """Follows a page in the current folder. Each method runs a block and returns its output."""

    def __init__(self, page):
        self.page = page
        self.names = {"__name__": __name__}
        self.unused_files = set()
        self.cpp_outputs = None

    def follow(self, blocks):
        for block in blocks:
            assert block.language in LANGUAGES, f"{block}: name one of {[*LANGUAGES]}"
            try:
                printed = LANGUAGES[block.language](self, block)
                if block.output is not None:
                    assert_shown(printed, block.output)
            except Exception as error:
                error.add_note(f"In the example at {block}.")
                raise
        assert not self.unused_files, f"{self.page}: no command runs {self.unused_files}"

    def python(self, block):
        if file := re.match(r"# (\w+\.py)\n", block.code):
            Path(file[1]).write_text(block.code)
            self.unused_files.add(file[1])
            return ""
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile("\n" * block.line + block.code, ROOT / self.page, "exec"), self.names)
        lines = iter(printed.getvalue().splitlines())
        for shown in re.findall(r"print\(.*\) +# (.*)", block.code):
            assert shown in lines, printed.getvalue()
        return printed.getvalue()

    def pycon(self, block):
        test = doctest.DocTestParser().get_doctest(
            block.code, self.names, "", self.page, block.line
        )
        runner = doctest.DocTestRunner(
            verbose=False, optionflags=doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS
        )
        report = io.StringIO()
        failed, tried = runner.run(test, out=report.write, clear_globs=False)
        assert tried > 0
        assert failed == 0, report.getvalue()
        self.names = test.globs

    def cpp(self, _block):
        if self.cpp_outputs is None:
            built = ROOT / "build/dev/tests/doc_examples"
            assert built.with_suffix(".cpp").read_text() == manual.cpp_program(), "Build again."
            self.cpp_outputs = output_of([built, self.page]).split("\f")[:-1]
        return self.cpp_outputs.pop(0)

    def script(self, text):
        commands = [each for each in text.replace("\\\n", "").split("\n") if not EXEMPT.match(each)]
        self.unused_files -= set(" ".join(commands).split())
        return "\n".join(commands)

    def sh(self, block):
        return output_of(["bash", "-e", "-c", f"{self.script(block.code)}\nwait $!"])

    def console(self, block):
        """A command may fail, since its message is then what the page shows."""
        script = self.script("\n".join(re.findall(r"^\$ (.*)", block.code, re.M)))
        printed = output_of(["bash", "-c", f"{script}\ntrue"], stderr=subprocess.STDOUT)
        assert_shown(printed, re.sub(r"(?m)^\$ .*\n", "", block.code))

    def diagram(self, block):
        assert not re.search(r"^(\$|>>>|import|#include) ", block.code, re.M), "It is code."

    def synopsis(self, _block):
        assert self.page == "docs/reference-cpp.md", "test_reference.py checks only that page."


LANGUAGES = {
    "python": Reader.python,
    "pycon": Reader.pycon,
    "cpp": Reader.cpp,
    "sh": Reader.sh,
    "console": Reader.console,
    "text": Reader.diagram,
    "cpp synopsis": Reader.synopsis,
}


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    """A small model in place of one from the hub."""
    folder = tmp_path_factory.mktemp("model")
    llama_twins(layers=4, vocabulary=384)[0].save_pretrained(folder)
    hf.ByT5Tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(autouse=True)
def _beside_a_checkout(tmp_path, monkeypatch, pretrained):
    monkeypatch.setenv("MODEL", str(pretrained))
    monkeypatch.chdir(tmp_path)
    for name in ("README.md", "examples", "build", ".venv"):
        Path(name).symlink_to(ROOT / name)


def check_the_readme(names):
    assert_close(names["loss"], F.mse_loss(names["model"](names["x"]), names["y"]))


def check_many_machines(_names):
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(8)))
    assert hr.load("run", model) == 40
    assert len(list(Path("run").glob("model-*"))) == 2


def check_migrating(names):
    assert torch.equal(names["output"], names["model"](names["x"]))
    assert all(weight.grad is not None for weight in names["model"].parameters())


# What a page says of its examples and does not print.
CHECKS = {
    "README.md": check_the_readme,
    "docs/many-machines.md": check_many_machines,
    "docs/migrating.md": check_migrating,
}


@pytest.mark.parametrize("page", [page for page in PAGES if manual.blocks(page)])
def test_the_examples_of(page):
    reader = Reader(page)
    reader.follow(manual.blocks(page))
    if page in CHECKS:
        CHECKS[page](reader.names)


@pytest.mark.parametrize(
    "text",
    [
        "```\nanything\n```",
        "```ruby\nputs 1\n```",
        "```python\nprint(1)  # 2\n```",
        "```python\nprint(1)\n```\n\n```text\n2\n```",
        "```python\n# unused.py\n```",
        "- item\n\n  ```python\n  assert False\n  ```",
        "```pycon\n>>> 1\n2\n```",
        "```sh\nmake build\nfalse\ntrue\n```",
        "```sh\nfalse &\ntrue\n```",
        "```console\n$ echo 1\n2\n```",
        "```text\n$ echo hidden\n```",
    ],
)
def test_a_wrong_or_unknown_block_fails(text):
    with pytest.raises(AssertionError):
        Reader("page.md").follow(manual.parse("page.md", text))


def prose_of(page):
    return manual.FENCE.sub("", (ROOT / page).read_text(encoding="utf-8"))


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page):
    """Each file in the repository that it names, with the anchor."""
    targets = re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose_of(page))
    here = ROOT / page
    return [((here.parent / file).resolve() if file else here, anchor) for file, anchor in targets]


@pytest.mark.parametrize("page", [*PAGES, "CONTRIBUTING.md"])
def test_links_and_make_targets_exist(page):
    assert "```" not in prose_of(page), "A block is not closed."
    for file, anchor in links_of(page):
        assert file.exists()
        assert not anchor or anchor in anchors_of(file), file
    targets = " ".join(re.findall(r"^([\w -]+):", (ROOT / "Makefile").read_text(), re.M)).split()
    named = re.findall(r"(?:^|`)make ([\w-]+)(?=`|$| [ A-Z])", (ROOT / page).read_text(), re.M)
    assert set(named) <= set(targets)


def test_the_readme_links_to_every_page():
    assert {ROOT / page for page in PAGES[1:]} <= {file for file, _ in links_of("README.md")}
