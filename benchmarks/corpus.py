"""English text that every machine has: the topics of Python's `help()`."""

from __future__ import annotations

from pydoc_data.topics import topics

PARAGRAPHS_PER_PASSAGE = 5
PASSAGES_PER_HELD_OUT = 10


def _is_prose(paragraph: str) -> bool:
    return paragraph.isascii() and sum(map(str.isalpha, paragraph)) > 0.6 * len(paragraph)


def training_and_held_out() -> tuple[str, str]:
    """Topics repeat each other, so each paragraph is kept once: none is in both parts."""
    found = (" ".join(each.split()) for topic in topics.values() for each in topic.split("\n\n"))
    training, held_out = list[str](), list[str]()
    for index, paragraph in enumerate(dict.fromkeys(filter(_is_prose, found))):
        passage = index // PARAGRAPHS_PER_PASSAGE
        (training if passage % PASSAGES_PER_HELD_OUT else held_out).append(paragraph)
    return "\n".join(training), "\n".join(held_out)
