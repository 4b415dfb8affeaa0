"""Made-up run folders, shaped like the lab's, for the tests of whatever reads one."""

import json
import math
import random

BASE = {"medium": (2.3, 0.31), "high": (7.9, 0.57), "max": (21.0, 0.83)}
FINAL = {"medium": (2.5, 0.56), "high": (7.5, 0.81), "max": (18.0, 0.97)}
SLOPES = {"medium": 0.1, "high": 0.029, "max": 0.011}


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def checkpoint(step, pairs, scale=1.0):
    points = {
        effort: {
            "cost": cost * scale,
            "solve_rate": rate,
            "slope": None,
            "slope_interval": None,
            "dominated": False,
            "cost_interval": [0.95 * cost * scale, 1.05 * cost * scale],
            "solve_rate_interval": [rate - 0.02, rate + 0.02],
            "tasks": 1500,
        }
        for effort, (cost, rate) in pairs.items()
    }
    return {"step": step, "points": points, "held_out": True}


def episode(step=1, effort="medium", success=1.0, cost=2.0, **fields):
    messages = [
        {"role": "user", "content": "One of these files has a bug: parser.py, lexer.py"},
        {"role": "assistant", "content": "read parser.py"},
        {"role": "tool", "name": "read", "content": "no bug here"},
        {"role": "assistant", "content": "edit lexer.py"},
    ]
    reward = None if success is None else success - 0.1 * cost
    row = {"step": step, "task_id": "t", "group_id": step, "effort": effort, "success": success, "cost": cost}
    return row | {"cost_penalty": 0.1, "reward": reward, "length": 8, "advantage": 0, "messages": messages} | fields


def make_run(folder, steps=40, base=BASE, final=FINAL, scale=1.0):
    """A finished run. `scale` multiplies every cost."""
    folder.mkdir(parents=True)
    slopes = {effort: slope / scale for effort, slope in zip(base, SLOPES.values(), strict=False)}
    checkpoints = [checkpoint(0, base, scale), checkpoint(steps, final, scale)]
    frontier = {"format": 1, "cost_penalty": slopes, "source": "frontier", "checkpoints": checkpoints}
    (folder / "frontier.json").write_text(json.dumps(frontier))
    efforts = {effort: {"prompt": f"Effort: {effort}", "max_tokens": None} for effort in base}
    (folder / "run.json").write_text(json.dumps({"format": 1, "model": "tiny-moe", "efforts": efforts}))
    noise = random.Random(0)
    rows = [_metrics(step, steps, base, final, slopes, scale, noise) for step in range(1, steps + 1)]
    write_lines(folder / "metrics.jsonl", rows)
    for step in {1, steps}:
        episodes = [episode(step, effort, success) for effort in base for success in (0.0, 1.0)]
        write_lines(folder / "rollouts" / f"step-{step:06}.jsonl", episodes)
    return folder


def _metrics(step, steps, base, final, slopes, scale, noise):
    learned = 1 - math.exp(-5 * step / steps)
    row = {"step": step, "mismatch/kl": 1e-9 * noise.lognormvariate(0, 1), "endings/done": 1.0, "unscored": 0.0}
    for effort in base:
        cost, rate = (start + learned * (end - start) for start, end in zip(base[effort], final[effort], strict=True))
        cost, rate = cost * scale * noise.gauss(1, 0.1), min(1, rate + noise.gauss(0, 0.04))
        values = {"cost": cost, "solve_rate": rate, "reward": rate - slopes[effort] * cost, "length": 3 * cost / scale}
        row |= {
            f"effort/{effort}/{name}": value for name, value in (values | {"cost_penalty": slopes[effort]}).items()
        }
    return row
