"""Ids that come and go over the days: evict_after, max_size and min_count."""

import collections
from pathlib import Path

import numpy as np
import pytest
import torch
from daily import LAYOUTS, WORDS, Rated, day, exported, runner, stored
from hypothesis import given, settings
from hypothesis import strategies as st
from support import close, refusal

import trainkit
from trainkit.checkpoint import blocks
from trainkit.config.data_schema import FieldConfig
from trainkit.data.ids.vocabularies import Tally


def vocabularies(days, **options):
    """The ids after each day."""
    vocabulary = history = None
    for ids in days:
        tally = Tally(merges_spellings=True)
        tally.add(np.array(list(ids), object), None)
        old = vocabulary.words.to_pylist() if vocabulary else []
        vocabulary, turnover = tally.vocabulary(FieldConfig(category=True, **options), vocabulary, history)
        history, words = turnover.history, vocabulary.words.to_pylist()
        assert turnover.origins.tolist() == [old.index(each) if each in old else -1 for each in words]
        yield "".join(words)


def by_hand(days, evict_after=None, min_count=None):
    counts, last_seen = collections.Counter(), {}
    for today, ids in enumerate(days):
        counts.update(ids)
        last_seen |= dict.fromkeys(ids, today)
        for word in [word for word in counts if evict_after and today - last_seen[word] >= evict_after]:
            del counts[word]
        yield {word for word, count in counts.items() if count >= (min_count or 1)}


DAYS = st.lists(st.text("abcdefgh", min_size=1, max_size=9), min_size=1, max_size=7)
LIMITS = st.sampled_from([None, 1, 2, 3])


@settings(max_examples=150)
@given(DAYS, LIMITS, LIMITS)
def test_the_ids_are_those_that_are_frequent_and_recent(days, evict_after, min_count):
    options = {"evict_after": evict_after, "min_count": min_count}
    assert list(map(set, vocabularies(days, **options))) == list(by_hand(days, **options))


@settings(max_examples=100)
@given(DAYS, st.integers(1, 5))
def test_a_full_vocabulary_holds_the_days_most_frequent_ids(days, max_size):
    for today, words in enumerate(vocabularies(days, max_size=max_size)):
        ids, so_far = days[today], set("".join(days[: today + 1]))
        assert len(words) == min(max_size, len(so_far))
        assert min(map(ids.count, words)) >= max(map(ids.count, so_far - set(words)), default=0)


@pytest.mark.parametrize(
    ("days", "options", "expected"),
    [
        (["abcd", "bdyz"], {"evict_after": 1}, "ybzd"),  # new ids take the free rows
        (["abcde", "bde"], {"evict_after": 1}, "dbe"),  # the last ids fill the gaps
        (["aaaaabc", "bc", "cZ"], {"max_size": 3}, "Zbc"),  # the longest unseen goes, however frequent it was
        (["aabc", "cZ"], {"max_size": 3}, "aZc"),  # and of two alike, the rarer
        (["ab", "abZ"], {"max_size": 2}, "ab"),  # a tie changes nothing
        (["aabbZ", "aaZ"], {"max_size": 2, "min_count": 2}, "aZ"),
    ],
)
def test_who_gets_which_row(days, options, expected):
    assert list(vocabularies(days, **options))[-1] == expected


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ids_that_stay_keep_their_rows_and_new_ones_start_afresh(layout, two_ranks):
    """Both tables and a hidden layer have five rows on both days, and each changes in its own way."""
    train = runner(layout, two_ranks, "data.fields.user.evict_after=1", "data.fields.item.max_size=4")
    first, today = train(day("abcdabcd", "pqrspqrs")), day("bdyz", "pqrt")
    second, fresh = (train(today, start, "trainer.max_steps=0") for start in (first, None))
    assert exported(second)[1] == {"user": list("ybzd"), "item": list("pqrt")}
    for name, new in {"users.weight": [0, 2], "items.weight": [3], "bias": [3], "hidden.weight": []}.items():
        (weight, state), initial = stored(first, name), stored(fresh, name)[0]
        weight[new], state[new] = initial[new], 0
        close(stored(second, name), [weight, state], 0)


@pytest.mark.parametrize("layout", ["dense", "tables", "two processes"])
def test_a_table_shrinks(layout, two_ranks):
    train = runner(layout, two_ranks, "data.fields.user.evict_after=2")
    run = train(day("abcdefgh"))
    before = train(day("bdgh"), run, "trainer.max_steps=0")
    after = train(day("bbgh"), before, "trainer.max_steps=0")
    assert exported(after)[1]["user"] == list("gbhd")
    close(stored(after, "users.weight"), [each[[6, 1, 7, 3, 8]] for each in stored(run, "users.weight")], 0)
    assert "user: 0 ids added, 4 kept and 4 dropped" in Path(after, "trainkit.log").read_text()


def test_rows_move_between_slices_and_large_histories_are_stored_once(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK", 4096)
    train = runner("tables", None, "data.fields.user.evict_after=2", "model.width=64", "data.batch_size=500")
    users = [f"u{each:04}" for each in range(1000)]
    first = train(day(users), None, "checkpoint.every=1")
    assert "u0999" not in Path(first, "checkpoints/last/encoding.json").read_text()
    assert Path(first, "checkpoints/last/encoding.json").stat().st_size < 7000
    last = first
    for _ in range(2):
        last = train(day([*users[::3], *users[1::7], "new"]), last, "trainer.max_steps=0")
    (old, _), (new, ids) = exported(first), exported(last)
    rows = [row for row, user in enumerate(ids["user"]) if user != "new"]
    assert set(ids["user"]) == {*users[::3], *users[1::7], "new"}
    close(new["users.weight"][rows], old["users.weight"][[users.index(ids["user"][row]) for row in rows]], 0)


@pytest.mark.parametrize("option", ["evict_after", "min_count"])
def test_extending_with_the_last_runs_own_data_is_refused(option):
    train, today = runner("tables", None, f"data.fields.user.{option}=2"), day("aabbce")
    second = train(today, train(day("aabbdd")))
    with pytest.raises(trainkit.TrainkitError, match="would count that day twice for user"):
        train(today, second)
    Path(today).write_text(Path(day("aaff")).read_text())  # the next day, under the same name
    assert "f" in exported(train(today, second))[1]["user"]


def test_resuming_counts_a_day_once():
    train = runner("tables", None, "data.fields.user.min_count=3", "data.fields.user.evict_after=2")
    first, today = train(day("aaabbbZ")), day("aaaaaaaZ")
    for steps in (1, 2):
        second = train(today, first, "hydra.run.dir=run", "checkpoint.load=auto", f"trainer.max_steps={steps}")
    assert exported(second)[1]["user"] == ["a", "b"]
    assert exported(train(day("aZ"), second))[1]["user"] == ["a", "Z"]


class Turned(Rated):
    def __init__(self, users, items):
        super().__init__(users, items)
        self.columns = torch.nn.Parameter(torch.zeros(2, users))


def test_ids_in_another_dimension_are_refused():
    words = WORDS[0].replace("daily.Rated", "test_turnover.Turned"), *WORDS[1:], "data.fields.user.evict_after=1"
    trainkit.run(*words, f"data.train={day('ab')}", "hydra.run.dir=run")
    assert "where they are in columns" in refusal(*words, f"data.train={day('az')}", "checkpoint.extend=run")


def test_a_given_model_whose_tables_cannot_be_told_apart_is_refused():
    words = *WORDS[1:], "data.fields.user.evict_after=1"
    trainkit.run(*words, "hydra.run.dir=run", model=Rated(3, 3), train=day("ab", "pq"))
    assert "user has new ids" in refusal(*words, "checkpoint.extend=run", model=Rated(3, 3), train=day("az", "pq"))


@pytest.mark.parametrize("option", ["hash=9", "vocabulary=ids.txt"])
def test_evict_after_needs_counted_ids(option):
    message = refusal(*WORDS, "data.fields.user.evict_after=2", f"data.fields.user.{option}")
    assert "data.fields.user.evict_after" in message and option.partition("=")[0] in message
