"""Real processes, with each group split between two of them."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.trainers import lines, values

pytestmark = pytest.mark.slow


def launch(folder, ranks, backend="transformers"):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = [
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    command = [sys.executable, *(torchrun if ranks > 1 else []), "-m", "support.rank_main", str(folder), backend]
    variables = {"PYTHONPATH": str(Path(__file__).parents[1]), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-4000:]
    return [row for path in sorted(folder.glob("rollouts/*.jsonl")) for row in lines(path)]


def test_two_ranks_compute_the_lambdas_advantages_and_gradients_of_one(tmp_path):
    one, two = launch(tmp_path / "one", 1), launch(tmp_path / "two", 2)
    assert len(set(values(one, "length"))) > 1
    assert two == one
    frontiers = [json.loads((tmp_path / name / "frontier.json").read_text()) for name in ("one", "two")]
    assert frontiers[0] == frontiers[1]
    for rank in (0, 1):
        found = torch.load(tmp_path / f"two/gradients-{rank}.pt")
        torch.testing.assert_close(found, torch.load(tmp_path / "one/gradients-0.pt"), rtol=1e-3, atol=1e-6)


def test_each_rank_can_run_an_engine_of_its_own(tmp_path):
    rows = launch(tmp_path, 2, "vllm")
    assert values(rows[:4], "messages") != values(rows[4:8], "messages"), "the ranks must not sample alike"
    assert max(values(lines(tmp_path / "metrics.jsonl"), "mismatch/max_logprob_gap")) < 1e-4
