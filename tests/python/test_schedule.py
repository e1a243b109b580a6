"""`Schedule` reads the CSV files that PyTorch writes."""

import csv
from types import SimpleNamespace

import pytest
import torch
from torch.distributed.pipelining import schedules

import headrace as hr

TEXT = "0F0,0F1,0B0,0B1\n1F0,1B0,1F1,1B1\n"


def stand_in_stage(ranks, stages):
    """All that PyTorch asks of a stage in order to plan."""
    return SimpleNamespace(
        stage_index=0, num_stages=stages, group_size=ranks, group_rank=0, submod=torch.nn.Identity()
    )


def computed(order):
    """PyTorch's actions in the compute-only format, without overlaps."""
    lines = []
    for row in order.values():
        parts = [part for action in row if action for part in action.sub_actions or [action]]
        lines.append(",".join(str(part) for part in parts if part.is_compute_op) + "\n")
    return "".join(lines)


@pytest.mark.parametrize("form", ["compute_only", "compute_comms"])
@pytest.mark.parametrize(("ranks", "microbatches"), [(2, 4), (4, 12)])
@pytest.mark.parametrize(
    "name", ["LoopedBFS", "Interleaved1F1B", "InterleavedZeroBubble", "ZBVZeroBubble", "DualPipeV"]
)
def test_reads_what_pytorch_dumps(tmp_path, name, ranks, microbatches, form):
    stages = [stand_in_stage(ranks, 2 * ranks) for _ in range(2)]
    theirs = schedules.get_schedule_class(name)(stages, microbatches)
    theirs._dump_csv(tmp_path / "theirs.csv", form)

    ours = hr.Schedule.load(tmp_path / "theirs.csv")

    assert (ours.ranks, ours.stages, ours.microbatches) == (ranks, 2 * ranks, microbatches)
    assert ours.csv() == computed(theirs.pipeline_order)


def test_reads_the_order_of_pytorchs_gpipe(tmp_path):
    order = schedules.ScheduleGPipe(stand_in_stage(3, 3), 4).pipeline_order
    with (tmp_path / "gpipe.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, quoting=csv.QUOTE_ALL).writerows(order.values())
    assert hr.Schedule(tmp_path / "gpipe.csv").csv() == computed(order)


def test_every_way_in_gives_an_equal_schedule(tmp_path):
    file = tmp_path / "mine, final.csv"
    file.write_text(TEXT)
    read = [
        hr.Schedule.from_csv(TEXT),
        hr.Schedule.from_csv(TEXT.encode("utf-8-sig")),
        hr.Schedule.load(file),
        hr.Schedule.load(str(file)),
        hr.Schedule(file),
        hr.Schedule(str(file)),
        hr.Schedule("\ufeff" + TEXT + "\n" * 5000),
    ]
    assert set(read) == {hr.make_schedule("1f1b", 2, 2)}
    assert (read[0].name, read[2].name) == ("custom", "mine, final.csv")
    assert read[0] not in (hr.make_schedule("gpipe", 2, 2), TEXT)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("absent.csv", 'cannot read "absent.csv": No such file'),
        ("absent\udcff.csv", "cannot read"),
        ("0F0", "0B0 is missing"),
        ("0F0,0B0\n1F0,1é0", r"row 2, column 2 \(B2\)"),
    ],
)
def test_a_str_is_text_or_a_path(source, message):
    with pytest.raises(ValueError, match=message):
        hr.Schedule(source)


def test_make_schedule_takes_stages_per_rank():
    assert hr.make_schedule("interleaved", 2, 4).stages == 4
    assert hr.make_schedule("interleaved", 2, 4, stages_per_rank=3).stages == 6
    with pytest.raises(ValueError, match="1f1b has 1 stage per rank, not 2"):
        hr.make_schedule("1f1b", 2, 4, stages_per_rank=2)


def test_actions_can_be_kept_in_a_set():
    row = hr.make_schedule("zb-h1", 2, 3).actions(0)
    assert len({*row, hr.Action(0, hr.Pass.W, 2)}) == len(row) == 9
