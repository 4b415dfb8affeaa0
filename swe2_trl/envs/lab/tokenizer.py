"""The lab's tiny language. A turn such as `read parser.py` is four tokens, and parses as a native tool call."""

import re

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from swe2_trl.envs.lab.task import FILES, SIZES, SUSPICIONS

EFFORTS = ("medium", "high", "max")
PAD, UNKNOWN, END, ASSISTANT = "<|pad|>", "<|unknown|>", "<|end|>", "<|assistant|>"
ROLES = ("<|system|>", "<|user|>", "<|tool|>", ASSISTANT)
WORDS = (
    *("Effort:", "read", "edit", ".py", "submitted", "done"),
    *(f" {effort}" for effort in EFFORTS),
    *(f"size={size}" for size in SIZES),
    *(f" {name}" for name in FILES),
    *(f" {name}.py:{suspicion}" for name in FILES for suspicion in SUSPICIONS),
    *(f"{name}.py:{finding}" for name in FILES for finding in ("clean", "bug")),
)

CHAT_TEMPLATE = """\
{%- for message in messages -%}
    <|{{ message.role }}|>{{ message.content }}
    {%- for call in message.tool_calls or [] -%}
        {{ call.function.name }}
        {%- for key, value in call.function.arguments.items() %} {{ '' if key == 'path' else key ~ '=' }}{{ value }}
        {%- endfor -%}
    {%- endfor -%}
    {{ '<|end|>' if message.role == 'assistant' }}
{%- endfor -%}
{{ '<|assistant|>' if add_generation_prompt }}"""

RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant"},
    "start_anchor": ASSISTANT,
    "fields": {
        "tool_calls": {
            "open_pattern": r"\A(?P<name>read|edit) ",
            "close": END,
            "repeats": True,
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": {"path": "{content}"}}},
        },
        "content": {"close": END},
    },
}


def lab_tokenizer() -> PreTrainedTokenizerFast:
    vocabulary = {token: index for index, token in enumerate((PAD, UNKNOWN, END, *ROLES, *WORDS))}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token=UNKNOWN))
    longest_first = "|".join(map(re.escape, sorted(WORDS, key=len, reverse=True)))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(longest_first), behavior="isolated")
    core.decoder = decoders.Fuse()
    core.add_special_tokens([PAD, UNKNOWN, END, *ROLES])
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token=PAD,
        unk_token=UNKNOWN,
        eos_token=END,
        chat_template=CHAT_TEMPLATE,
        response_template=RESPONSE_TEMPLATE,
        model_input_names=["input_ids", "attention_mask"],
    )
