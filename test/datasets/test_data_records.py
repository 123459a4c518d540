"""A field that changes a record's meaning is honoured, or refused until a key decides. Metadata is neither."""

import csv
import json
from decimal import Decimal

import pyarrow
import pyarrow.parquet
import pytest
from support.chat_templates import style_folder
from support.data import (
    CHATML,
    hugging_face_folder,
    json_lines,
    marked,
    samples_of,
    tokens_of,
    write,
)

from torchtrain import UserError

TEMPLATE = (
    "{% if tools %}tools {{ tools | tojson }};{% endif %}{% for m in messages %}{{ m.role }}={{ m.reasoning_content }}"
    "{{ m.content }}{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}</s>{% endfor %}"
)
TOOL = {"name": "f"}
OFFERED = 'tools [{"type": "function", "function": {"name": "f"}}];'
ARTICLE = "The ferry left late because fog lay on the sound."
ASKED = "When does the ferry leave?"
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


def saved_as(path, records):
    """In a table, each row has the fields of all."""
    rows = [dict.fromkeys(name for record in records for name in record) | record for record in records]
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            cells = [[json.dumps(v) if isinstance(v, list | dict) else v for v in row.values()] for row in rows]
            csv.writer(file).writerows([rows[0], *cells])
    else:
        write(path, json_lines(records))
    return path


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
    **{
        f"{name} beside {prompt}": ({prompt: "i", name: "q", response: "a"}, ONE.replace("q", "i\n\nq"))
        for prompt, name, response in [
            ("instruction", "text", "output"),
            ("instruction", "question", "answer"),
            ("instruction", "Article", "response"),
            ("question", "passage", "answer"),
            ("question", "text", "answer"),
            ("prompt", "content", "completion"),
        ]
    },
    "a text that has the answer": (
        {"question": "Why?", "text": ARTICLE, "answer": "fog"},
        f"user=Why?\n\n{ARTICLE};assistant=[[fog;]]",
    ),
    "the record again": (
        {"instruction": "i", "input": "q", "output": "a", "text": "### Task: i\n### Input: q\n### Reply: a</s>"},
        ONE.replace("q", "i\n\nq"),
    ),
    "the conversation again": ({"messages": [user(), assistant()], "text": f"{ARTICLE} User: q Bot: a"}, ONE),
    "a passage that the prompt has": (
        {"prompt": ARTICLE + "q", "passage": ARTICLE, "choices": ["fog", "late"], "completion": "a"},
        ONE.replace("q", ARTICLE + "q"),
    ),
    "metadata": (
        {"id": 7, "url": "https://a.example/b", "score": 0.5, "language": "en", "difficulty": "very hard", "label": 3}
        | {"source": ARTICLE, "page_title": ARTICLE, "notes": ARTICLE, "document": "a.pdf", "weight": "5 kg"}
        | {"question": "q", "answer": "a"},
        ONE,
    ),
    "metadata of a text": (
        {"text": "a", "label": 0, "summary": ARTICLE, "prompt": "q", "image": "https://a.example/b.png", "weight": 1},
        "[[<s>a;]]",
    ),
    "a fraction": ({"question": "q", "answer": 0.5}, ONE.replace("[a;", "[0.5;")),
    "a number in a turn": ({"messages": [user(), assistant(-2.25)]}, ONE.replace("[a;", "[-2.25;")),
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
    "reasoning beside an empty field for it": (
        {"messages": [user(), assistant(reasoning_content="", reasoning="r ")]},
        "user=q;assistant=[[r a;]]",
    ),
    "reasoning as a part, beside an empty field": (
        {"messages": [user(), assistant([{"type": "thinking", "text": "r "}, {"text": "a"}], reasoning_content="")]},
        "user=q;assistant=[[r a;]]",
    ),
    "reasoning as a part": (
        {"messages": [user(), assistant([{"type": "reasoning", "value": "r "}, {"type": "text", "value": "a"}])]},
        "user=q;assistant=[[r a;]]",
    ),
    "tools": ({"messages": [user(), assistant()], "tools": [TOOL]}, OFFERED + ONE),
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
        OFFERED + CALLED,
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
        OFFERED + CALLED,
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
    assert read(saved_as(tmp_path / "a.csv", [record])) == [text]
    assert not caplog.text


@pytest.mark.parametrize(
    "name",
    [
        "history",
        "weight of a turn",
        "lists",
        "tools",
        "OpenAI's older function calls",
        "metadata",
        "passage beside question",
    ],
)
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


def test_a_tool_call_in_json_that_a_table_wrote_has_only_its_own_arguments(tmp_path, caplog):
    tools = [{"name": "f", "parameters": {"properties": {"m": None, "n": {}}}}]
    records = [
        {"tools": tools, "messages": [user(), assistant("", tool_calls=[{"name": "f", "arguments": arguments}])]}
        for arguments in ({"m": None, "n": 1}, {"m": None, "n": None})
    ]
    text = (
        'tools [{"type": "function", "function": {"name": "f", "parameters": {"properties": {"n": {}}}}}];'
        'user=q;assistant=[[{"name": "f", "arguments": {"n": ?}};]]'
    )
    assert read_records(tmp_path, *records) == [text.replace("?", value) for value in ("1", "null")]
    assert "in 1 record, a tool call has a null argument" in caplog.text


TIDE = {"name": "tide", "description": "Its height.", "parameters": {"type": "object", "properties": {"port": {}}}}
BREST = {"name": "tide", "arguments": {"port": "Brést"}}
BREST_AS_TEXT = {"name": "tide", "arguments": '{"port":"Br\\u00e9st"}'}
STORED_TOOLS = {
    "OpenAI": ([{"type": "function", "function": TIDE}], [{"type": "function", "function": BREST_AS_TEXT}]),
    "ShareGPT": (json.dumps([TIDE]), json.dumps([BREST])),
    "flat": ([{"type": "function", **TIDE, "parameters": json.dumps(TIDE["parameters"])}], [BREST_AS_TEXT]),
    "Llama": (TIDE, {"name": "tide", "parameters": BREST["arguments"]}),
}


@pytest.mark.parametrize("way", STORED_TOOLS)
@pytest.mark.parametrize("style", ["qwen-2.5", "llama-3.1"])
def test_tools_and_calls_get_the_ids_that_transformers_gives_a_served_request(tmp_path, style, way):
    from transformers import PreTrainedTokenizerFast

    def turns(calls):
        return [user(), assistant("", tool_calls=calls), {"role": "tool", "content": "4.2"}, assistant()]

    tools, calls = STORED_TOOLS[way]
    path = write(tmp_path / "a.jsonl", json.dumps({"tools": tools, "messages": turns(calls)}))
    expected = PreTrainedTokenizerFast.from_pretrained(style_folder(style)).apply_chat_template(
        turns([{"type": "function", "function": BREST}]),
        tools=[{"type": "function", "function": TIDE}],
        return_dict=False,
    )
    assert tokens_of(samples_of(path, style_folder(style), seq_len=1024)) == expected


def test_a_template_that_joins_arguments_to_a_string_gets_them_as_json_text(tmp_path):
    template = TEMPLATE.replace("call.function | tojson", "call.function.name + call.function.arguments")
    path = write(tmp_path / "a.jsonl", json.dumps({"messages": [user(), assistant("", tool_calls=[BREST_AS_TEXT])]}))
    samples = samples_of(path, hugging_face_folder("bytes", template), seq_len=256)
    assert marked(samples) == ['user=q</s>assistant=[[tide{"port": "Brést"}</s>]]']


def test_a_number_or_a_truth_value_in_a_table_is_a_response_as_written(tmp_path):
    columns = [pyarrow.array([0.1], "float32"), pyarrow.array([Decimal("2.50")]), pyarrow.array([True])]
    for i, column in enumerate(columns):
        pyarrow.parquet.write_table(pyarrow.table({"question": ["q"], "answer": column}), tmp_path / f"{i}.parquet")
    assert read(tmp_path) == [ONE.replace("[a;", f"[{text};") for text in ("0.1", "2.50", "true")]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_each_record_is_read_as_its_own_kind(tmp_path, name):
    records = [{"text": "t"}, {"instruction": "i", "text": "q", "output": "a"}, {"instruction": "q", "output": "a"}]
    assert read(saved_as(tmp_path / name, records)) == ["[[<s>t;]]", ONE.replace("q", "i\n\nq"), ONE]


def test_an_unanswered_record_does_not_pass_for_plain_text(tmp_path, caplog):
    unanswered = {"instruction": "q", "output": "", "text": "### Task: q"}
    assert read_records(tmp_path, unanswered, {"instruction": "q", "output": "a"}) == [ONE]
    assert "left out 1 record with no response" in caplog.text


def test_a_column_of_json_values_gives_its_strings_unquoted(tmp_path):
    answers = pyarrow.array(['"a"', '{"n": 1}'], pyarrow.json_())
    pyarrow.parquet.write_table(pyarrow.table({"question": ["q", "q"], "answer": answers}), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == [ONE, 'user=q;assistant=[[{"n": 1};]]']


PAIR, TURNS = {"question": "q", "answer": "a"}, {"messages": [user(), assistant()]}
DPO = 'preference pair. Set objective.name = "dpo", or set data.ignore'
# A record, the field that is to blame, what is said of it, and what is trained once it is ignored.
REFUSED = {
    "chosen after turns": (
        {"messages": [*EARLIER, user()], "chosen": assistant(), "rejected": assistant("no")},
        *("rejected", DPO, "user=p;assistant=[[b;]]" + ONE),
    ),
    "chosen as text": ({"prompt": "q", "chosen": "a", "rejected": "0"}, "rejected", DPO, ONE),
    "chosen as the whole conversation": (
        {"prompt": "q", "chosen": [user(), assistant()], "rejected": [user(), assistant("no")]},
        *("rejected", DPO, ONE),
    ),
    "a pair with no prompt": (
        {"chosen": [user(), assistant()], "rejected": [user(), assistant("no")]},
        *("rejected", DPO, ONE),
    ),
    "chosen twice": (
        TURNS | {"chosen": [user(), assistant()], "rejected": [user(), assistant("no")]},
        *("rejected", DPO, ONE),
    ),
    "choices": (PAIR | {"choices": ["a", "b"]}, "choices", "named context", ONE),
    "prose under another name": (PAIR | {"Report": ARTICLE}, "report", "named context", ONE),
    "prose with no spaces": (
        PAIR | {"body": "渡し船は霧のために正午まで出発できませんでした"},
        "body",
        "named context",
        ONE,
    ),
    "a list of passages": (PAIR | {"contexts": [ARTICLE]}, "contexts", "named context", ONE),
    "a passage beside turns": (TURNS | {"passage": ARTICLE}, "passage", "named context", ONE),
    "a second prompt beside turns": (TURNS | {"instruction": "x"}, "instruction", "data.prompt_field", ONE),
    "a second response": ({"prompt": "q", "output": "a", "solution": ARTICLE}, "solution", "data.response_field", ONE),
    "a copy of the response": (PAIR | {"text": "a"}, "text", "repeats the response", ONE),
    "the record with another response": (
        {"question": ASKED, "answer": "9:00", "text": f"Q: {ASKED} A: noon"},
        *("text", "repeats the prompt", f"user={ASKED};assistant=[[9:00;]]"),
    ),
    "a response beside turns": (
        {"messages": [user(), assistant(), user("p")], "response": "b"},
        *("response", "Set data.response_field", ONE + "user=p;"),
    ),
    "arguments that are no JSON": (
        {"messages": [user(), assistant("", tool_calls=[{"name": "f", "arguments": "n=1"}])]},
        *("arguments", "not a JSON object", 'user=q;assistant=[[{"name": "f", "arguments": "n=1"};]]'),
    ),
    "tools as prose": (PAIR | {"tools": "a hammer"}, "tools", "a list of definitions", ONE),
    "a label of 0": (PAIR | {"label": 0}, "label", "may be a class", ONE),
    "a record's weight": (PAIR | {"sample_weight": 2}, "sample_weight", "only the weights 0 and 1", ONE),
    "a turn's weight": ({"messages": [user(), assistant(weight=0.5)]}, "weight", "only the weights 0 and 1", ONE),
    "a text's weight": ({"text": "a", "weight": 0.5}, "weight", "only the weights 0 and 1", "[[<s>a;]]"),
    "a weighted question": ({"messages": [user(weight=1), assistant()]}, "weight", "data.train_on_prompts", ONE),
    "a caption": ({"text": "a", "image": "a.png"}, "image", "only text is trained on", "[[<s>a;]]"),
    "a response beside text": ({"text": "a", "output": "b"}, "output", "data.prompt_field", "[[<s>a;]]"),
    "labels beside text": (
        {"text": "a", "input_ids": [5, 6], "labels": [-100, 6]},
        *("labels", 'data.text_field = "input_ids"', "[[<s>a;]]"),
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_field_that_would_be_lost_is_refused_until_it_is_ignored(tmp_path, name):
    record, field, reason, text = REFUSED[name]
    for extension in ("jsonl", "csv", "parquet"):
        with pytest.raises(UserError) as error:
            read(saved_as(tmp_path / f"a.{extension}", [record]))
        assert reason in str(error.value) and f'data.ignore = ["{field}"]' in str(error.value)
    assert read_records(tmp_path, record, ignore=[field.upper()]) == [text]
    assert read_records(tmp_path, record, ignore=["*"]) == [text]


def test_an_article_beside_a_headline_is_refused_until_a_key_decides(tmp_path):
    record = {"text": "Fog", "content": ARTICLE}
    with pytest.raises(UserError, match=r"content would go unused.*Set data\.text_field"):
        read_records(tmp_path, record)
    headline, article = (read_records(tmp_path, {"text": text}) for text in record.values())
    assert read_records(tmp_path, record, ignore=["content"]) == headline
    assert read_records(tmp_path, record, text_field="content") == article
    assert read_records(tmp_path, {"text": ARTICLE, "content": ARTICLE.upper()}) == article


def test_an_ignored_field_is_not_read_but_a_weight_of_0_holds(tmp_path):
    records = [PAIR | {"passage": "p", "label": False}, PAIR | {"answer": "wrong", "weight": 0}]
    assert read_records(tmp_path, *records, ignore=["passage", "label", "weight"]) == [ONE]


def test_each_source_ignores_its_own_fields(tmp_path):
    first, second = (str(saved_as(tmp_path / name, [PAIR | {"label": 0}])) for name in ("a.jsonl", "b.csv"))
    assert read([{"path": first, "ignore": ["label"]}]) == [ONE]
    with pytest.raises(UserError, match=r"b\.csv, line 2: label is '0'"):
        read([{"path": first, "ignore": ["label"]}, second])


def test_keys_that_name_the_fields_decide_too(tmp_path):
    record = {"prompt": "q", "chosen": "a", "rejected": "no", "report": ARTICLE}
    assert read_records(tmp_path, record, prompt_field="prompt", response_field="chosen") == [ONE]
    assert read_records(tmp_path, PAIR | {"text": "t", "image": "a.png"}, text_field="text") == ["[[<s>t;]]"]


@pytest.mark.parametrize(
    ("fields", "warning"),
    [
        ({"label": False}, "whose label is false"),
        ({"kto_tag": "False"}, "whose label is false"),
        ({"kto_tag": 0}, "whose label is false"),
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
    with pytest.raises(UserError, match=r"completion would go unused\. Set data\.response_field"):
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
        ({"input_ids": [5, 6, 7], "seq_lengths": [1, 1]}, "seq_lengths does not add up to the record's 3 tokens"),
        ({"input_ids": [5, 6], "label": [-100, 6]}, "label would go unused. Rename it to labels"),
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
    samples_of(tmp_path, folder, parse_special_tokens=False)
    assert "in 3 records, the text has the name of a special token" in caplog.text
    assert "data.parse_special_tokens" in caplog.text


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", json_lines([{"text": "<s>[INST] q [/INST] a</s>"}] * 2 + [{"text": "a"}])),
        ("a.jsonl", json_lines([{"prompt": "<|im_start|>user\nq<|im_end|>\n", "completion": "a"}])),
        ("a.txt", f"{ARTICLE}\n</s>\n" * 500),
    ],
    ids=["texts", "prompts", "one file"],
)
def test_data_that_is_mostly_laid_out_with_special_tokens_is_refused(tmp_path, name, content):
    with pytest.raises(UserError, match=rf"laid out .*{name}\. Set data\.parse_special_tokens = true .* or false"):
        read(write(tmp_path / name, content))


def test_data_that_only_speaks_of_special_tokens_stays_text(tmp_path):
    texts = ["Strike it out with <s> and </s> in HTML."] * 2 + ["<s>gone</s>"]
    folder = hugging_face_folder("bytes", TEMPLATE)
    samples = samples_of(write(tmp_path / "a.jsonl", json_lines({"text": text} for text in texts)), folder)
    assert tokens_of(samples).count(2) == 3


def test_a_special_tokens_name_in_a_tool_or_a_call_stays_text(tmp_path):
    calls = [{"name": "f", "arguments": {"</s>": "<s>"}}]
    record = {"tools": [{"name": "</s>"}], "messages": [user(), assistant("", tool_calls=calls)]}
    samples = samples_of(write(tmp_path / "a.jsonl", json.dumps(record)), style_folder("gemma"))
    assert [token for token in tokens_of(samples) if token < 2] == [0]
    assert "f{'</s>': '<s>'}" in marked(samples)[0]
