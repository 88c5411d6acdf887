"""Which tokens an example gets, and which of them have labels."""

import json

import pytest
import transformers
from architectures import build
from transformers_zoo import TEMPLATE, bert, byte_tokenizer

from fsdbench.datasets import tokenized
from fsdbench.estimators import FsdError

CHAT = [
    {"role": "system", "content": "Yes."},
    {"role": "user", "content": "Say Yes."},
    {"role": "assistant", "content": "Yes."},
    {"role": "user", "content": "And now?"},
    {"role": "assistant", "content": "Nö"},
]
_EACH = "{% for m in messages %}[{{m.role}}]"
_OWN = "{% if m.role == 'assistant' %}"


def answers(examples, tokenizer):
    return "".join(tokenizer.decode([t for t in one["labels"] if t >= 0]) for one in examples)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (TEMPLATE, "Yes.</s>Nö</s>"),
        (_EACH + " {{m.content}} </s>{% endfor %}", "Yes. </s>Nö </s>"),
        (_EACH + "{{m.content}}{{'\\n\\n'}}{% endfor %}", "Yes.\nNö\n"),
        (
            _EACH + "{% if loop.last %}<think/>{% endif %}{{m.content}}</s>{% endfor %}<s>",
            "Yes.</s>Nö</s>",
        ),
        (
            _EACH + _OWN + "{% generation %}>{{m.content}}{% endgeneration %}{% else %}"
            "{{m.content}}{% endif %}</s>{% endfor %}",
            ">Yes.</s>>Nö</s>",
        ),
    ],
    ids=["plain", "spaces", "no end token", "a special last turn", "marked"],
)
def test_the_answers_count_with_the_token_that_ends_them(template, expected):
    tokenizer = byte_tokenizer(template, starts=True)
    (example,) = tokenized([{"messages": CHAT}], tokenizer)
    assert example["input_ids"] == tokenizer.apply_chat_template(CHAT)["input_ids"]
    assert answers([example], tokenizer) == expected


def test_a_tokenizer_without_offsets_finds_the_same():
    tokenizer = transformers.ByT5Tokenizer(chat_template=TEMPLATE)
    assert answers(tokenized([CHAT], tokenizer), tokenizer) == "Yes.</s>Nö</s>"


def test_tool_calls_are_answers_and_a_turn_of_weight_0_is_none():
    template = (
        _EACH
        + "{{m.content}}{% for c in m.tool_calls or [] %}call {{c.name}}{% endfor %}"
        + "</s>{% endfor %}"
    )
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "sum"}]}
    chat = [CHAT[1], CHAT[2] | {"weight": 0}, CHAT[3], call, {"role": "tool", "content": "3"}]
    tokenizer = byte_tokenizer(template)
    assert answers(tokenized([chat], tokenizer), tokenizer) == "call sum</s>"


RECORDS = {
    "messages": {"id": "a-1", "messages": CHAT[3:]},
    "ShareGPT": {
        "conversations": [{"from": "human", "value": "And now?"}, {"from": "gpt", "value": "Nö"}]
    },
    "Alpaca": {"instruction": "And now?", "input": "", "output": "Nö"},
    "roles": {"user": "And now?", "assistant": "Nö"},
    "prompt": {"prompt": "And now?", "completion": "Nö"},
    "prompt of messages": {"prompt": CHAT[3:4], "completion": CHAT[4:]},
}


@pytest.mark.parametrize("form", RECORDS)
def test_every_form_is_one_conversation_from_a_list_or_a_file(form, tmp_path):
    tokenizer = byte_tokenizer(TEMPLATE)
    (path := tmp_path / "a.json").write_text(json.dumps([RECORDS[form]] * 2))
    found = tokenized(path, tokenizer)
    assert (
        found == tokenized([RECORDS[form]] * 2, tokenizer) == tokenized([CHAT[3:]] * 2, tokenizer)
    )
    assert answers(found, tokenizer) == "Nö</s>" * 2


def test_without_a_template_a_completion_follows_its_prompt_and_a_chat_is_refused():
    tokenizer = byte_tokenizer(starts=True)
    (example,) = tokenized([RECORDS["prompt"]], tokenizer)
    assert tokenizer.decode(example["input_ids"]) == "<s>And now?Nö</s>"
    assert answers([example], tokenizer) == "Nö</s>"
    with pytest.raises(FsdError, match=r"Example 0 .* no chat template"):
        tokenized([CHAT], tokenizer)
    with pytest.raises(FsdError, match="No systems"):
        tokenized([CHAT], byte_tokenizer("{{ raise_exception('No systems') }}"))


@pytest.mark.parametrize("length", [2, 5, 16])
def test_a_cut_conversation_loses_no_answer_and_has_none_twice(length):
    tokenizer = byte_tokenizer(TEMPLATE)
    pieces = tokenized([CHAT], tokenizer, max_length=length)
    assert max(len(one["input_ids"]) for one in pieces) == length
    labels = [token for one in pieces for token in one["shift_labels"] if token >= 0]
    assert tokenizer.decode(labels) == "Yes.</s>Nö</s>"


@pytest.mark.parametrize("make", [lambda: byte_tokenizer(starts=True), transformers.ByT5Tokenizer])
def test_a_long_text_keeps_every_token_and_each_piece_has_its_special_tokens_once(make):
    tokenizer, text = make(), "The mill stood, still." * 3
    pieces = [one["input_ids"] for one in tokenized([text], tokenizer, max_length=23)]
    assert pieces == tokenizer([text[:22]] * 3)["input_ids"]
    spelled = tokenizer.decode(pieces[0])
    assert tokenized([spelled], tokenizer) == [{"input_ids": pieces[0]}]


def test_the_model_says_what_a_pair_is_for():
    tokenizer, pair = transformers.ByT5Tokenizer(), {"source": "Go home", "target": "Geh heim"}
    expected = tokenizer("Go home", text_target="Geh heim")
    assert tokenized([pair], tokenizer, build("t5")[0]) == [dict(expected)]
    asked = {"question": "Who?", "context": "Ann came."}
    assert tokenized([asked], tokenizer, bert()) == [dict(tokenizer("Who?", "Ann came."))]
    with pytest.raises(FsdError, match="--columns"):
        tokenized([asked], tokenizer)
    (example,) = tokenized([asked], tokenizer, columns=["context", "question"])
    assert answers([example], tokenizer) == "Who?</s>"


def test_a_template_that_reads_contents_as_parts_gets_them_so():
    parts = "{% for part in m.content %}{{part.text}}{% endfor %}</s>{% endfor %}"
    tokenizer = byte_tokenizer(_EACH + parts)
    (example,) = tokenized([CHAT], tokenizer)
    assert tokenizer.decode(example["input_ids"]).startswith("[system]Yes.</s>[user]Say Yes.</s>")
    assert answers([example], tokenizer) == "Yes.</s>Nö</s>"


def test_named_columns_are_two_inputs_to_an_encoder_even_if_it_has_a_template():
    tokenizer, record = (
        transformers.ByT5Tokenizer(chat_template=TEMPLATE),
        {"a": "Who?", "b": "Ann."},
    )
    found = tokenized([record], tokenizer, bert(), columns=["a", "b"])
    assert found == [dict(tokenizer("Who?", "Ann."))]


def test_an_input_beside_a_prompt_is_kept():
    tokenizer = byte_tokenizer()
    (example,) = tokenized([{"prompt": "Add.", "input": "1 2", "response": "3!"}], tokenizer)
    assert tokenizer.decode(example["input_ids"]) == "Add.\n\n1 23!</s>"
