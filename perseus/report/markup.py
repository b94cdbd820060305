"""HTML in which every string is text, unless `tag` made it."""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence

from perseus.quoting import printable


class Markup(str):
    pass


def _escaped(text: str) -> str:
    return text if isinstance(text, Markup) else html.escape(printable(text))


def join(*children: str) -> Markup:
    return Markup("".join(map(_escaped, children)))


def tag(name: str, *children: str, **attributes: object) -> Markup:
    """`class_` stands for `class`."""
    listed = "".join(f' {k.rstrip("_")}="{_escaped(str(v))}"' for k, v in attributes.items())
    ending = "\n" if name in ("p", "tr", "li", "h2", "section") else ""
    return Markup(f"<{name}{listed}>{join(*children)}</{name}>{ending}")


def table(name: str, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Markup:
    head = tag("thead", tag("tr", *(tag("th", each) for each in headings)))
    body = tag("tbody", *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows))
    return tag("div", tag("table", head, body, class_=name), class_="scrolls")


def folded(summary: str, *children: str) -> Markup:
    return tag("details", tag("summary", summary), *children)
