"""One rank of a run in which a group of 8 is split evenly among the ranks."""

import os
import sys
from pathlib import Path

import torch
from support.trainers import gradients_of, small_trainer, tasks

folder, backend = Path(sys.argv[1]), sys.argv[2]
engine = {"vllm_max_model_length": 256, "engine_kwargs": {"kv_cache_memory_bytes": 2**26}}
trainer = small_trainer(
    folder,
    backend=backend,
    eval_dataset=tasks(5),
    num_generations=8,
    per_device_train_batch_size=8 // int(os.environ.get("WORLD_SIZE", "1")),
    generation_kwargs={"eos_token_id": list(range(3, 60))},
    cost_penalty="auto",
    final_eval=True,
    optim="sgd",
    max_steps=3,
    **engine if backend == "vllm" else {},
)
torch.save(gradients_of(trainer), folder / f"gradients-{trainer.accelerator.process_index}.pt")
trainer.close()
