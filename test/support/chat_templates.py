"""Chat templates in the styles of popular models, each with a small tokenizer.

`[[` and `]]` enclose what the model has to generate. They become `generation` tags in the copy that `transformers`
gets, and nothing in the one that torchtrain gets.
"""

import json
from functools import cache
from typing import NamedTuple

import tokenizers

from support.data import PROSE, new_folder


class Style(NamedTuple):
    template: str
    eos: str
    special: list[str]
    added: list[str]  # not flagged special
    ends_with: str
    spaces: bool = False  # the tokenizer is SentencePiece's kind, not GPT-2's


LLAMA = """{{ bos_token }}
{%- set has_system = messages[0].role == 'system' %}
{{- '<|start_header_id|>system<|end_header_id|>\n\nKnowledge ends in 2023.\n\n' }}
{%- if has_system %}{{ messages[0].content | trim }}{% set messages = messages[1:] %}{% endif %}<|eot_id|>
{%- if tools is not none %}
{{- '<|start_header_id|>user<|end_header_id|>\n\nYou may call these.\n\n' }}
{%- for tool in tools %}{{ tool | tojson(indent=4) + '\n\n' }}{% endfor %}
{{- messages[0].content | trim }}<|eot_id|>
{%- set messages = messages[1:] %}
{%- endif %}
{%- for m in messages %}
{{- '<|start_header_id|>' + ('ipython' if m.role == 'tool' else m.role) + '<|end_header_id|>\n\n' }}
{%- if 'tool_calls' in m %}{% set call = m.tool_calls[0].function %}
[[{{ '{"name": "' + call.name + '", "parameters": ' + call.arguments | tojson + '}<|eom_id|>' }}]]
{%- elif m.role == 'assistant' %}[[{{ m.content | trim }}<|eot_id|>]]
{%- elif m.role == 'tool' %}{{ m.content | tojson }}<|eot_id|>
{%- else %}{{ m.content | trim }}<|eot_id|>{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}{% endif %}"""

_QWEN = """{%- set system = messages[0].content if messages[0].role == 'system' else 'You are helpful.' %}
{{- '<|im_start|>system\n' + system }}
{%- if tools %}{{ '\n\n<tools>' }}{% for tool in tools %}{{ '\n' ~ (tool | tojson) }}{% endfor %}
{{- '\n</tools>' }}{% endif %}{{ '<|im_end|>\n' }}
{%- set ns = namespace(query=0) %}
{%- for m in messages %}{% if m.role == 'user' and not m.content.startswith('<tool_response>') %}
{%- set ns.query = loop.index0 %}{% endif %}{% endfor %}
{%- for m in messages %}
{%- if loop.first and m.role == 'system' %}{% continue %}{% endif %}
{%- if m.role == 'assistant' %}{% set text = m.content or '' %}{% set is_last = loop.last %}
{%- set is_current = loop.index0 > ns.query %}{{ '<|im_start|>assistant\n' }}[[RESPONSE
{%- for call in m.tool_calls or [] %}{{ '\n' if text or not loop.first }}
{{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' + call.function.arguments | tojson }}
{{- '}\n</tool_call>' }}{% endfor %}<|im_end|>]]{{ '\n' }}
{%- elif m.role == 'tool' %}{{ '<|im_start|>user' if messages[loop.index0 - 1].role != 'tool' }}
{{- '\n<tool_response>\n' + m.content + '\n</tool_response>' }}
{{- '<|im_end|>\n' if loop.last or messages[loop.index0 + 1].role != 'tool' }}
{%- else %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}PROMPT{% endif %}"""
QWEN_2_5 = _QWEN.replace("RESPONSE", "{{ text }}").replace("PROMPT", "")
QWEN_3 = _QWEN.replace(
    "RESPONSE",
    """{% set thought = m.reasoning_content or '' %}
{%- if not thought and '</think>' in text %}{% set thought = text.split('</think>')[0].split('<think>')[-1] %}
{%- set text = text.split('</think>')[-1].lstrip('\n') %}{% endif %}
{%- if is_current and (is_last or thought) %}
{{- '<think>\n' + thought.strip('\n') + '\n</think>\n\n' + text.lstrip('\n') }}{% else %}{{ text }}{% endif %}""",
).replace("PROMPT", "{{ '<think>\n\n</think>\n\n' if enable_thinking is false }}")

MISTRAL = """{%- set turns = messages[1:] if messages[0].role == 'system' else messages %}
{%- set questions = turns | selectattr('role', 'equalto', 'user') | list %}
{%- set ns = namespace(n=0) %}
{%- for m in turns if m.role != 'tool' and m.tool_calls is not defined %}
{%- if (m.role == 'user') != (ns.n % 2 == 0) %}{{ raise_exception('Roles must alternate.') }}{% endif %}
{%- set ns.n = ns.n + 1 %}{% endfor %}{{ bos_token }}
{%- for m in turns %}
{%- if m.role == 'user' %}{% set is_latest = m is sameas questions[-1] %}
{%- if tools and is_latest %}[AVAILABLE_TOOLS] {{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}
[INST] {{ messages[0].content + '\n\n' if is_latest and messages[0].role == 'system' }}{{ m.content }}[/INST]
{%- elif m.role == 'tool' %}[TOOL_RESULTS] {"content": {{ m.content }}, "id": "{{ m.tool_call_id }}"}[/TOOL_RESULTS]
{%- elif m.tool_calls is defined %}[[{{ '[TOOL_CALLS] [' }}{% for call in m.tool_calls %}
{{- (call.function | tojson)[:-1] + ', "id": "' + call.id + '"}' + (']' if loop.last else ', ') }}
{%- endfor %}{{ eos_token }}]]
{%- else %}[[{{ ' ' + m.content | trim + eos_token }}]]{% endif %}
{%- endfor %}"""

GEMMA = """{{ bos_token }}{% set has_system = messages[0].role == 'system' %}
{%- for m in (messages[1:] if has_system else messages) %}
{{- '<start_of_turn>' + ('model' if m.role == 'assistant' else 'user') + '\n' }}
{%- if m.role == 'assistant' %}[[{{ (m.content or '') | trim }}
{%- for call in m.tool_calls or [] %}{{ '```tool_code\n' ~ call.function.name ~ call.function.arguments ~ '\n```' }}
{%- endfor %}<end_of_turn>]]
{%- else %}{{ messages[0].content + '\n\n' if loop.first and has_system }}
{{- (tools | tojson) + '\n' if loop.first and tools }}{{ m.content | trim }}<end_of_turn>{% endif %}{{ '\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<start_of_turn>model\n' }}{% endif %}"""

DEEPSEEK = """{% set ns = namespace(system='', after_tool=false) %}
{%- for m in messages %}{% if m.role == 'system' %}{% set ns.system = m.content %}{% endif %}{% endfor %}
{{- bos_token + ns.system }}
{%- for m in messages %}
{%- if m.role == 'user' %}{% set ns.after_tool = false %}{{ '<User>' + m.content }}{% endif %}
{%- if m.role == 'assistant' %}
{{- '<outputs_end>' if ns.after_tool else '<Assistant>' }}{% set ns.after_tool = false %}
[[{{ (m.content or '').split('</think>')[-1] }}
{%- if m.tool_calls %}<calls_begin>{% for call in m.tool_calls %}
{{- call.function.name + '\n```json\n' + call.function.arguments | tojson + '\n```' }}{% endfor %}<calls_end>
{%- endif %}{{ eos_token }}]]{% endif %}
{%- if m.role == 'tool' %}{{ '<outputs_begin>' if not ns.after_tool }}{% set ns.after_tool = true %}
{{- '<output>' + m.content + '\n' }}{% endif %}
{%- endfor %}
{{- '<outputs_end>' if ns.after_tool }}
{{- '<Assistant><think>\n' if add_generation_prompt and not ns.after_tool }}"""

_CHATML, _THINK = ["<|im_start|>", "<|im_end|>"], ["<think>", "</think>"]
_CALLS = ["<tool_call>", "</tool_call>"]
_LLAMA = ["<|start_header_id|>", "<|end_header_id|>", "<|eom_id|>", "<|eot_id|>"]
_MISTRAL = [f"[{slash}{name}]" for name in ("INST", "AVAILABLE_TOOLS", "TOOL_RESULTS") for slash in ("", "/")]
_DEEPSEEK = ["<User>", "<Assistant>", "<calls_begin>", "<calls_end>", "<outputs_begin>", "<outputs_end>", *_THINK]
STYLES = {
    "llama-3.1": Style(LLAMA, "</s>", _LLAMA, [], "<|eot_id|>"),
    "qwen-2.5": Style(QWEN_2_5, "<|im_end|>", _CHATML, _CALLS, "<|im_end|>"),
    "qwen-3": Style(QWEN_3, "<|im_end|>", _CHATML, _CALLS + _THINK, "<|im_end|>"),
    "mistral": Style(MISTRAL, "</s>", [*_MISTRAL, "[TOOL_CALLS]"], [], "</s>", spaces=True),
    "gemma": Style(GEMMA, "</s>", [], ["<start_of_turn>", "<end_of_turn>"], "<end_of_turn>", spaces=True),
    "deepseek-r1": Style(DEEPSEEK, "</s>", [], _DEEPSEEK, "</s>"),
}


def with_tags(style):
    return STYLES[style].template.replace("[[", "{% generation %}").replace("]]", "{% endgeneration %}")


@cache
def style_folder(name):
    style, folder = STYLES[name], new_folder()
    model = tokenizers.Tokenizer.from_str(_trained(style.spaces))
    model.add_special_tokens(style.special)
    model.add_tokens([tokenizers.AddedToken(each, normalized=False) for each in style.added])
    model.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": style.eos}))
    # An empty statement takes the white space around it as a tag does.
    template = style.template.replace("[[", "{% if true %}").replace("]]", "{% endif %}")
    (folder / "chat_template.jinja").write_text(template)
    return folder


@cache
def _trained(spaces):
    """Trained on whole paragraphs, so that it has tokens that span line breaks, and so a response's edge."""
    model = tokenizers.Tokenizer(tokenizers.models.BPE())
    if spaces:
        model.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
        model.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
        alphabet = [*map(chr, range(1, 128)), "é", "日"]
    else:
        model.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        model.decoder = tokenizers.decoders.ByteLevel()
        alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    options = {"special_tokens": ["<s>", "</s>"], "initial_alphabet": alphabet, "show_progress": False}
    text = [PROSE[:30_000], "a.\n\n\nThe model\nThe\n\n" * 200]
    model.train_from_iterator(text, tokenizers.trainers.BpeTrainer(vocab_size=700, **options))
    return model.to_str()
