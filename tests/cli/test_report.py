import json
import subprocess
import sys

import pytest
from run_folders import make_run

from swe2_trl.cli import main


def test_it_prints_the_path_and_loads_no_torch(tmp_path):
    run = make_run(tmp_path / "run")
    code = "import sys; from swe2_trl.cli import main; main(sys.argv[1:]); print('torch' in sys.modules)"
    result = subprocess.run([sys.executable, "-c", code, "report", run], capture_output=True, text=True, check=True)
    assert result.stdout.splitlines() == [str(run / "report.html"), "False"]


def test_json_names_the_files_written(tmp_path, capsys):
    out, svg = tmp_path / "new" / "page.html", tmp_path / "figure.svg"
    assert main(["report", str(make_run(tmp_path / "run")), "--out", str(out), "--svg", str(svg), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {"report": str(out), "svg": str(svg)}
    assert out.read_text(encoding="utf-8").startswith("<!doctype html>")
    assert svg.read_text(encoding="utf-8").startswith("<svg")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "nowhere does not exist"),
        (["."], "holds no run"),
        (["run/run.json"], "is a file"),
        (["run", "--out", "run"], "run is a folder"),
        (["run", "--out", "run/run.json/page.html"], "can't be written"),
    ],
)
def test_a_wrong_path_exits_2(tmp_path, monkeypatch, capsys, arguments, message):
    make_run(tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    assert main(["report", *arguments]) == 2
    assert message in capsys.readouterr().err
