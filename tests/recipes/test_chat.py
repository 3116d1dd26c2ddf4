"""The chat recipe on tiny models, against transformers running each conversation by itself."""

import gzip
import json
import math
import random
from pathlib import Path

import pyarrow.parquet
import pytest
import tokenizers
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from peft import PeftModel
from support import DDP, close, logged, refusal, warnings_of, weights
from transformers import AutoModelForCausalLM, AutoTokenizer

import trainkit
from trainkit.recipes.chat.abilities import abilities_of
from trainkit.recipes.chat.data import Conversations, collate
from trainkit.recipes.chat.loss import AnswerLoss, pack

PAD, EOS, START, END = "<pad>", "<eos>", "<start>", "<end>"
END_ID = 131  # after the 128 letters
PROMPT = "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
CHATML = "{% for m in messages %}<start>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}" + PROMPT
SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
ARCHITECTURES = {  # and whether each can pack
    "llama": (SIZES | {"max_position_embeddings": 256}, True),
    "gpt2": ({"n_embd": 16, "n_head": 2, "n_positions": 100, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}, True),
    "gemma2": (SIZES | {"head_dim": 8, "sliding_window": 8, "final_logit_softcapping": 0.5}, True),
    "bloom": ({"hidden_size": 16, "n_head": 2}, False),
    "mamba": ({"hidden_size": 16, "state_size": 4}, False),
    "lfm2": (SIZES | {"layer_types": ["conv", "full_attention"]}, False),
}


def make_model(folder, kind="llama", template=CHATML):
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(code): code for code in range(128)}, []))
    letters.decoder = tokenizers.decoders.Fuse()
    letters.add_special_tokens([PAD, EOS, START, END])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=letters, pad_token=PAD, eos_token=EOS)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    ids = {"vocab_size": 132, "pad_token_id": 128, "eos_token_id": 129, "bos_token_id": None}
    config = transformers.AutoConfig.for_model(
        kind, num_hidden_layers=2, initializer_range=0.3, **ids, **ARCHITECTURES[kind][0]
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("llama"))


def turns(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def lopsided(count):
    draw = random.Random(0)

    def text():
        return "".join(draw.choices("abcdef", k=draw.choice([3, 4, 11])))

    return [turns(*(text() for _ in range(draw.choice([2, 2, 4])))) for _ in range(count)]


def write(lines, name="chats.jsonl"):
    records = ({"messages": each} if isinstance(each, list) else each for each in lines)
    Path(name).write_text("".join((each if isinstance(each, str) else json.dumps(each)) + "\n" for each in records))
    return name


def recipe(model, *words):
    return "recipe=chat", f"model.name={model}", "data.train=chats.jsonl", "trainer.log_every=1", *words


QUIET = "callbacks.sample=null", "data.val=null"
PLAIN = *QUIET, "transforms=[]", "scheduler=null", "optimizer={_target_:torch.optim.SGD,lr:0.1}"


def by_hand(messages):
    """The tokens and labels of CHATML, written out without a tokenizer."""
    ids, labels = [], []
    for message in messages:
        head, body = [130, *f"{message['role']}\n".encode()], [*message["content"].encode(), END_ID]
        ids += [*head, *body, 10]
        labels += [-100] * len(head) + (body if message["role"] == "assistant" else [-100] * len(body)) + [-100]
    return torch.tensor([ids]), torch.tensor([labels])


def one_by_one(model, conversations):
    examples = [by_hand(each) for each in conversations]
    counts = [(labels != -100).sum() for _, labels in examples]
    losses = [model(input_ids=ids, labels=labels).loss for ids, labels in examples]
    return sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)


def shown(model, *lines, **options):
    """Each line as the model sees it, with what is learnt in braces."""
    tokenizer, texts = AutoTokenizer.from_pretrained(model), []
    for sample in Conversations([write(lines)], model, **options):
        pieces = zip(tokenizer.convert_ids_to_tokens(sample["input_ids"].tolist()), sample["labels"], strict=True)
        texts.append("".join(each if label == -100 else f"«{each}»" for each, label in pieces).replace("»«", ""))
    return texts


def spying(run):
    """The tokens of each forward pass of a run, in training and in validation."""
    seen = {True: [], False: []}

    def look(module, inputs):
        if isinstance(module, torch.nn.Embedding) and module.num_embeddings == 132:
            seen[torch.is_grad_enabled()].append(inputs[0])

    with torch.nn.modules.module.register_module_forward_pre_hook(look):
        run()
    return seen[True], seen[False]


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_a_batch_has_the_loss_and_gradients_of_its_conversations_one_by_one(kind):
    name, conversations = make_model("tiny", kind), lopsided(7)
    batch = collate(list(Conversations([write(conversations)], name)))
    model, loss, rows = AutoModelForCausalLM.from_pretrained(name), AnswerLoss(name), []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    found, expected = loss(model, batch), one_by_one(model, conversations)
    assert (rows[0] < 7) == ARCHITECTURES[kind][1]
    close(found, expected)
    gradients = [torch.autograd.grad(each, list(model.parameters())) for each in (found, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)


@given(st.lists(st.integers(1, 3000), min_size=1, max_size=20))
def test_packing_places_each_conversation_once_and_within_the_context(lengths):
    rows = pack(dict(enumerate(lengths)), 3000)
    assert sorted(index for row in rows for index in row) == list(range(len(lengths)))
    assert all(0 < sum(lengths[index] for index in row) <= 3000 for row in rows)


def test_trying_an_architecture_leaves_the_random_state_alone():
    transformers.MistralConfig(num_hidden_layers=3).save_pretrained("large")  # far too wide to build
    before = torch.get_rng_state()
    assert abilities_of("large").packs
    assert torch.equal(torch.get_rng_state(), before)


EACH = "{% for m in messages %}"
TEMPLATES = {
    "plain": (
        CHATML,
        "<start>user\nQ<end>\n<start>assistant\n«A<end>»\n<start>user\nA<end>\n<start>assistant\n«B<end>»",
    ),
    "with marks that miss the end of the turn": (
        EACH + "{{ m.role[0] }}:{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}"
        "{% else %}{{ m.content }}{% endif %}<end>{% endfor %}{% if add_generation_prompt %}a:{% endif %}",
        "u:Q<end>a:«A<end>»u:A<end>a:«B<end>»",
    ),
    "with a block in the last answer alone": (
        EACH + "{{ m.role[0] }}:{% if loop.last and m.role == 'assistant' %}(hm){% endif %}{{ m.content }}<end> "
        "{% endfor %}{% if add_generation_prompt %}a:{% endif %}",
        "u:Q<end> a:«A<end>» u:A<end> a:«(hm)B<end>»",
    ),
    "that ends the text with another token": (
        EACH + "{{ m.role[0] }}:{{ m.content }}<end>{% endfor %}{{ 'a:' if add_generation_prompt else '<eos>' }}",
        "u:Q<end>a:«A<end>»u:A<end>a:«B<end>»",
    ),
    "that moves text to the last question": (
        EACH + "{% if m.role == 'user' %}[{% if loop.revindex < 3 %}rules {% endif %}{{ m.content }}]"
        "{% else %}{{ m.content }}<eos>{% endif %}{% endfor %}",
        "[Q]«A<eos>»[rules A]«B<eos>»",
    ),
    "without a generation prompt": (
        EACH + "{{ m.role[0] }}:{{ m.content }}<end>{% endfor %}",
        "u:Q<end>«a:A<end>»u:A<end>«a:B<end>»",
    ),
    "that ends the last answer in another token": (
        EACH + "{{ m.role[0] }}:{{ m.content }}{{ '<eos>' if loop.last and m.role == 'assistant' else '<end>' }}"
        "{% endfor %}{% if add_generation_prompt %}a:{% endif %}",
        "u:Q<end>a:«A<end>»u:A<end>a:«B<eos>»",
    ),
    "whose only token ends the text": (
        EACH + "{{ m.role[0] }}:{{ m.content }};{% endfor %}{{ 'a:' if add_generation_prompt else '<eos>' }}",
        "u:Q;a:«A;»u:A;a:«B;<eos>»",
    ),
    "in which the next turn ends an answer": (
        EACH + "{{ '<start>' if m.role == 'user' else '<end>' }}{{ m.content }}{% endfor %}"
        "{% if add_generation_prompt %}<end>{% endif %}",
        "<start>Q<end>«A<start>»A<end>«B<start>»",
    ),
    "without special tokens": (
        EACH + "{{ m.role[0] }}:{{ m.content }};;{% endfor %}{% if add_generation_prompt %}a:{% endif %}",
        "u:Q;;a:«A;;»u:A;;a:«B;;»",
    ),
}


@pytest.mark.parametrize("kind", TEMPLATES)
def test_only_answers_and_their_ends_are_learnt_under_a_template(kind):
    template, expected = TEMPLATES[kind]
    assert shown(make_model("tiny", template=template), turns("Q", "A", "A", "B", "unanswered")) == [expected]


def test_the_common_spellings_mean_the_same(llama):
    question, answer = turns("Q\n\nC", "A")
    spellings = [
        json.dumps([question, answer]),
        {"conversations": [{"from": "human", "value": "Q\n\nC"}, {"from": "gpt", "value": "A"}], "system": ""},
        {"conversation": [question, answer | {"content": [{"type": "text", "text": "A"}], "tool_calls": None}]},
        {"prompt": "Q\n\nC", "completion": "A"},
        {"prompt": [question], "completion": [answer]},
        {"instruction": "Q", "input": "C", "output": "A"},
        {"instruction": "Q\n\nC", "input": "", "output": "A"},
        {"instruction": "Q", "context": "C", "response": "A"},
        {"question": "Q\n\nC", "answer": "A"},
        {"input": "Q\n\nC", "output": "A"},
    ]
    assert shown(llama, *spellings) == ["<start>user\nQ\n\nC<end>\n<start>assistant\n«A<end>»"] * len(spellings)


CALL = {"function": {"name": "f", "arguments": {"a": 1}}}
FORGETFUL = (
    "{% for m in messages if m.role != 'tool' %}<start>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}"
    "{% if m.tool_calls %}{{ m.tool_calls[0] | tojson }}{% endif %}<end>\n{% endfor %}" + PROMPT
)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ({"instruction": "Be brief.", "question": "Q", "answer": "A"}, "instruction and question, which differ"),
        ({"messages": turns("Q", "A", "R"), "response": "B"}, "move response there"),
        ({"prompt": turns("Q"), "context": "C", "completion": "A"}, "context has no place"),
        ([*turns("Q"), {"role": "assistant", "content": "A", "function_call": CALL}], "has a function_call"),
        (turns("Q", "<think>hm</think>A"), "last answer's content, from 'hm' on"),
        ([*turns("Q"), {"role": "assistant", "content": "A", "reasoning_content": "hm"}], "answer's reasoning_content"),
        ([*turns("Q"), {"role": "assistant", "tool_calls": [CALL, CALL]}], "leaves out the last tool call"),
        (
            [*turns("Q", "A"), {"role": "tool", "content": "42"}, turns("", "It is 42")[1]],
            "leaves out the tool message",
        ),
        ([*turns("Q"), {"role": "assistant", "tool_calls": [{"name": END}]}], "contains <end>"),
    ],
)
def test_no_part_of_a_line_is_dropped(line, expected):
    model = make_model("tiny", template=FORGETFUL)
    assert shown(model, turns("Q", "<think>hm</think>A", "R", "B"), {"prompt": "Say Q.", "query": "Q", "answer": "A"})
    with pytest.raises(trainkit.TrainkitError, match=expected):
        shown(model, line)


def test_a_conversation_is_held_out_with_its_start_in_any_spelling(llama):
    long = turns("Q", "A", "R", "B")
    lines = long[:2], long, {"prompt": long[:3], "completion": long[3:]}, turns("S", "C")
    first, *same, other = Conversations([write(lines)], llama).hold_out_together
    assert same == [first] * 2 and other != first


def test_earlier_answers_can_be_context_alone(llama):
    first, bad, second, good = turns("Q", "bad", "R", "good")
    lines = [first, bad | {"weight": 0}, second, good], {"prompt": [first, bad, second], "completion": [good]}
    assert [text.partition("«")[2] for text in shown(llama, *lines)] == ["good<end>»"] * 2


def test_tool_calls_are_learnt_and_their_results_are_not():
    template = (
        "{{ tools[0].name if tools }}" + EACH + "{{ m.role[0] }}:{{ m.content }}{% for c in m.tool_calls %}"
        "{{ c.function.name }}({{ c.function.arguments.x }}){% endfor %}<end>{% endfor %}"
        "{% if add_generation_prompt %}a:{% endif %}"
    )
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": '{"x": 1}'}}]}
    question, answer = turns("Q", "A")
    line = {"messages": [question, call, {"role": "tool", "content": "2"}, answer], "tools": [{"name": "f"}]}
    assert shown(make_model("tiny", template=template), line) == ["fu:Q<end>a:«f(1)<end>»t:2<end>a:«A<end>»"]


def test_compressed_files_byte_order_marks_and_other_line_ends(llama):
    line = json.dumps({"system": "S", "prompt": "Q\u2028", "completion": "A"}, ensure_ascii=False)
    Path("a.jsonl.gz").write_bytes(gzip.compress(f"\ufeff{line}\r\n\r\n{line}".encode()))
    expected = by_hand([{"role": "system", "content": "S"}, *turns("Q", "A")])[0][0, :-1].tolist()
    assert [each["input_ids"].tolist() for each in Conversations(["a.jsonl.gz"], llama)] == [expected] * 2


BAD_LINES = {
    "not JSON": '{"messages": [',
    "no JSON object": "7",
    "keys (text) make no conversation": {"text": "Hello"},
    "messages is not a list": {"messages": "Hello"},
    "list of messages is empty": {"messages": []},
    "message 1 is no JSON object": ["Q", "A"],
    "role 'critic'": [{"role": "critic", "content": "Q"}],
    "content of message 2 is missing": turns("Q", None),
    "content of message 1 is not text": turns([{"type": "image"}], "A"),
    "has no answer": turns("Q"),
    "conversation has no answer": {"prompt": "Q", "chosen": "A", "rejected": "B"},
    "an answer is empty": turns("Q", " "),
    "either could be the answer": {"question": "Q", "answer": "A", "response": "B"},
    "contains <end>": turns("Q<end>", "A"),
    "half of a character": turns("Q\ud83d", "A"),
    "cannot write the tool calls": [*turns("Q"), {"role": "assistant", "tool_calls": [{"name": "f"}]}],
    "no place for tools": {"messages": turns("Q", "A"), "tools": [{"name": "f"}]},
    "320 tokens, and data.reader.max_tokens is 256 (": turns("Q", "A" * 299),
    "no answer starts": turns("Q" * 299, "A"),
}


@pytest.mark.parametrize("cause", BAD_LINES)
def test_a_bad_line_is_named(llama, cause):
    with pytest.raises(trainkit.TrainkitError, match=r"^chats\.jsonl, line 3: ") as caught:
        shown(llama, turns("Q", "A"), "", BAD_LINES[cause])
    assert cause in str(caught.value)


def test_a_bad_line_stops_the_run_before_its_first_step(llama):
    write([*lopsided(9), turns("Q")])
    assert "chats.jsonl, line 10: the conversation has no answer" in refusal(*recipe(llama, "hydra.run.dir=run"))
    assert not Path("run/metrics.jsonl").exists()


@pytest.mark.parametrize("indent", [None, 2])
def test_one_json_document_is_refused_with_its_conversion(llama, indent):
    Path("chats.jsonl").write_text(json.dumps([{"prompt": "Q", "completion": "A"}], indent=indent))
    assert "lines=True" in refusal(*recipe(llama))


def test_a_tokenizer_without_a_template_is_named():
    write(lopsided(4))
    assert "model.name=base: its tokenizer has no chat template" in refusal(*recipe(make_model("base", template=None)))


def test_a_message_that_the_template_drops_is_refused():
    name = make_model("tiny", template=CHATML.replace("in messages", "in messages if m.role != 'system'"))
    with pytest.raises(trainkit.TrainkitError, match="line 1: the template leaves out the system message 1"):
        shown(name, {"system": "Be brief.", "messages": turns("Q", "A")})


def test_a_truncated_answer_keeps_its_start_and_gets_no_end(llama):
    (text,) = shown(llama, turns("Q", "ABCDEF"), max_tokens=23, truncate=True)
    assert text.endswith("assistant\n«ABC»")


def test_truncation_never_removes_the_whole_answer(llama):
    with pytest.raises(trainkit.TrainkitError, match=r"line 1: .* no answer starts"):
        shown(llama, turns("Q", "ABCDEF"), max_tokens=20, truncate=True)


def test_skipped_lines_count_for_nothing(llama):
    good = lopsided(3)
    write([good[0], "{", turns("Q"), "{", *good[1:]])
    words = recipe(llama, *PLAIN, "data.on_error=skip", "data.batch_size=6", "data.shuffle=false")
    run = trainkit.run(
        *words, "trainer.micro_batches=3", "trainer.max_steps=1", "data.val=chats.jsonl", "optimizer.lr=0"
    )
    expected = one_by_one(AutoModelForCausalLM.from_pretrained(llama), good).item()
    assert logged(run, "train/loss") == pytest.approx([expected], rel=1e-5)
    assert logged(run, "val/loss") == pytest.approx([expected], rel=1e-5)
    assert "Skipping 3 of 6 lines. chats.jsonl, line 2" in warnings_of(run)


@pytest.fixture(scope="module")
def plain_loop(llama):
    """The weights after an epoch of lopsided(9) in batches of 4."""
    model, conversations = AutoModelForCausalLM.from_pretrained(llama), lopsided(9)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for first in range(0, 9, 4):
        optimizer.zero_grad()
        one_by_one(model, conversations[first : first + 4]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return model.state_dict()


LAYOUTS = {
    "one process": (),
    "micro-batches": ("trainer.micro_batches=3",),
    "recomputed": ("trainer.recompute=['model.layers.*']",),
    "two cards": ("simulate.devices=2", "placement.default=sim:0", "placement.model.layers.1=sim:1"),
    "DataParallel": ("simulate.devices=2", "parallel.mode=dp"),
    "offloaded": ("simulate.devices=1", "offload.model.layers=weights"),
}
IN_ORDER = *PLAIN, "data.shuffle=false", "trainer.epochs=1"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_all_weights_train_as_in_a_plain_loop(llama, plain_loop, layout):
    write(lopsided(9))
    close(weights(trainkit.run(*recipe(llama, *IN_ORDER, *LAYOUTS[layout]))), plain_loop)


def test_two_processes_train_as_a_plain_loop(llama, plain_loop, two_ranks):
    write(lopsided(9))
    close(weights(two_ranks(lambda: trainkit.run(*recipe(llama, *IN_ORDER, *DDP)))), plain_loop)


def test_a_run_that_is_batched_by_length_resumes_exactly_and_on_other_processes(two_ranks):
    write(lopsided(14))
    words = recipe(make_model("tiny", "bloom"), "callbacks.sample=null", "scheduler=null")
    whole = weights(trainkit.run(*words))
    trainkit.run(*words, "trainer.max_steps=2", "hydra.run.dir=start")
    close(weights(trainkit.run(*words, "checkpoint.load=start")), whole, 0)
    split = two_ranks(lambda: trainkit.run(*words, "checkpoint.load=start", *DDP, "trainer.micro_batches=2"))
    close(weights(split), whole, 2e-5)


def test_a_model_that_cannot_pack_gets_batches_of_like_lengths():
    write([turns(f"Q{number:02}", "A" * (1 + 10 * (number % 4))) for number in range(16)])
    words = recipe(make_model("tiny", "bloom"), *QUIET, "trainer.epochs=1")
    batches, _ = spying(lambda: trainkit.run(*words))
    assert sorted(each.shape[1] for each in batches) == [23, 33, 43, 53]
    assert len({tuple(row.tolist()) for each in batches for row in each}) == 16


def test_validation_shares_no_prompt_with_training(llama):
    """Each capital starts a conversation that comes again, with another answer, and carried on."""
    capitals = "BCDEFGHIJK"
    forms = ["one"], ["one"], ["two"], ["one", "more", "three"]
    write([turns(each, *form) for form in forms for each in capitals])
    words = recipe(llama, "callbacks.sample=null", "data.val=0.3", "trainer.epochs=1")
    trained, scored = (
        set(capitals) & {chr(token) for batch in batches for token in batch.flatten().tolist()}
        for batches in spying(lambda: trainkit.run(*words))
    )
    assert 0 < len(scored) < len(trained)
    assert trained == set(capitals) - scored


def test_copies_of_one_conversation_cannot_be_validated_on(llama):
    write([turns("Q", "A")] * 10)
    assert "data.val=null" in refusal(*recipe(llama))


def generated(model, tokenizer, messages, tokens):
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(input_ids=prompt["input_ids"], max_new_tokens=tokens, do_sample=False)
    return tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :])


def test_a_tuned_model_answers_and_stops_in_the_log_in_predict_and_in_transformers(llama):
    write([turns("x", "Yes"), turns("zzzzzz", "No!!")] * 2)
    tuning = "transforms=[]", "optimizer.lr=0.03", "trainer.epochs=40", "data.val=null", "callbacks.sample.prompt=x"
    trainkit.run(*recipe(llama, *tuning, "hydra.run.dir=run"))
    assert "sample: 'x' -> 'Yes'" in Path("run/trainkit.log").read_text()

    write([{"id": 7, "prompt": "zzzzzz"}, {"id": 8, "messages": turns("x", "an answer to replace")}], "ask.jsonl")
    trainkit.run("from_run=run", "command=predict", "data.test=ask.jsonl", "predict.keep=[id]", "output=a.parquet")
    assert pyarrow.parquet.read_table("a.parquet").to_pylist() == [
        {"id": 7, "output": "No!!", "ended": True},
        {"id": 8, "output": "Yes", "ended": True},
    ]

    trainkit.run("from_run=run", "command=export", "export.format=pretrained", "output=tuned")
    model, tokenizer = AutoModelForCausalLM.from_pretrained("tuned"), AutoTokenizer.from_pretrained("tuned")
    assert generated(model, tokenizer, turns("x"), 20) == "Yes<end>"


@pytest.mark.parametrize(
    ("kind", "words"), [("llama", LAYOUTS["two cards"]), ("gpt2", ()), ("mamba", ("trainer.micro_batches=2",))]
)
def test_each_line_gets_the_reply_that_it_would_get_alone(kind, words):
    name, questions = make_model("tiny", kind), ["a", "bcdefghij", "k" * 77, "lm", "nopq"]
    write([{"prompt": each} for each in questions], "ask.jsonl")
    asking = "command=predict", "data.test=ask.jsonl", "data.reader.reply_tokens=6", "output=a.parquet"
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    transformers.GenerationConfig.from_pretrained(name, num_beams=3, no_repeat_ngram_size=1).save_pretrained(name)
    trainkit.run("recipe=chat", f"model.name={name}", "transforms=[]", "data.train=null", *asking, *words)
    rooms = [min(6, 100 - 19 - len(each)) if kind == "gpt2" else 6 for each in questions]
    expected = [generated(model, tokenizer, turns(each), room) for each, room in zip(questions, rooms, strict=True)]
    found = pyarrow.parquet.read_table("a.parquet")["output"].to_pylist()
    assert found == [each.split(END)[0].split(EOS)[0] for each in expected]


def test_adapters_export_as_they_were_trained(llama):
    held_out = lopsided(12)[8:]
    write(lopsided(8))
    words = f"data.val={write(held_out, 'val.jsonl')}", "optimizer.lr=0.01", "callbacks.sample.tokens=2"
    run = trainkit.run(*recipe(llama, *words, "hydra.run.dir=run"))
    for kind in ("adapter", "pretrained"):
        trainkit.run("from_run=run", "command=export", f"export.format={kind}", f"output={kind}")
    base, trained = AutoModelForCausalLM.from_pretrained(llama), logged(run, "val/loss")[-1]
    assert one_by_one(base, held_out) > trained + 0.1
    adapted = PeftModel.from_pretrained(base, "adapter", torch_device="cpu")
    for model in (adapted, AutoModelForCausalLM.from_pretrained("pretrained")):
        assert math.isclose(one_by_one(model, held_out).item(), trained, rel_tol=1e-5)


def test_the_recipe_runs_on_its_own_sample():
    name = make_model("tiny", "gemma2")
    run = trainkit.run("recipe=chat", f"model.name={name}", "trainer.max_steps=1", "callbacks.sample.tokens=2")
    assert "sample: 'Which train" in Path(run["folder"], "trainkit.log").read_text()
