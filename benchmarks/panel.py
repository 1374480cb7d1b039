"""What the notebook's panel costs a fit: `python benchmarks/panel.py`. It needs nbclient.

In a real kernel, watched fits with and without a panel alternate. The time in the panel's own
methods is taken too, since it is too small to stand out from the differences between two fits.
"""

import collections
import functools
import os
import statistics
import time

ROUNDS, FIT_S = 7, 2.5


def in_kernel():
    from common import STACK, generator, interval, mlp, scratch_folder

    from keras_gpuwatch import GPUWatch
    from keras_gpuwatch.notebook.panel import Panel

    seconds = collections.defaultdict(list)

    def timed(method):
        @functools.wraps(method)
        def timed_method(*args):
            began = time.perf_counter()
            method(*args)
            seconds[method.__name__].append(time.perf_counter() - began)

        return timed_method

    for name in ("__init__", "update", "close"):
        setattr(Panel, name, timed(getattr(Panel, name)))

    def fit_s(steps, has_panel):
        watch, began = GPUWatch(verbose=has_panel), time.perf_counter()
        model.fit(generator(), steps_per_epoch=steps, verbose=0, shuffle=False, callbacks=[watch])
        return time.perf_counter() - began

    model = mlp(256)
    with scratch_folder():
        fit_s(20, has_panel=True)
        steps = round(300 * FIT_S / fit_s(300, has_panel=False))
        seconds.clear()
        pairs = []
        for number in range(ROUNDS):
            order = (True, False) if number % 2 else (False, True)
            pairs.append({has_panel: fit_s(steps, has_panel) for has_panel in order})
    change, margin = interval([100 * (pair[True] / pair[False] - 1) for pair in pairs])
    typical_s = statistics.median(pair[True] for pair in pairs)
    share = sum(map(sum, seconds.values())) / sum(pair[True] for pair in pairs)
    print(f"{STACK}: {ROUNDS} pairs of fits of {typical_s:.1f} s and {steps} steps")
    print(f"With a panel, a fit takes {change:+.1f}% (±{margin:.1f}) longer.")
    print(f"The panel's own methods take {share:.2%} of those fits.")
    for name, times in seconds.items():
        print(f"  {name}: {len(times)} calls, median {1000 * statistics.median(times):.1f} ms")


def main():
    import nbclient
    import nbformat

    cell = nbformat.v4.new_code_cell("import panel; panel.in_kernel()")
    book = nbformat.v4.new_notebook(cells=[cell])
    nbclient.NotebookClient(book).execute(cwd=os.path.dirname(os.path.abspath(__file__)))
    print(
        *(output.text for output in book.cells[0].outputs if output.get("name") == "stdout"), end=""
    )


if __name__ == "__main__":
    main()
