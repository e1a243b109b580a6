"""The references have every public name, with the arguments that it has in the code."""

import ast
import dataclasses
import importlib
import inspect
import pkgutil
import re
from collections import defaultdict

import pytest
from torch import nn

import headrace as hr
import headrace.compat
import manual
from headrace import _C, _skip
from manual import ROOT

# Classes that a user gets from a call, and cannot name.
RETURNED = {"Group": _C.Group, "SkipLayout": _C.SkipLayout, "Skippable": _skip.Skippable}
NOT_CONSTRUCTED = {*RETURNED, "CompiledFunction", "CompiledModule", "Pass"}
INTERNAL_MEMBERS = {"Pass.name", "Pass.value"}


def text_of(path):
    return (ROOT / path).read_text(encoding="utf-8")


def call_of(name, arguments):
    """Without `self`, the annotations, and the names that a caller cannot use."""
    formals = ast.parse(f"def f{arguments}: pass").body[0].args
    for group in (formals.posonlyargs, formals.args):
        group[:] = [each for each in group if each.arg != "self"]
    if any(re.fullmatch(r"arg\d", each.arg) for each in formals.args):  # pybind11's unnamed ones
        formals.posonlyargs, formals.args = formals.args, []
    for each in formals.posonlyargs:
        each.arg = "_"
    for each in ast.walk(formals):
        each.annotation = None
    return f"{name}({ast.unparse(formals)})"


def calls_of(name, function):
    if inspect.isfunction(function):
        formals = inspect.signature(function).parameters.values()
        bare = inspect.Signature([each.replace(annotation=each.empty) for each in formals])
        return {call_of(name, bare)}
    overloads = re.findall(r"^(?:\d+\. )?\w+(\(.*\)) -> ", function.__doc__ or "", re.M)
    return {call_of(name, each) for each in overloads}


def members_of(name, kind):
    found = set()
    if name not in NOT_CONSTRUCTED:
        found |= calls_of(name, kind.__init__)
    for member in vars(kind):
        is_special = member in ("__call__", "__getitem__")
        is_a_modules = issubclass(kind, nn.Module) and hasattr(nn.Module, member)
        if is_special or not (member.startswith("_") or is_a_modules):
            found |= entries_of(f"{name}.{member}", getattr(kind, member))
    return found


def entries_of(name, value):
    if inspect.ismodule(value):
        prefix = f"{name}." if name else ""
        return {e for each in value.__all__ for e in entries_of(prefix + each, vars(value)[each])}
    if dataclasses.is_dataclass(value):
        return calls_of(name, value.__init__)
    if inspect.isclass(value) and not issubclass(value, Exception):
        return members_of(name, value)
    return calls_of(name, value) if inspect.isroutine(value) else {name}


def test_python():
    actual = entries_of("", hr).union(*(members_of(*each) for each in RETURNED.items()))
    cells = re.findall(r"^\| (`.*?) \|", text_of("docs/reference-python.md"), re.M)
    entries = re.findall(r"`([\w.]+)(\(.*?\))?`", " ".join(cells))
    listed = {call_of(name, arguments) if arguments else name for name, arguments in entries}
    assert listed == actual - INTERNAL_MEMBERS
    assert set(hr.__all__) <= {part for name, _ in entries for part in name.split(".")}


def test_the_drop_in_modules():
    listed = set(re.findall(r"`(?:\w+\.)?(\w+)`", text_of("docs/migrating.md")))
    for module in pkgutil.walk_packages(headrace.compat.__path__, "headrace.compat."):
        assert set(getattr(importlib.import_module(module.name), "__all__", [])) <= listed


def test_environment_variables():
    sources = [
        path.read_text(encoding="utf-8")
        for folder in ("headrace", "cli", "python")
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".h", ".cpp", ".py")
    ]
    read = set(re.findall(r'"(HEADRACE_\w+)"', "".join(sources)))
    assert (
        set(re.findall(r"\| `(HEADRACE_\w+)` \|", text_of("docs/reference-environment.md"))) == read
    )


def test_the_commands_flags():
    flags = set(re.findall(r'"(--[\w-]+)"', text_of("cli/main.cpp")))
    assert set(re.findall(r"--\w[\w-]*", text_of("docs/cli.md"))) >= flags


TOKEN = re.compile(r'"[^"\n]*"|[\w.\']+|::|<=>|<<|==|\S')
PUBLIC_NAMESPACES = ("headrace", "api", "schedule", "views")
# Comparing, printing and moving are told in words.
UNLISTED = re.compile(r"operator (==|<=>|<<|=) |~|&& ?\)|& & \)|^using (namespace|[\w :]+$)")


def closing(tokens, start):
    """The index of the bracket that closes the one at `start`."""
    depth = 0
    for index in range(start, len(tokens)):
        depth += (tokens[index] in ("(", "{")) - (tokens[index] in (")", "}"))
        if depth == 0:
            return index
    raise AssertionError(f"Not closed: {' '.join(tokens[start:])}")


def statements(tokens):
    """Each one's head, and the tokens of its body or None."""
    start = index = 0
    while index < len(tokens):
        token, head = tokens[index], tokens[start:index]
        is_value = token == "{" and (head[-1] == "=" or head[0] == "enum")
        if token == ":" and head[-1] == ")":  # a constructor's initializers
            while tokens[index] != "{" or tokens[index - 1] not in (")", "}"):
                index = closing(tokens, index) + 1 if tokens[index] in ("(", "{") else index + 1
            token = "{"
        if token == "(" or is_value:
            index = closing(tokens, index)
        elif token == "{":
            end = closing(tokens, index)
            yield head, tokens[index + 1 : end]
            start, index = end + 1, end
        elif token == ";" or (token == ":" and len(head) == 1):
            if head:
                yield head, None
            start = index + 1
        index += 1


def collect(tokens, scope, found, is_public=True):
    for head, body in statements(tokens):
        if head[0] in ("public", "protected", "private"):
            is_public = head[0] != "private"
        elif head[0] == "namespace":
            if all(part in PUBLIC_NAMESPACES for part in head[1::2]):
                inner = [part for part in head[1::2] if part not in ("headrace", "api")]
                collect(body, (*scope, *inner), found)
        elif head[0] in ("class", "struct"):
            if is_public and body is not None:
                found[scope].append(" ".join(head))
                collect(body, (*scope, head[1]), found, head[0] == "struct")
        elif is_public and not re.match(r"\S+ \w+ :: \w+ \(", " ".join(head)):  # as declared above
            found[scope].append(re.sub(r"^(constexpr .*) = .*", r"\1", " ".join(head)))


def declarations(source, internal=()):
    """With their scopes. Fields are numbered, since designated initializers follow their order."""
    source = re.sub(r"//.*|^#.*|\[\[nodiscard\]\]|\binline ", "", source, flags=re.M)
    found = defaultdict(list)
    collect(TOKEN.findall(source), (), found)
    hidden = re.compile(rf"\b(detail|comm|dispatch) ::|\b({'|'.join(['_', *internal])})\b")
    listed = set()
    for scope, heads in found.items():
        is_class = bool(scope) and scope[-1][0].isupper()
        fields = [head for head in heads if is_class and "(" not in head]
        for head in heads:
            place = f" (field {fields.index(head)})" if head in fields else ""
            entry = f"{'::'.join(scope)}: {head}{place}"
            if not UNLISTED.search(head) and not hidden.search(entry):
                listed.add(entry)
    return listed


def public_headers():
    paths = ["headrace/headrace.h", "headrace/comm/mpi.h"]
    for path in paths:
        text = text_of(path if (ROOT / path).exists() else f"{path}.in")
        paths += [each for each in re.findall(r'#include "(.*)"', text) if each not in paths]
        yield text


def test_cpp():
    page = "docs/reference-cpp.md"
    internal = re.findall(r"`(\w+)`", text_of(page).partition("## Internal names")[2])
    headers = "".join(public_headers())
    listed = declarations("".join(block.code for block in manual.blocks(page, "cpp synopsis")))
    assert listed == declarations(headers, internal)
    assert set(internal) <= set(TOKEN.findall(headers))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("double loss_scale = 1", "double loss_scale = 2"),
        ("double max_norm", "double largest"),
        ("void recapture();", "void recapture();\n void forget();"),
        ("int ways = 0;\n  int stride = 1;", "int stride = 1;\n int ways = 0;"),
        ("void pipe_split();", "void pipe_split();\n inline int twice(int n) { return 2 * n; }"),
    ],
)
def test_a_change_to_a_header_is_seen(old, new):
    headers = "".join(public_headers())
    assert declarations(headers.replace(old, new)) != declarations(headers)
