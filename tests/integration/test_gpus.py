"""What a kernel is told of its GPUs. The nodes only declare theirs."""

from support import until, value

VISIBLE = "import os\nos.environ['CUDA_VISIBLE_DEVICES']"


def test_a_kernel_gets_a_gpu_in_place_only_if_no_library_may_have_counted_them(cluster, start):
    until(lambda: cluster.free("GPU") == 2)
    plain, counting = start(label_selector={"name": "a"}), start(label_selector={"name": "a"})
    counting.execute("import sys, types; sys.modules['cupy'] = types.ModuleType('cupy')")
    assert not plain.resize({"GPU": 1}).moved
    assert counting.resize({"GPU": 1}, force=True).moved
    assert {value(plain, VISIBLE), value(counting, VISIBLE)} == {"0", "1"}
