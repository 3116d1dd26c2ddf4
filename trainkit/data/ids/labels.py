"""The two labels of a binary loss. Row 1 of the field's vocabulary is the positive one."""

from trainkit.config.data_schema import FieldConfig
from trainkit.data.ids.vocabularies import Vocabulary
from trainkit.errors import TrainkitError, listing

_TRUTH = {True: ("true", "yes", "on"), False: ("false", "no", "off")}  # what YAML reads as truth values


def two_labels(name: str, config: FieldConfig, vocabulary: Vocabulary, is_trained: bool) -> Vocabulary:
    """The vocabulary with its positive label last. One that weights were trained with must be so already."""
    key, labels = f"data.fields.{name}", vocabulary.words[:8].to_pylist()
    if vocabulary.unseen != 2:
        raise TrainkitError(
            f"{key} is the target of a binary loss, which takes exactly two labels, but it has "
            f"{vocabulary.unseen:,}: {listing(map(repr, labels), 7)}. Correct the labels, or use "
            "torch.nn.CrossEntropyLoss for more classes."
        )
    if config.positive is None:
        return vocabulary
    matches = [label for label in labels if _is_meant(label, config.positive)]
    if len(matches) != 1:
        raise TrainkitError(f"{key}.positive is {config.positive}. Choose one of the labels, {listing(labels)}.")
    if matches[0] == labels[1]:
        return vocabulary
    if is_trained:
        raise TrainkitError(
            f"{key}.positive is {config.positive}, but the weights were trained with {labels[1]}. Restore it."
        )
    return Vocabulary(labels[::-1])


def _is_meant(label: str, positive: str | float) -> bool:
    if isinstance(positive, bool):
        return label.lower() in _TRUTH[positive]
    return label in (str(positive), str(positive).removesuffix(".0"))
