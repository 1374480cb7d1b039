"""Builds HTML in which every plain string is text, so that users' names cannot become markup."""

from html import escape

from keras_gpuwatch.console import printable


class Html(str):
    """Markup that is already safe."""


def join(*children: str | None) -> Html:
    """Escape plain strings, keep `Html` as it is, and leave out None."""
    pieces: list[str] = []
    for child in children:
        if isinstance(child, Html):
            pieces.append(child)
        elif child is not None:
            pieces.append(_text(child))
    return Html("".join(pieces))


def tag(name: str, *children: str | None, **attributes: str) -> Html:
    """Return an element, as in `tag("p.note", "text", title="more")`. Dots add classes."""
    name, *classes = name.split(".")
    if classes:
        attributes["class"] = " ".join(classes)
    listed = "".join(f' {key}="{_text(value)}"' for key, value in attributes.items())
    return Html(f"<{name}{listed}>{join(*children)}</{name}>")


def prose(text: str) -> Html:
    """Return text as HTML, with what is between a pair of backticks as code."""
    pieces = text.split("`")
    if len(pieces) % 2 == 0:  # a stray backtick in a name: nothing says which ones pair up
        return join(text)
    return join(*(tag("code", piece) if i % 2 else piece for i, piece in enumerate(pieces)))


def verbatim(text: str) -> Html:
    """Escape text that is to be copied. It must have no control characters."""
    return Html(escape(text).replace("\r", "&#13;"))


def _text(text: str) -> str:
    return escape("\n".join(map(printable, text.split("\n"))))
