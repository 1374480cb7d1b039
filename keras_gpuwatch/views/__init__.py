"""Ways to show a result: the terminal, the page, the TensorBoard tab and a notebook.

A result is built once, as the blocks of `blocks.py`: by `summary.py`, `details.py`, `timeline.py`,
`trials.py`, `account.py`, `compare.py` and `overview.py`. `text.py` and `html.py` draw blocks, and
know nothing of reports. `terminal.py`, `page.py` and `notebook.py` choose the blocks for a format.
"""
