"""push and pull."""

from __future__ import annotations

import hashlib
import threading
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import python

import raykernels
from raykernels import InvalidRequest
from raykernels.client import objects
from raykernels.node.inkernel import transfer
from raykernels.node.inkernel.transfer import LARGE, PIECE, Incoming, Outgoing


@pytest.fixture(scope="module")
def kernel(cluster):
    with raykernels.start(num_cpus=0.1, memory="512Mi") as kernel:
        yield kernel


def run(kernel, code):
    return kernel.execute(code).raise_for_error().text


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.lists(st.sampled_from([0, 1, LARGE - 1, LARGE, 3 * LARGE + 1]), max_size=5), st.integers(500, 4 * LARGE))
def test_a_parcel_can_be_cut_anywhere(sizes, length):
    variables = {f"v{i}": (np.arange(size).astype("u1"), bytes(size)) for i, size in enumerate([5, *sizes])}
    outgoing = Outgoing(variables)
    incoming = Incoming(outgoing.label)
    for offset in range(0, outgoing.size, length):
        incoming.add(outgoing.piece(offset, length))
    arrived = incoming.load()
    assert arrived.keys() == variables.keys()
    for name, (array, data) in variables.items():
        assert np.array_equal(arrived[name][0], array) and arrived[name][1] == data


def test_values_make_the_round_trip_and_leave_no_trace(kernel):
    count = kernel.execute("before = set(globals())").execution_count
    items = [1, "é", None]
    kernel.push(items=items, alias=items, double=lambda x: 2 * x, columns=np.ones((300, 300), order="F"))
    result = kernel.execute("assert items is alias; sorted(n for n in set(globals()) - before if n[0] != '_')")
    assert result.text == "['alias', 'before', 'columns', 'double', 'items']" and result.execution_count == count + 1
    run(kernel, "columns += double(1)")
    assert kernel.pull("items") == items and kernel.pull("double")(4) == 8
    columns = kernel.pull("columns")
    assert columns.flags.f_contiguous and columns.flags.writeable and (columns == 3).all()


def test_every_row_of_a_table_arrives(kernel):
    """sparkmagic#349"""
    make = "pd.DataFrame({'n': range(3000), 'text': [f'row {i}' for i in range(3000)], 't': pd.Timestamp('2020')})"
    run(kernel, f"import pandas as pd; table = {make}")
    pd.testing.assert_frame_equal(kernel.pull("table"), eval(make))


def test_a_large_array_moves_in_pieces_and_is_not_held_twice(kernel):
    array = np.arange(2**23 + 1, dtype="f8")
    run(kernel, "import hashlib, numpy, tracemalloc; tracemalloc.start()")
    steps = []
    objects.push(kernel._bridge, {"array": array}, lambda done, total: steps.append((done, total)))
    assert len(steps) == 33 and steps == sorted(steps) and steps[-1][0] == steps[-1][1] > array.nbytes
    assert run(kernel, "hashlib.sha256(array).hexdigest()") == repr(hashlib.sha256(array).hexdigest())
    tracemalloc.start()
    try:
        back = kernel.pull("array")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    theirs = int(run(kernel, "peak = tracemalloc.get_traced_memory()[1]; tracemalloc.stop(); del array; peak"))
    assert np.array_equal(back, array) and max(peak, theirs) < 1.6 * array.nbytes


def test_what_cannot_be_pickled_is_named_and_nothing_is_sent(kernel):
    run(kernel, "import threading; x = 'old'; lock = threading.Lock()")
    with pytest.raises(InvalidRequest, match=r"'bad' cannot be pickled.*lock"):
        kernel.push(x="new", bad=[threading.Lock()])
    with pytest.raises(InvalidRequest, match="'lock' cannot be pickled"):
        kernel.pull("lock")
    assert kernel.pull("x") == "old"


def test_what_cannot_be_unpickled_is_named_and_nothing_changes(kernel):
    class Homesick:
        def __reduce__(self):
            return __import__, ("only_on_the_laptop",)

    run(
        kernel,
        "x = 'old'\nclass Exits:\n    def __reduce__(self): return __import__('sys').exit, (1,)\nexits = Exits()",
    )
    with pytest.raises(InvalidRequest, match=r"'bad' arrived but cannot be unpickled.*only_on_the_laptop"):
        kernel.push(x="new", bad=Homesick())
    with pytest.raises(InvalidRequest, match="'exits' arrived but cannot be unpickled"):
        kernel.pull("exits")
    assert kernel.pull("x") == "old"


def test_code_does_not_cross_to_another_python_and_data_does(kernel, monkeypatch):
    run(kernel, "def theirs(): pass")
    monkeypatch.setattr(transfer, "PYTHON", "3.99")
    with pytest.raises(InvalidRequest, match=r"'ours' holds code of Python 3\.99"):
        kernel.push(data=[1], ours={"f": lambda: 1})
    with pytest.raises(InvalidRequest, match=r"'theirs' holds code .* Python 3\.99 cannot"):
        kernel.pull("theirs")
    kernel.push(data=[2])
    assert kernel.pull("data") == [2]


def test_a_class_that_comes_home_still_sees_its_notebook(kernel):
    run(kernel, "rate = 1\nclass Model:\n    def get(self): return rate\nmodel = Model()")
    kernel.push(back=kernel.pull("model"))
    assert run(kernel, "rate = 2; isinstance(back, Model), model.get(), back.get()") == "(True, 2, 2)"


@pytest.mark.parametrize("name", ["nothing", "a.b", "class", "", None])
def test_a_wrong_name_is_refused(kernel, name):
    with pytest.raises(InvalidRequest, match=repr(name)):
        kernel.pull(name)


def test_an_interrupted_transfer_frees_what_it_held(kernel):
    def interrupt(done, total):
        raise KeyboardInterrupt

    run(kernel, f"import numpy, weakref; big = numpy.zeros({10 * PIECE}, 'u1'); alive = weakref.ref(big)")
    with pytest.raises(KeyboardInterrupt):
        objects.pull(kernel._bridge, "big", interrupt)
    with pytest.raises(KeyboardInterrupt):
        objects.push(kernel._bridge, {"half": bytes(10 * PIECE)}, interrupt)
    assert run(kernel, "del big; alive(), 'half' in globals()") == "(None, False)"


def test_a_push_that_would_end_the_kernel_is_refused(kernel):
    with pytest.raises(InvalidRequest, match=r"big would take 1 GiB.*of its 512 MiB"):
        kernel.push(big=np.zeros(2**30, "u1"))
    assert run(kernel, "1") == "1"


def test_another_language_says_that_it_has_no_variables(start):
    python("from bash_kernel.install import main; main(['--user'])")
    with pytest.raises(InvalidRequest, match="Only an IPython kernel"):
        start(num_cpus=0.1, kernel_name="bash").pull("x")
