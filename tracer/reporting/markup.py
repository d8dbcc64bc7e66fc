"""HTML in which a string is always text: only `tag` makes markup."""

import html
from collections.abc import Iterable


class Markup(str):
    """Escaped already."""


Content = str | Iterable["Content"]


def tag(name: str, /, *contents: Content, **attributes: object) -> Markup:
    """`class_` is written as class, and `marker_end` as marker-end."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{html.escape(str(value))}"'
        for key, value in attributes.items()
    )
    return Markup(f"<{name}{written}>{_escaped(contents)}</{name}>")


def _escaped(content: Content) -> str:
    if isinstance(content, Markup):
        return content
    if isinstance(content, str):  # a file's name may hold bytes that are no text
        return html.escape(content.encode(errors="backslashreplace").decode())
    return "".join(map(_escaped, content))
