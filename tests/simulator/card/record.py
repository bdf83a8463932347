"""Runs every form on a real card, and keeps its results: `python -m tests.simulator.card.record`.

An exact form leaves a digest, and an approximate one its values. A copy that fails leaves the driver's error.
"""

import hashlib
import json
import lzma
import multiprocessing
from pathlib import Path

import numpy as np

from tests.simulator.card import batches, copies
from tests.simulator.card.instructions import FAMILIES
from tests.simulator.card.machines import RefusedError, call, launch_on_card
from tests.simulator.card.operands import FLOATS

VERSION, PATH = 1, Path(__file__).with_name("h100.json.xz")


def is_approximate(form):
    return ".approx" in form or ".full" in form


def summary_of_form(form, rows):
    if is_approximate(form):
        return rows[0].tolist()
    if "f64" in form:
        rows = np.stack([_with_one_nan(*each) for each in zip(rows, batches.results(form), strict=True)])
    return _digest(rows)


def summary_of_copy(copy, image):
    if copy.operation == "load" and copy.steps[0] > 1:
        image = image[:-4]  # The first step is ignored, so more bytes come than the kernel awaits.
    if copy.operation == "add" and copy.element == "FLOAT64":
        image = _with_one_nan(image.view(np.uint64), "x_f64")
    return _digest(image)


def _with_one_nan(values, result):
    """fp64 hands on the bits of a NaN, and the ISA does not say whose, or how."""
    if result[2:] not in FLOATS:
        return values
    exponent, mantissa = FLOATS[result[2:]]
    sizes, infinity = np.uint64((1 << exponent + mantissa) - 1), np.uint64((1 << exponent) - 1 << mantissa)
    return np.where(values & sizes > infinity, sizes, values)


def _digest(array):
    return hashlib.sha256(array.tobytes()).hexdigest()[:12]


def read():
    record = json.loads(lzma.decompress(PATH.read_bytes()))
    assert record["version"] == VERSION
    return record["results"]


def write(card, results):
    PATH.write_bytes(
        lzma.compress(json.dumps({"version": VERSION, "card": card, "results": results}).encode())
    )


def _run(jobs):
    """The card's name, and the results of copies and of lists of forms."""
    call("cuInit", 0)
    card, results = call("cuDeviceGet", 0), {}
    call("cuCtxSetCurrent", call("cuDevicePrimaryCtxRetain", card))
    for job in jobs:
        if isinstance(job, copies.Copy):
            try:
                results[str(job)] = summary_of_copy(job, copies.run(job, launch_on_card))
            except RefusedError as error:
                results[str(job)] = str(error)
        else:
            ran = batches.run(job, launch_on_card)
            results |= {form: summary_of_form(form, rows) for form, rows in ran.items()}
    return call("cuDeviceGetName", 100, card).partition(b"\0")[0].decode(), results


def main():
    """A trap ruins its process's context, so each copy that may trap has a process of its own."""
    tasks = [copies.SEEDED, copies.STEPPED, *([each] for each in (*FAMILIES.values(), *copies.DOUBTFUL))]
    with multiprocessing.get_context("fork").Pool(maxtasksperchild=1) as pool:
        names, parts = zip(*pool.map(_run, tasks, chunksize=1), strict=True)
    write(names[0], {form: result for part in parts for form, result in part.items()})


if __name__ == "__main__":
    main()
