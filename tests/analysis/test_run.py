import codecs

import pytest
from run_folders import BASE, checkpoint, edit_json, episode, make_run, write_lines

from swe2_trl.analysis.run import read_episodes, read_run
from swe2_trl.errors import InputError


@pytest.fixture
def folder(tmp_path):
    return make_run(tmp_path / "run", steps=3)


def test_efforts_and_points_are_read_cheapest_first(folder):
    run = read_run(folder)
    assert run.efforts == ["medium", "high", "max"]
    assert run.frontier.checkpoints[0].points["high"].cost == 7.9
    assert run.last_step == 3


def test_gaps_are_skipped_and_a_resumed_step_keeps_its_later_value(tmp_path):
    values = [(1, 1), (2, None), (3, float("nan")), (4, 9), (5, 9), (4, 4), (5, 5)]
    write_lines(tmp_path / "metrics.jsonl", [{"step": step, "loss": loss, "tag": "text"} for step, loss in values])
    loss = read_run(tmp_path).metrics["loss"]
    assert (loss.steps.tolist(), loss.values.tolist()) == ([1, 4, 5], [1, 4, 5])


@pytest.mark.parametrize("torn", [b'{"step": 4, "lo', '{"step": 4, "é'.encode()[:-1]])
def test_a_torn_last_line_is_left_out(folder, torn):
    with (folder / "metrics.jsonl").open("ab") as file:
        file.write(torn)
    assert read_run(folder).last_step == 3


def test_rollout_files_are_ordered_by_number(tmp_path):
    for step in (10, 9, 100):
        write_lines(tmp_path / "rollouts" / f"{step}.jsonl", [episode(step)])
    assert [next(read_episodes(file))["step"] for file in read_run(tmp_path).rollout_files] == [9, 10, 100]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"step": 2,', "row 2: not valid JSON"),
        (b"[2]", r"row 2: found \[2\], expected a JSON object"),
        (b'{"loss": 2}', "row 2: `step` is missing"),
        (b'{"step": 2, "mismatch/kl": "low"}', "row 2: `mismatch/kl` is 'low', expected a number"),
        (b'{"step": 2, "tag": "\xe9"}', "row 2: the text is not UTF-8"),
    ],
)
def test_a_damaged_row_is_named(tmp_path, line, message):
    (tmp_path / "metrics.jsonl").write_bytes(codecs.BOM_UTF8 + b'{"step": 1}\n' + line + b'\n{"step": 3}\n')
    with pytest.raises(InputError, match=f"metrics.jsonl, {message}"):
        read_run(tmp_path)


@pytest.mark.parametrize("name", ["frontier.json", "run.json"])
def test_a_newer_format_is_refused(folder, name):
    edit_json(folder / name, format=2, checkpoints="a new layout")
    with pytest.raises(InputError, match=f"{name} has format 2.*Upgrade"):
        read_run(folder)


@pytest.mark.parametrize("change", [{"cost": None}, {"cost": -1}, {"solve_rate": "high"}, {"cost_interval": [1]}])
def test_a_wrong_point_is_named(folder, change):
    base = checkpoint(0, BASE)
    base["points"]["max"] |= change
    edit_json(folder / "frontier.json", checkpoints=[base])
    with pytest.raises(InputError, match=f"frontier.json, `checkpoints` item 1.*`max`: `{next(iter(change))}` is"):
        read_run(folder)
