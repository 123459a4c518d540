"""A field that changes a record's meaning is honoured, refused, or counted in a warning."""

import csv
import json

import pyarrow
import pyarrow.parquet
import pytest
from support.chat_templates import style_folder
from support.data import CHATML, corpus_of, hugging_face_folder, json_lines, marked, samples_of, tokens_of, write

from torchtrain import UserError

TEMPLATE = (
    "{% if tools %}tools {{ tools | tojson }};{% endif %}{% for m in messages %}{{ m.role }}={{ m.reasoning_content }}"
    "{{ m.content }}{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}</s>{% endfor %}"
)
TOOL = {"name": "f"}
CALL = {"name": "f", "arguments": {"n": 1}}


def user(text="q", **fields):
    return {"role": "user", "content": text, **fields}


def assistant(text="a", **fields):
    return {"role": "assistant", "content": text, **fields}


def read(path, **options):
    shown = marked(samples_of(path, hugging_face_folder("bytes", TEMPLATE), seq_len=256, **options))
    return [text.replace("</s>", ";") for text in shown]


def read_records(tmp_path, *records, **options):
    return read(write(tmp_path / "a.jsonl", json_lines(records)), **options)


ONE = "user=q;assistant=[[a;]]"
SECOND_ALONE = "user=p;assistant=b;" + ONE
EARLIER = [user("p"), assistant("b")]
CALLED = 'user=q;assistant=[[{"name": "f", "arguments": {"n": 1}};]]tool=r;assistant=[[a;]]'
HONOURED = {
    "question and answer": ({"question": "q", "answer": "a"}, ONE),
    "input and output": ({"Input": "q", "Output": "a"}, ONE),
    "prompt and response": ({"prompt": "q", "response": "a"}, ONE),
    "conversation": ({"conversation": [user(), assistant()]}, ONE),
    "context beside output": ({"instruction": "i", "context": "q", "output": "a"}, ONE.replace("q", "i\n\nq")),
    "context beside a question": ({"question": "i", "context": "q", "answer": "a"}, ONE.replace("q", "i\n\nq")),
    "context that the prompt has": ({"prompt": "i: q", "context": "q", "completion": "a"}, ONE.replace("q", "i: q")),
    "history": (
        {"instruction": "q", "output": "a", "system": "s", "history": [["p", "b"]]},
        "system=s;user=p;assistant=[[b;]]" + ONE,
    ),
    "system_prompt": ({"system_prompt": "s", "messages": [user(), assistant()]}, "system=s;" + ONE),
    "lists": ({"prompt": [*EARLIER, user()], "completion": [assistant()]}, SECOND_ALONE),
    "loss_mask of turns": ({"messages": [*EARLIER, user(), assistant()], "loss_mask": [0, 0, 0, 1]}, SECOND_ALONE),
    "loss_mask of responses": ({"messages": [*EARLIER, user(), assistant()], "loss_mask": [0, 1]}, SECOND_ALONE),
    **{
        f"{name} of a turn": (
            {"messages": [user("p"), assistant("b", **{name: off}), user(), assistant()]},
            SECOND_ALONE,
        )
        for name, off in {"weight": 0, "loss": False, "loss_weight": 0.0, "training": False, "masked": True}.items()
    },
    "an empty weight": ({"messages": [user(), assistant(weight=float("nan"))]}, ONE),
    "lists as pandas writes them": ({"prompt": str([user()]), "completion": str([assistant()])}, ONE),
    "a copy of the prompt": ({"prompt": "q", "messages": [user(), assistant()], "answer": "a"}, ONE),
    "a true label": ({"prompt": "q", "completion": "a", "label": True}, ONE),
    "parts": (
        {"messages": [user([{"type": "text", "value": "q"}]), assistant([{"type": "output_text", "text": "a"}])]},
        ONE,
    ),
    "reasoning": ({"prompt": "q", "completion": "a", "reasoning_content": "r "}, "user=q;assistant=[[r a;]]"),
    "reasoning as a part": (
        {"messages": [user(), assistant([{"type": "reasoning", "value": "r "}, {"type": "text", "value": "a"}])]},
        "user=q;assistant=[[r a;]]",
    ),
    "tools": ({"messages": [user(), assistant()], "tools": [TOOL]}, 'tools [{"name": "f"}];' + ONE),
    "OpenAI's older function calls": (
        {
            "functions": [TOOL],
            "messages": [
                user(),
                assistant(None, function_call=CALL),
                {"role": "function", "content": "r"},
                assistant(),
            ],
        },
        'tools [{"type": "function", "function": {"name": "f"}}];' + CALLED,
    ),
    "ShareGPT's calls": (
        {
            "tools": json.dumps([TOOL]),
            "conversations": [
                {"from": role, "value": text}
                for role, text in [
                    ("human", "q"),
                    ("function_call", json.dumps(CALL)),
                    ("observation", "r"),
                    ("gpt", "a"),
                ]
            ],
        },
        'tools [{"name": "f"}];' + CALLED,
    ),
    "empty fields": (
        {"prompt": "q", "completion": "a", "images": [], "tools": "[]", "history": [], "label": None},
        ONE,
    ),
}


@pytest.mark.parametrize("name", HONOURED)
def test_a_field_that_changes_a_records_meaning_is_honoured(tmp_path, caplog, name):
    record, text = HONOURED[name]
    assert read_records(tmp_path, record) == [text]
    with (tmp_path / "a.csv").open("w", newline="") as file:
        cells = [json.dumps(value) if isinstance(value, list) else value for value in record.values()]
        csv.writer(file).writerows([record, cells])
    assert read(tmp_path / "a.csv") == [text]
    assert not caplog.text


@pytest.mark.parametrize("name", ["history", "weight of a turn", "lists", "tools", "OpenAI's older function calls"])
def test_parquet_columns_mean_what_fields_do(tmp_path, name):
    record, text = HONOURED[name]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == [text]


@pytest.mark.parametrize("way", ["structs", "JSON values"])
def test_a_tool_call_in_a_table_has_only_its_own_arguments(tmp_path, way):
    def record(name):
        calls = [{"name": "f", "arguments": {name: 1}}]
        return {"tools": [{"properties": {name: {"type": "x"}}}], "messages": [user(), assistant("", tool_calls=calls)]}

    table = pyarrow.Table.from_pylist([record("m"), record("n")])
    if way == "JSON values":  # as `datasets` stores objects whose fields vary

        def as_json(values):
            return pyarrow.array(map(json.dumps, values), pyarrow.json_())

        tools = pyarrow.StructArray.from_arrays([as_json({name: {"type": "x"}} for name in "mn")], ["properties"])
        turns = as_json(record("m")["messages"] + record("n")["messages"])
        lists = pyarrow.ListArray.from_arrays
        table = pyarrow.table({"tools": lists([0, 1, 2], tools), "messages": lists([0, 2, 4], turns)})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    text = 'tools [{"properties": {"?": {"type": "x"}}}];user=q;assistant=[[{"name": "f", "arguments": {"?": 1}};]]'
    assert read(tmp_path / "a.parquet") == [text.replace("?", name) for name in "mn"]


def test_a_column_of_json_values_gives_its_strings_unquoted(tmp_path):
    answers = pyarrow.array(['"a"', '{"n": 1}'], pyarrow.json_())
    pyarrow.parquet.write_table(pyarrow.table({"question": ["q", "q"], "answer": answers}), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == [ONE, 'user=q;assistant=[[{"n": 1};]]']


WARNED = {
    "chosen after turns": (
        {"messages": [*EARLIER, user()], "chosen": assistant(), "rejected": assistant("no")},
        "user=p;assistant=[[b;]]" + ONE,
        "rejected is not used",
    ),
    "chosen as text": ({"prompt": "q", "chosen": "a", "rejected": "no"}, ONE, "rejected is not used"),
    "chosen as the whole conversation": (
        {"prompt": "q", "chosen": [user(), assistant()], "rejected": [user(), assistant("no")]},
        ONE,
        "rejected is not used",
    ),
    "chosen twice": (
        {"messages": [user(), assistant()], "chosen": [user(), assistant()], "rejected": [user(), assistant("no")]},
        ONE,
        "rejected is not used",
    ),
    "choices": ({"question": "q", "answer": "a", "choices": ["a", "b"]}, ONE, "choices is not a part of the prompt"),
    "a second prompt": ({"instruction": "q", "question": "x", "answer": "a"}, ONE, "question is not a part of the"),
    "a response beside turns": (
        {"messages": [user(), assistant(), user("p")], "response": "b"},
        ONE + "user=p;",
        "response is not used. Set data.response_field",
    ),
    "a null argument": (
        {"messages": [user(), assistant("", tool_calls=[{"name": "f", "arguments": {"n": None}}])]},
        'user=q;assistant=[[{"name": "f", "arguments": {"n": null}};]]',
        "a tool call has a null argument",
    ),
    "tools as prose": ({"question": "q", "answer": "a", "tools": "a hammer"}, ONE, "tools is not a list"),
    "a weight as prose": ({"question": "q", "answer": "a", "weight": "5 kg"}, ONE, "weight is not a number"),
    "a class label": ({"question": "q", "answer": "a", "label": 0}, ONE, "label is not used"),
    "a fraction": ({"messages": [user(), assistant(weight=0.5)]}, ONE, "a weight other than 0 or 1 is taken as 1"),
    "a weighted question": ({"messages": [user(weight=1), assistant()]}, ONE, "a turn that is not a response"),
    "a caption": ({"text": "a", "image": "a.png"}, "[[<s>a;]]", "image is not used"),
    "text beside a pair": ({"text": "a", "question": "q", "answer": "a"}, "[[<s>a;]]", "question and answer are not"),
    "text beside ids": ({"text": "a", "input_ids": [5], "labels": [5]}, "[[<s>a;]]", "input_ids and labels are not"),
}


@pytest.mark.parametrize("name", WARNED)
def test_a_field_that_has_no_effect_is_counted(tmp_path, caplog, name):
    record, text, warning = WARNED[name]
    assert read_records(tmp_path, record, record) == [text] * 2
    assert f"in 2 records, {warning}" in caplog.text


@pytest.mark.parametrize(
    ("fields", "warning"),
    [
        ({"label": False}, "whose label is false"),
        ({"kto_tag": "False"}, "whose label is false"),
        ({"weight": 0}, "whose label is false or whose weight is 0"),
        ({"loss_mask": [0, 0]}, "whose labels or turn weights leave no target"),
    ],
)
def test_a_record_that_is_marked_as_wrong_is_left_out_and_counted(tmp_path, caplog, fields, warning):
    good = {"prompt": "q", "completion": "a"}
    assert read_records(tmp_path, good | {"completion": "wrong"} | fields, good) == [ONE]
    assert f"left out 1 record {warning}" in caplog.text


def test_unanswered_turns_name_the_field_that_has_their_response(tmp_path):
    record = {"messages": [user()], "completion": "a"}
    with pytest.raises(UserError, match=r"completion is not used\. Set data\.response_field"):
        read_records(tmp_path, record)
    assert read_records(tmp_path, record, response_field="completion") == [ONE]


def test_a_turn_with_no_weight_is_not_learnt_even_with_the_prompts(tmp_path):
    record, _ = HONOURED["weight of a turn"]
    assert read_records(tmp_path, record, train_on_prompts=True) == ["[[user=p;assistant=]]b;[[user=q;assistant=a;]]"]


@pytest.mark.parametrize(
    ("record", "problem"),
    [
        ({"messages": [user(), assistant()], "images": ["a.png"]}, "the record has 'images'"),
        ({"prompt": "q", "completion": "a", "Audio": {"path": "a.wav"}}, "the record has 'Audio'"),
        ({"messages": [user(images=["a.png"]), assistant()]}, "a turn has 'images'"),
        ({"messages": [user([{"type": "image", "value": "a.png"}]), assistant()]}, "a part of type 'image'"),
        ({"messages": [user(), assistant(weight="heavy")]}, "weight is 'heavy'"),
        ({"messages": [user(), assistant()], "loss_mask": [0, 1, 1]}, "a flag for each of the 2 turns"),
        ({"instruction": "q", "output": "a", "history": ["p"]}, "history is not a list of"),
        ({"q": "q", "a": "a"}, r"among 'q', 'a'\. Set data.text_field .* data.prompt_field and data.response_field"),
        ({"input_ids": [5, 6, 7], "labels": [6, 7, -100]}, r"labels\[0\] is 6, but input_ids\[0\] is 5.*not shifted"),
        ({"input_ids": [5, 6], "labels": [6]}, "labels has 1 values, and input_ids 2"),
        ({"input_ids": [5, 600]}, "input_ids has 600, but the tokenizer's ids run from 0 to 599"),
        ({"input_ids": [5, 6], "pixel_values": [[0.5]]}, "the record has 'pixel_values'"),
        ({"input_ids": [5, 6.5]}, "input_ids is not a list of integers"),
    ],
)
def test_a_record_that_cannot_be_trained_as_meant_is_a_bad_one(tmp_path, record, problem):
    with pytest.raises(UserError, match=f"line 1: .*{problem}"):
        read_records(tmp_path, record)


def test_keys_name_other_fields(tmp_path):
    record = {"q": "q", "meta": {"a": "a"}, "text": "t", "answer": "b", "dialog": [user(), assistant()]}
    assert read_records(tmp_path, record, prompt_field="Q", response_field="meta.a") == [ONE]
    assert read_records(tmp_path, record, prompt_field="q") == ["user=q;assistant=[[b;]]"]
    assert read_records(tmp_path, {"dialog": record["dialog"]}, prompt_field="dialog") == [ONE]
    with pytest.raises(UserError, match="there is no field 'q' and 'reply' among"):
        read_records(tmp_path, record, prompt_field="q", response_field="reply")
    with pytest.raises(UserError, match=r"data\.text_field and data\.prompt_field are both set"):
        read_records(tmp_path, record, prompt_field="q", text_field="text")


def test_token_ids_train_as_they_are(tmp_path, caplog):
    records = [
        {"input_ids": [9, 8, 7, 0], "labels": [-100, -100, 7, 0], "attention_mask": [1, 1, 1, 0]},
        {"input_ids": [6, 5], "labels": [-100, -100]},
        {"input_ids": [1.0, 20.0, 30.0], "completion_mask": [0, 1, 1]},
    ]
    path = write(tmp_path / "a.jsonl", json_lines(records))
    window = samples_of(path).streams[0].read(0, 99)
    assert window.tokens.tolist() == [9, 8, 7, 1, 20, 30]
    assert window.is_target.tolist() == [False, False, True, False, True, True]
    assert window.opens.nonzero()[0].tolist() == [0, 3]
    assert "left out 1 record whose labels" in caplog.text
    with pytest.raises(UserError, match=r"holds token ids\. Set tokenizer\.path"):
        corpus_of(path, tokenizer=None)


@pytest.mark.parametrize(
    ("fields", "kept", "warning"),
    [
        ({"weight": 0}, [], "left out 1 record whose label is false or whose weight is 0"),
        ({"label": [-100, 6, 7]}, [5, 6, 7], "in 1 record, label is not used"),
        ({"seq_lengths": [2, 1]}, [5, 6, 7], "in 1 record, seq_lengths is not used, so the examples"),
        ({"position_ids": [0, 1, 0]}, [5, 6, 7], "in 1 record, position_ids is not used, so the examples"),
        ({"position_ids": [0, 0, 1], "attention_mask": [0, 1, 1], "seq_lengths": [2]}, [6, 7], ""),
    ],
)
def test_other_fields_of_token_ids_are_honoured_or_counted(tmp_path, caplog, fields, kept, warning):
    path = write(tmp_path / "a.jsonl", json_lines([{"input_ids": [8, 9]}, {"input_ids": [5, 6, 7], **fields}]))
    assert tokens_of(samples_of(path)) == [8, 9, *kept]
    assert warning in caplog.text if warning else not caplog.text


@pytest.mark.parametrize("kind", ["bytes", "spaces"])
def test_special_tokens_in_a_text_are_counted_or_else_parsed_as_transformers_does(tmp_path, caplog, kind):
    from transformers import PreTrainedTokenizerFast

    folder = hugging_face_folder(kind, CHATML)
    theirs = PreTrainedTokenizerFast.from_pretrained(folder)
    text, turns = "<|im_start|>user\nName it.<|im_end|>\n<|im_start|>a", [user("a<|im_end|>b"), assistant("<s> c")]
    write(tmp_path / "a.jsonl", json_lines([{"text": text}, {"text": f"<s>{text}</s>"}, {"text": "a"}]))
    write(tmp_path / "b.jsonl", json_lines([{"messages": turns}]))
    ids = [1, *theirs.encode(text), 2, *theirs.encode(f"<s>{text}</s>"), 1, *theirs.encode("a"), 2]
    chat = theirs.apply_chat_template(turns, return_dict=False)
    assert tokens_of(samples_of(tmp_path, folder, seq_len=256, parse_special_tokens=True)) == ids + chat
    assert not caplog.text
    samples_of(tmp_path, folder)
    assert "in 3 records, the text has the name of a special token" in caplog.text
    assert "data.parse_special_tokens" in caplog.text


def test_a_special_tokens_name_in_a_tool_or_a_call_stays_text(tmp_path):
    calls = [{"name": "f", "arguments": {"</s>": "<s>"}}]
    record = {"tools": [{"name": "</s>"}], "messages": [user(), assistant("", tool_calls=calls)]}
    samples = samples_of(write(tmp_path / "a.jsonl", json.dumps(record)), style_folder("gemma"))
    assert [token for token in tokens_of(samples) if token < 2] == [0]
    assert "f{'</s>': '<s>'}" in marked(samples)[0]
