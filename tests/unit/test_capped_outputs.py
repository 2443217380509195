"""What a result keeps of a cell's output under `max_output`."""

from hypothesis import given, settings
from hypothesis import strategies as st

from raykernels.wire.outputs import CappedOutputs


def text_of(outputs, name):
    return "".join(output["text"] for output in outputs if output.get("name") == name)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.text("abc", max_size=30)), st.integers(0, 30))
def test_the_beginning_and_the_end_are_kept_and_the_rest_is_counted(pieces, half):
    outputs, whole = CappedOutputs(2 * half), "".join(pieces)
    assert [outputs.add("stream", {"name": "stdout", "text": piece})["text"] for piece in pieces] == pieces
    cut = max(0, len(whole) - 2 * half)
    kept = outputs.result()
    assert text_of(kept, "stdout") == whole[:half] + whole[half + cut :]
    assert outputs.cut == cut
    assert ("was cut here" in text_of(kept, "stderr")) == bool(cut)


def test_a_large_display_is_cut_whole_and_a_value_and_an_error_stay():
    outputs = CappedOutputs(100)
    outputs.add("display_data", {"data": {"image/png": "x" * 500}, "metadata": {}})
    outputs.add("execute_result", {"data": {"text/plain": "42"}, "metadata": {}})
    outputs.add("error", {"ename": "E", "evalue": "", "traceback": ["y" * 500]})
    assert [output["output_type"] for output in outputs.result()] == ["stream", "execute_result", "error"]
    assert outputs.cut == 501
