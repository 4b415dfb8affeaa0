"""Small trainers, and a backend that says what a test tells it to."""

import inspect
import json
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import torch
from datasets import Dataset
from support.models import byte_tokenizer, plain_logprobs, tiny_model
from transformers import TrainerCallback

from swe2_trl import SWE2Config, SWE2Trainer
from swe2_trl.rollout.backends import Backend, Turn

TRL_SETTINGS = {
    "use_cpu": True,
    "bf16": False,
    "gradient_checkpointing": False,
    "report_to": "none",
    "disable_tqdm": True,
    "save_strategy": "no",
    "logging_steps": 1,
    "max_steps": 1,
    "learning_rate": 1e-2,
    "num_generations": 4,
    "per_device_train_batch_size": 4,
    "max_completion_length": 8,
}
SETTINGS = TRL_SETTINGS | {"cost_penalty": 1.0, "final_eval": False, "calibration_tasks": 8}
ONE_EFFORT = {"only": {}}
FREE = {f"usd_per_million_{kind}": 0 for kind in ("input", "cached_input", "output")}
SECONDS_ONLY = FREE | {"usd_per_hour": 3600, "tokens_per_second": None}


def tasks(count=16, chat=True):
    texts = [f"Task {'x' * (index % 5)}{index}" for index in range(count)]
    prompts = [[{"role": "user", "content": text}] for text in texts] if chat else texts
    return Dataset.from_dict({"prompt": prompts, "task_id": [f"t{index}" for index in range(count)]})


def starts_even(completion_ids, **_):
    return [float(ids[0] % 2 == 0) for ids in completion_ids]


def fixed_scores(*scores):
    def fixed(completions, **_):
        return [scores[index % len(scores)] for index in range(len(completions))]

    return fixed


def tool_call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def scripted(script, own_weights=False, shift=0.0):
    """A backend whose episode `key` says `script(key)[turn]`, with the model's log-probabilities plus `shift`."""

    class Scripted(Backend):
        has_own_weights = own_weights

        def __init__(self, trainer, sampling):
            super().__init__(trainer, sampling)
            self.context_tokens = trainer.model.config.max_position_embeddings
            self.waiting, self.turns, self.contexts = {}, {}, []

        def load_weights(self, weights):
            self.weights = dict(weights)

        def session(self):
            return nullcontext()

        def submit(self, key, request):
            self.waiting[key] = request

        @property
        def busy(self):
            return bool(self.waiting)

        def step(self):
            waiting, self.waiting = self.waiting, {}
            return [(key, self.answer(key, request)) for key, request in waiting.items()]

        def release(self, key):
            self.turns.pop(key, None)

        def answer(self, key, request):
            self.turns[key] = turn = self.turns.get(key, -1) + 1
            self.contexts.append(request.token_ids)
            tokenizer, text = self.trainer.processing_class, script(key)[turn]
            whole = [*(tokenizer.encode(text) if isinstance(text, str) else text), tokenizer.eos_token_id]
            ids = whole[: request.max_tokens]
            logprobs = plain_logprobs(self.trainer.model, request.token_ids, ids)
            return Turn(ids, [logprob + shift for logprob in logprobs], finished=ids == whole)

    return Scripted


def small_trainer(output_dir, backend_class=None, **options):
    """`options` mixes the trainer's arguments and the config's fields."""
    own = {name: options.pop(name) for name in list(options) if name in inspect.signature(SWE2Trainer).parameters}
    if "environment_factory" not in own:
        own.setdefault("reward_funcs", starts_even)
    defaults = {"model": tiny_model, "processing_class": byte_tokenizer, "train_dataset": tasks}
    own |= {name: make() for name, make in defaults.items() if name not in own}
    args = SWE2Config(output_dir=str(output_dir), **SETTINGS | options)
    patch = mock.patch("swe2_trl.trainer.trainer.find_backend", return_value=backend_class)
    with patch if backend_class else nullcontext():
        return SWE2Trainer(args=args, **own)


class Gradients(TrainerCallback):
    """Keeps the whole gradient of every step."""

    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        self.steps.append(torch.cat([p.grad.flatten().cpu() for p in model.parameters() if p.grad is not None]))


def gradients_of(trainer):
    trainer.add_callback(kept := Gradients())
    trainer.train()
    return kept.steps


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def rollouts(trainer):
    return [line for path in sorted(Path(trainer.args.output_dir).glob("rollouts/*.jsonl")) for line in lines(path)]


def logged(trainer):
    return lines(Path(trainer.args.output_dir) / "metrics.jsonl")


def document(trainer, name):
    return json.loads((Path(trainer.args.output_dir) / name).read_text())


def values(rows, key):
    return [row[key] for row in rows]
