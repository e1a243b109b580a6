"""Damaged and mismatched checkpoints are refused by name, and other people's files left alone."""

import fcntl
import os
import random
import re
import shutil

import pytest
import torch
from checkpoint_support import (
    INDEX,
    Tied,
    assert_equal,
    index_of,
    snapshot,
    stepped,
    write_index,
)
from safetensors.torch import load_file, save_file
from torch import nn, optim

import headrace as hr


class Case:
    """A checkpoint, and another model and optimizer to load it into."""

    def __init__(self, folder):
        self.folder = folder
        model = Tied()
        optimizer = stepped(model, optim.Adam(model.parameters(), lr=0.5))
        hr.Pipeline(model).save(folder, optimizer)
        self.saved = snapshot(model, optimizer)
        self.model = Tied()
        self.optimizer = stepped(self.model, optim.Adam(self.model.parameters()))
        self.pipe = hr.Pipeline(self.model)

    def file(self, pattern):
        (path,) = self.folder.glob(pattern)
        return path

    def refusal(self):
        """None if it loads."""
        before = snapshot(self.model, self.optimizer)
        try:
            self.pipe.load(self.folder, self.optimizer)
        except hr.Error as error:
            assert_equal(snapshot(self.model, self.optimizer), before)
            return str(error)
        return None

    def assert_refused(self, pattern):
        assert re.search(f"^Pipeline.load: .*{pattern}", self.refusal() or "")


@pytest.fixture
def case(tmp_path):
    return Case(tmp_path / "checkpoint")


FILES = [INDEX, "model-*", "training/*"]


@pytest.mark.parametrize("pattern", FILES)
def test_a_file_that_is_short_long_missing_or_a_pipe(case, pattern):
    file = case.file(pattern)
    whole = file.read_bytes()
    for contents in [whole[:size] for size in (0, 5, 8, 50, len(whole) // 2, -1)] + [whole + b" "]:
        file.write_bytes(contents)
        case.assert_refused(f'{file.name}" is damaged')
    file.unlink()
    case.assert_refused(file.name)
    os.mkfifo(file)
    case.assert_refused(f'{file.name}" is not a regular file')


@pytest.mark.parametrize("pattern", FILES)
def test_fuzzed_bytes_are_refused_or_harmless(case, pattern):
    file = case.file(pattern)
    whole = file.read_bytes()
    dice = random.Random(6)
    refused = 0
    for trial in range(120):
        damaged = bytearray(whole)
        for _ in range(dice.choice([1, 1, 3])):
            at = dice.randrange(dice.choice([16, 600, len(damaged)]))
            damaged[at : at + dice.choice([0, 1, 1, 1, 4])] = dice.choice(
                [dice.randbytes(1), bytes([dice.choice(b'0123456789-.e",:[]{}')])]
            )
        file.write_bytes(damaged)
        if message := case.refusal():
            assert file.name in message, trial
            refused += 1
        else:
            assert_equal(snapshot(case.model, case.optimizer), case.saved, f"trial {trial}")
    assert refused > 108


def test_a_fuzzed_index_with_the_right_checksum_loads_or_changes_nothing(case):
    def places(node):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield node, key
            if isinstance(child, (dict, list)):
                yield from places(child)

    odd = [None, -1, 2**63, 1.5, "", "F6", "../x", [], [[]], {}, {"tensor": "x"}, {"tuple": 1}]
    whole = (case.folder / INDEX).read_bytes()
    dice = random.Random(6)
    refused = 0
    for _ in range(300):
        (case.folder / INDEX).write_bytes(whole)
        index = index_of(case.folder)
        node, key = dice.choice(list(places(index)))
        node[key] = dice.choice(odd)
        write_index(case.folder, index)
        case.optimizer = optim.Adam(case.model.parameters())
        refused += case.refusal() is not None
    assert refused > 150


def test_a_flipped_bit_names_its_tensor(case):
    file = case.file("model-*")
    tensors = load_file(file)
    tensors["norm.bias"].view(torch.int32)[2] ^= 1
    save_file(tensors, file)
    case.assert_refused(f'{file.name}" is damaged: "norm.bias" has the checksum')


def test_a_file_of_another_save(case, tmp_path):
    shutil.copy(Case(tmp_path / "other").file("training/*"), case.file("training/*"))
    case.assert_refused(r'state-.*" is damaged')


def test_sizes_and_depth_have_limits(case):
    file = case.file("model-*")
    file.write_bytes((2**63).to_bytes(8, "little") + b"{}")
    case.assert_refused(f"claims {2**63} bytes of JSON, and the limit is 100000000")
    (case.folder / INDEX).write_text("[" * 100_000 + "]" * 100_000)
    case.assert_refused("nested more than 64 deep")
    os.truncate(case.folder / INDEX, 100_000_001)
    case.assert_refused("claims 100000001 bytes")


def test_a_newer_version_is_neither_read_nor_replaced_but_new_fields_are_ignored(case):
    index = index_of(case.folder)
    write_index(case.folder, {"format": index["format"], "version": 2})
    case.assert_refused("has format version 2, but this Headrace knows only up to 1")
    with pytest.raises(ValueError, match=r"will not save over .* format version 2"):
        case.pipe.save(case.folder)
    write_index(case.folder, index | {"comment": "of a later release"})
    assert case.refusal() is None


@pytest.mark.parametrize("way", ["relative", "absolute", "link", "linked folder"])
def test_no_path_leaves_the_folder(case, tmp_path, way):
    file = case.file("training/*")
    outside = shutil.move(file.parent, tmp_path / "outside") / file.name
    if way == "link":
        file.parent.mkdir()
        file.symlink_to(outside)
    elif way == "linked folder":
        file.parent.symlink_to(outside.parent)
        with pytest.raises(ValueError, match="is a link or a file"):
            case.pipe.save(case.folder)
    else:
        index = index_of(case.folder)
        for record in index["training"].values():
            name = str(outside) if way == "absolute" else f"../outside/{file.name}"
            record["pieces"][0]["file"] = name
        write_index(case.folder, index)
    case.assert_refused("(is not in that folder|leads out of its folder)")
    assert list(outside.parent.iterdir()) == [outside]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.register_buffer("new", torch.ones(1)), 'of another model. It lacks "new"'),
        (lambda m: setattr(m.head, "bias", None), 'The model lacks "head.bias"'),
        (lambda m: m.double(), r'"embed.weight" is F32 \[5, 4\] in .* but F64 \[5, 4\]'),
        (lambda m: setattr(m.norm, "running_var", torch.ones(9)), r"\[4\] in .* but F32 \[9\]"),
        (lambda m: setattr(m.norm, "bias", m.norm.weight), 'ties "norm.bias" to "norm.weight"'),
    ],
)
def test_another_model(case, change, message):
    change(case.model)
    case.assert_refused(message)


def test_another_optimizer(case):
    case.optimizer = optim.SGD(case.model.parameters())
    case.assert_refused("was saved with Adam, but the optimizer is SGD")
    case.optimizer = optim.Adam(nn.Linear(2, 2).parameters())
    case.assert_refused("that is not the model's")
    case.pipe.save(case.folder)
    case.assert_refused("was saved without an optimizer")


def test_a_save_removes_only_its_own_files(case):
    foreign = ["config.json", "model-00001-of-00002.safetensors", "a.pending", "training/log.txt"]
    for name in foreign:
        (case.folder / name).write_text(name)
    old = case.file("training/state-*")
    case.pipe.save(case.folder, case.optimizer)
    assert [(case.folder / name).read_text() for name in foreign] == foreign
    assert case.file("training/state-*") != old


def test_a_folder_that_is_something_else_is_not_saved_over(case):
    def contents():
        return {path: path.read_bytes() for path in case.folder.rglob("*") if path.is_file()}

    (case.folder / INDEX).write_text("{}")
    before = contents()
    with pytest.raises(ValueError, match="will not save over a folder that it cannot read"):
        case.pipe.save(case.folder)
    with pytest.raises(ValueError, match="is a file, but a checkpoint is a folder"):
        case.pipe.save(case.folder / INDEX)
    assert contents() == before
    (case.folder / INDEX).unlink()
    with pytest.raises(ValueError, match=r"is not a checkpoint, and holds .*new or empty folder"):
        case.pipe.save(case.folder)
    assert len(contents()) == 2


def test_a_new_folder_may_hold_what_a_system_leaves_there(case, tmp_path):
    folder = tmp_path / "volume"
    (folder / "lost+found").mkdir(parents=True)
    (folder / ".DS_Store").write_text("kept")
    case.pipe.save(folder)
    case.pipe.load(folder)
    assert (folder / "lost+found").is_dir()
    assert (folder / ".DS_Store").read_text() == "kept"


def test_two_saves_do_not_share_a_folder(case):
    descriptor = os.open(case.folder, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    with pytest.raises(ValueError, match="another save is writing"):
        case.pipe.save(case.folder)
    os.close(descriptor)
    case.pipe.save(case.folder)
