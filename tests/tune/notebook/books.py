"""Notebooks as their editors save them."""

import codecs
import json

import pytest

pytest.importorskip("IPython")
pytest.importorskip("nbformat")


def book(*sources, has_ids=True, as_lines=True):
    """A notebook whose first cell is text, so that its code cells count from 2."""
    cells = [{"cell_type": "markdown", "metadata": {}, "source": ["# Größe 1e-07"]}]
    output = {"name": "stdout", "output_type": "stream", "text": ['"source": ["x"]}\n']}
    for count, source in enumerate(sources, start=1):
        cells.append(
            {
                "cell_type": "code",
                "execution_count": count,
                "metadata": {"source": "elsewhere"},
                "outputs": [output],
                "source": source.splitlines(keepends=True) if as_lines else source,
            }
        )
    for number, cell in enumerate(cells if has_ids else ()):
        cell["id"] = f"id{number}"
    return {"cells": cells, "metadata": {}, "nbformat": 4, "nbformat_minor": 5 if has_ids else 0}


def as_jupyter(*sources, **form):
    return (json.dumps(book(*sources, **form), indent=1, ensure_ascii=False) + "\n").encode()


SAVERS = {
    "Jupyter": as_jupyter,
    "Colab": lambda *sources: json.dumps(
        book(*sources, has_ids=False), indent=2, ensure_ascii=False
    ).encode(),
    "Kaggle": lambda *sources: json.dumps(
        book(*sources, as_lines=False), separators=(",", ":")
    ).encode(),
    "one line": lambda *sources: json.dumps(book(*sources)).encode(),
    "Windows": lambda *sources: codecs.BOM_UTF8 + as_jupyter(*sources).replace(b"\n", b"\r\n"),
    "CRLF in the cells": lambda *sources: as_jupyter(
        *(source.replace("\n", "\r\n") for source in sources)
    ),
}
