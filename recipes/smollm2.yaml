# A real model on real vLLM, small enough for a laptop's CPU: SmolLM2-135M learns arithmetic with LoRA.
# It needs `pip install 'swe2-trl[vllm,lora,gym]'`.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dtype: float32
use_peft: true
lora_r: 16
lora_alpha: 32
lora_dropout: 0.0
lora_target_modules: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]
output_dir: runs/smollm2

dataset_name: reasoning-gym
gym_tasks:
  chain_sum: {min_terms: 2, max_terms: 2, min_digits: 1, max_digits: 2}
generated_tasks: 2000
held_out_tasks: 48
# Any other tasks and rewards do as well:
#   dataset_name: trl-lib/DeepMath-103K          # or tasks.jsonl, .json, .csv, .parquet
#   reward_funcs: [trl.rewards:accuracy_reward]  # or rewards.py:is_correct

# This model ignores what it is told about effort at first, so the limits set the efforts apart.
efforts:
  medium: {prompt: "Answer at once.", max_tokens: 16}
  high: {prompt: "Think briefly, then answer.", max_tokens: 32}
  max: {prompt: "Think step by step, then answer.", max_tokens: 64}
calibration_tasks: 48
calibration_generations: 4

use_vllm: true
vllm_max_model_length: 256

# 6 groups of 6 episodes a step.
num_generations: 6
per_device_train_batch_size: 12
gradient_accumulation_steps: 3
max_completion_length: 64
max_steps: 30
learning_rate: 2.0e-4
lr_scheduler_type: constant

bf16: false
gradient_checkpointing: false
dataloader_pin_memory: false
logging_steps: 1
save_steps: 10
save_total_limit: 2
report_to: none
