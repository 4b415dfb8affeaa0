"""How much of the gap to the best possible policy each variant of the method closes in the lab.

Every arm has the same model, tasks, learning rate and budget. All are judged at the calibrated lambdas, on the
held-out tasks. Finished runs are kept in `--out`, so the script goes on from where it was stopped.
"""

import argparse
import dataclasses
import json
import os
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from swe2_trl.files import write_json

ARMS = {
    "calibrated": "calibrated lambda",
    "zero": "lambda 0",
    "too_large": "medium's lambda for all",
    "recalibrated": "recalibrated every 25 steps",
    "mean_baseline": "mean baseline",
    "stock": "GRPOTrainer, one length penalty",
}
# Per token of the completion. A read adds 7 tokens and takes 6.2 seconds on average, so this charges an average read
# what the middle effort's calibrated lambda (0.033 a second) does.
LENGTH_PENALTY = 0.03
# The shortest whole episode, one edit and a closing word, goes free. Charging for it would make saying nothing pay.
FREE_TOKENS = 9


def run_arm(arm: str, seed: int, steps: int, out: Path) -> dict[str, Any]:
    from swe2_trl.envs.lab.oracle import compare_with_best
    from swe2_trl.objective.frontier import Frontier
    from swe2_trl.recipe.build import build_trainer
    from swe2_trl.recipe.commands import load_recipe

    folder = out / f"{arm}-{seed}"
    settings = {"seed": seed, "max_steps": steps, "output_dir": folder, "save_strategy": "no"}
    settings["calibration_generations"] = 2  # the recipe is a quick demo, and measures more roughly
    if arm in ("too_large", "stock"):
        calibrated = json.loads((out / f"calibrated-{seed}" / "frontier.json").read_text())
    settings |= {
        "zero": lambda: {"cost_penalty": 0},
        "too_large": lambda: {"cost_penalty": calibrated["cost_penalty"]["medium"]},
        "recalibrated": lambda: {"recalibrate_steps": 25},
        "mean_baseline": lambda: {"baseline": "mean"},
    }.get(arm, dict)()
    trainer = build_trainer(load_recipe("lab", [f"--{name}={value}" for name, value in settings.items()]))
    if arm == "stock":
        train_with_stock_grpo(trainer)
        base, final = Frontier.from_json(calibrated["checkpoints"][0]), trainer.measure_frontier()
    else:
        trainer.train()
        base, final = map(Frontier.from_json, json.loads((folder / "frontier.json").read_text())["checkpoints"])
    comparison = compare_with_best(list(trainer.eval_dataset), base, final)
    points = {"base": base.to_json()["points"], "final": final.to_json()["points"]}
    return {"gap_closed": comparison["gap_closed"], "best": comparison["best_possible"]["points"], **points}


def train_with_stock_grpo(ours: Any) -> None:
    """Train `ours.model` with TRL's own trainer and defaults. It sees the same effort lines, dealt as evenly."""
    from trl import GRPOConfig, GRPOTrainer

    from swe2_trl.envs.lab.task import LabEnvironment
    from swe2_trl.recipe.file import read_recipe

    def length_penalty(completion_ids: list[list[int]], **_: Any) -> list[float]:
        return [-LENGTH_PENALTY * max(len(ids) - FREE_TOKENS, 0) for ids in completion_ids]

    def with_effort(row: dict[str, Any], index: int) -> dict[str, Any]:
        return {"prompt": ours.efforts[index % len(ours.efforts)].condition(row["prompt"])}

    known = {field.name for field in dataclasses.fields(GRPOConfig)}
    shared = known & {*read_recipe("lab")[1], "seed", "save_strategy"}
    GRPOTrainer(
        ours.model,
        reward_funcs=length_penalty,
        args=GRPOConfig(**{name: getattr(ours.args, name) for name in shared}),
        train_dataset=ours.train_dataset.map(with_effort, with_indices=True),
        environment_factory=LabEnvironment,
    ).train()


def result_of(arm: str, seed: int, args: argparse.Namespace) -> dict[str, Any]:
    """Each run has a process and a core of its own."""
    path = args.out / f"{arm}-{seed}" / "result.json"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        print(f"Running {arm}, seed {seed}", file=sys.stderr)
        command = [sys.executable, __file__, f"--steps={args.steps}", f"--out={args.out}", "--one", arm, str(seed)]
        with (path.parent / "log.txt").open("w") as log:
            subprocess.run(command, stdout=log, stderr=log, check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    return json.loads(path.read_text())


def summarize(runs: list[dict[str, Any]], which: str = "final") -> dict[str, Any]:
    summary = {}
    for effort in runs[0][which]:
        point = {key: statistics.mean(run[which][effort][key] for run in runs) for key in ("cost", "solve_rate")}
        gaps = [run["gap_closed"][effort] for run in runs]
        summary[effort] = point | ({"gap_closed": statistics.mean(gaps), "by_seed": gaps} if which == "final" else {})
    return summary


def show(results: dict[str, Any]) -> None:
    efforts = list(results["base"])
    table = Table("Run", *efforts, box=box.MARKDOWN, caption="Cost, solve rate; gap closed (lowest to highest seed)")
    for label, summary in [(ARMS[arm], s) for arm, s in results["arms"].items()] + [
        (name, results[name]) for name in ("base", "best")
    ]:
        cells = [
            f"{p['cost']:.1f}, {p['solve_rate']:.2f}"
            + (
                f"; {p['gap_closed']:.2f} ({min(p['by_seed']):.2f} to {max(p['by_seed']):.2f})"
                if "by_seed" in p
                else ""
            )
            for p in summary.values()
        ]
        table.add_row(label, *cells)
    Console(width=160).print(table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300, help="of 192 rollouts each")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--jobs", type=int, default=2, help="how many runs go at once")
    parser.add_argument("--out", type=Path, help="default: runs/benchmark-lab-STEPS")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    args.out = args.out or Path(f"runs/benchmark-lab-{args.steps}")
    if args.one:
        arm, seed = args.one
        return write_json(args.out / f"{arm}-{seed}" / "result.json", run_arm(arm, int(seed), args.steps, args.out))

    runs = {}
    with ThreadPoolExecutor(args.jobs) as pool:
        for arms in (["calibrated"], [arm for arm in args.arms if arm != "calibrated"]):  # the others need its lambdas
            started = {arm: [pool.submit(result_of, arm, seed, args) for seed in range(args.seeds)] for arm in arms}
            runs |= {arm: [future.result() for future in futures] for arm, futures in started.items()}
    results = {
        "steps": args.steps,
        "seeds": args.seeds,
        "arms": {arm: summarize(by_seed) for arm, by_seed in runs.items()},
        **{name: summarize(runs["calibrated"], name) for name in ("base", "best")},
    }
    print(json.dumps(results, indent=2)) if args.json else show(results)


if __name__ == "__main__":
    main()
