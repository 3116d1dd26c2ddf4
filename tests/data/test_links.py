"""A file is read once, however many links lead to it."""

import os

import pytest
from reading import listed, text


@pytest.fixture(autouse=True)
def days(in_own_folder):
    text("x\n1\n", "logs/day=1/a.csv")
    text("x\n2\n", "logs/day=2/a.csv")


@pytest.mark.parametrize("train", ["logs", "logs/*/*.csv", "logs/**/*.csv", "logs/**", "**/a.csv"])
def test_a_linked_folder_is_read_under_its_own_name(train):
    os.symlink("day=2", "logs/current")
    assert listed(train) == {"x": [1, 2], "day": [1, 2]}


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_linked_file(link):
    link(os.path.abspath("logs/day=1/a.csv"), "logs/day=1/b.csv")
    assert listed("logs")["x"] == [1, 2]


def test_a_link_in_another_entry_of_a_list():
    os.symlink("logs", "again")
    assert listed(["logs", "again"])["x"] == [1, 2]


def test_one_name_that_is_listed_twice_is_read_twice():
    assert listed(["logs/day=1/a.csv"] * 2)["x"] == [1, 1]


def test_a_link_to_other_data_is_followed():
    text("x\n3\n", "archive/a.csv")
    os.symlink("../archive", "logs/day=3")
    assert listed("logs") == {"x": [1, 2, 3], "day": [1, 2, 3]}


@pytest.mark.parametrize("train", ["logs", "logs/**/*.csv"])
def test_cycles_end(train):
    for name in ("logs/here", "logs/day=1/up", "logs/day=2/up"):
        os.symlink(os.path.abspath("logs"), name)
    assert listed(train)["x"] == [1, 2]
