"""The recipe's text. A file of records is refused, since the model would learn its keys, quotes and commas."""

import itertools
import re
from collections.abc import Sequence

from torch import Tensor
from torch.utils.data import Dataset

from trainkit.data.files import suffix
from trainkit.data.readers.tabular.text import TextFile
from trainkit.errors import TrainkitError
from trainkit.recipes.svd_lm.text import Windows

_TABLES = ".csv", ".tsv", ".parquet", ".pq", ".arrow"
_JSON_FILES = ".json", ".jsonl", ".ndjson"
_JSON = re.compile(r"""[\s\[]*\{\s*["']""")
_CHAT_KEYS = re.compile(
    r"""["'](messages|conversations?|role|prompt|completion|instruction|question|response|output|from)["']\s*:"""
)


def windows(files: Sequence[str], tokenizer: str, window: int = 128) -> Dataset[dict[str, Tensor]]:
    for file in files:
        require_plain_text(file)
    return Windows(files, tokenizer, window)


def require_plain_text(file: str) -> None:
    kind = suffix(file)
    blocks = TextFile(file, fix="Give plain text in UTF-8.").blocks()
    start = "" if kind in _TABLES else "".join(itertools.islice(blocks, 2))  # the first may be one line
    is_json = kind in _JSON_FILES or _JSON.match(start)
    if is_json and _CHAT_KEYS.search(start):
        raise TrainkitError(
            f"{file} holds conversations as JSON, and this recipe would learn the JSON itself as text. "
            "Use recipe=chat, which learns the answers."
        )
    if kind in _TABLES or (is_json and kind != ".txt"):
        raise TrainkitError(
            f"{file} holds records, and this recipe would learn their keys and punctuation as text. "
            "Write the text to learn into a .txt file. For conversations in JSON Lines, use recipe=chat."
        )
