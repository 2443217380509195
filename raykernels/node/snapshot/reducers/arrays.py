"""Reducers for NumPy's arrays, PyTorch's tensors and pandas' blocks, which keep shared memory shared.

An array is saved as a view of the array that owns its memory. Two owners may still overlap, as after
`torch.from_numpy`. That shows only once both have been met, and then the snapshot is written again.
"""

from __future__ import annotations

import array as standard_array
import copyreg
import functools
import gc
import importlib
import itertools
import mmap
import pickle
import sys
from typing import Any, NamedTuple

from ...inkernel.transfer import LARGE
from .base import Call, Reduction, Refused, attributes_of, context, reduces, refuse_in_fork, set_state
from .files import address_of

_LARGEST_COPY = 2**24
_WORTH_TRIMMING = 2**20


class _Region(NamedTuple):
    start: int
    size: int
    owner: Any
    """An array, or a `_Storage`."""


class _Storage:
    """The memory behind tensors. All tensors that share it have one instance, so that pickle writes it once."""

    def __init__(self, storage: Any) -> None:
        self.storage = storage

    def __reduce__(self) -> Reduction:
        storage = self.storage
        if storage.device.type == "cpu" and (outer := _enclosing(self, storage.data_ptr(), storage.nbytes())):
            return storage_within, (*outer, storage.nbytes())
        if storage.device.type != "cpu":
            refuse_in_fork("a tensor on a GPU")
        data = _as_tensor(storage).cpu().numpy()
        return make_storage, (pickle.PickleBuffer(data), str(storage.device))


def find_overlaps() -> bool:
    """Note the regions that lie within others. Returns whether there are new ones, which need another pass."""
    outers = context.notes.setdefault("outer regions", {})
    known = len(outers)
    regions = context.notes.pop("regions", {}).values()
    outer = None
    for region in sorted(regions, key=lambda region: (region.start, -region.size, not _owns(region.owner))):
        if outer and region.start + region.size <= outer.start + outer.size:
            outers[id(region.owner)] = region, outer
        else:
            outer = region
    return len(outers) > known


def _owns(owner: Any) -> bool:
    return owner.storage.resizable() if isinstance(owner, _Storage) else owner.flags.owndata


def _enclosing(owner: Any, start: int, size: int) -> tuple[Any, int] | None:
    """The owner of a region that contains this one, and the offset there."""
    if found := context.notes.get("outer regions", {}).get(id(owner)):
        return found[1].owner, start - found[1].start
    if size:
        context.notes.setdefault("regions", {})[id(owner)] = _Region(start, size, owner)
    return None


def _start(array: Any) -> int:
    return array.__array_interface__["data"][0]


def _root_of(array: Any) -> Any:
    ndarray = sys.modules["numpy"].ndarray
    while True:
        base = array.base
        if type(base).__name__ == "DummyArray":  # which `as_strided` puts in between
            base = base.base
        if not isinstance(base, ndarray):
            return array
        array = base


@reduces("numpy", "ndarray")
def _array(array: Any) -> Reduction | None:
    numpy = sys.modules["numpy"]
    kind = type(array)
    if not array.size or array.dtype.kind == "T":
        return None
    if kind is not numpy.ndarray:
        return _subclass(array)
    root = _root_of(array)
    if root is array or _is_only_view(array, root) or _dense(root) is None:
        return _owner(array)
    return _view_of(array, root if type(root) is kind else _plain(root), _start(array) - _start(root))


@reduces("numpy", "flatiter")
def _flat_iterator(iterator: Any) -> Reduction:
    return flat_iterator, (iterator.base, iterator.index)


@reduces("numpy", "ufunc")
def _universal_function(ufunc: Any) -> Reduction | None:
    """One that `frompyfunc` or `vectorize` made pickles as a name that leads nowhere."""
    if not ufunc.__name__.endswith(" (vectorized)"):
        return copyreg.dispatch_table[type(ufunc)](ufunc)  # type: ignore[return-value]
    function, *identity = (part for part in gc.get_referents(ufunc) if part is not getattr(ufunc, "__dict__", ufunc))
    make = functools.partial(sys.modules["numpy"].frompyfunc, **({"identity": identity[0]} if identity else {}))
    return make, (function, ufunc.nin, ufunc.nout)


def _plain(array: Any) -> Any:
    """Stands for an array of a subclass as the owner of its memory."""
    owners = context.notes.setdefault("plain arrays", {})
    if id(array) not in owners:
        owners[id(array)] = _Owner(array)
    return owners[id(array)]


class _Owner:
    def __init__(self, array: Any) -> None:
        self._array = array
        self._plain = sys.modules["numpy"].ndarray.view(array, type=sys.modules["numpy"].ndarray)

    def __reduce__(self) -> Reduction:
        return _owner(self._plain, self._array.base) or self._plain.__reduce__()


def _subclass(array: Any) -> Reduction | None:
    """NumPy would drop the attributes, and a `memmap` would become a copy."""
    ndarray = sys.modules["numpy"].ndarray
    kind = type(array)
    is_masked = kind.__name__ == "MaskedArray"
    if not is_masked and (kind.__reduce__ is not ndarray.__reduce__ or kind.__reduce_ex__ is not ndarray.__reduce_ex__):
        return None
    return ndarray.view, (ndarray.view(array, type=ndarray), kind), attributes_of(array) or None, None, None, set_state


def _is_only_view(array: Any, root: Any) -> bool:
    """Whether a small view is all that is left of a large array, as in `load()[:10]`."""
    if root.nbytes < 2 * array.nbytes + _WORTH_TRIMMING or array.base is not root or _foreign(root.base) is not None:
        return False
    return sys.getrefcount(root) <= _count_references(sys.modules["numpy"].zeros(2)[:1])


def _count_references(view: Any) -> int:
    """How many references `_is_only_view` sees to an array that only `view` holds, in this version of Python."""
    root = view.base
    return (lambda root: sys.getrefcount(root))(root)


def _foreign(base: Any) -> Any:
    """The object that an array was laid over, if that is saved by itself."""
    owner = base.obj if type(base) is memoryview else base
    return owner if type(owner) in (mmap.mmap, bytearray, standard_array.array) else None


def _dense(array: Any) -> Any:
    """The array's memory as one flat array, if it has no gaps."""
    ndarray = sys.modules["numpy"].ndarray
    ordered = ndarray.view(array, type=ndarray).transpose(_axes(array))
    return ordered.reshape(-1) if ordered.flags.c_contiguous else None


def _axes(array: Any) -> list[int]:
    return sorted(range(array.ndim), key=lambda axis: -array.strides[axis])


def _owner(array: Any, base: Any = None) -> Reduction | None:
    foreign = _foreign(array.base if base is None else base)
    if foreign is not None:
        return _view_of(array, foreign, _start(array) - address_of(foreign))
    flat = _dense(array)
    if flat is None or array.dtype.hasobject:
        if flat is None or array.flags.forc:
            return None if array.flags.writeable else (*array.__reduce__(), None, None, fill_read_only)
        return _view_of(array, flat.copy(), 0)
    if outer := _enclosing(array, _start(array), array.nbytes):
        return _view_of(array, *outer)
    data = pickle.PickleBuffer(flat.view("u1"))
    return make_array, (data, array.shape, array.dtype, array.strides, array.flags.writeable)


def _view_of(array: Any, owner: Any, offset: int) -> Reduction:
    return make_view, (owner, array.shape, array.dtype, offset, array.strides, array.flags.writeable)


@reduces("torch", "Tensor")
def _tensor(tensor: Any) -> Reduction | None:
    """PyTorch would drop the gradient, the graph and the hooks, and give each view a storage of its own."""
    torch = sys.modules["torch"]
    kind = type(tensor)
    is_ordinary = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_meta or tensor.is_nested)
    if (
        is_ordinary
        and kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and not torch.nn.parameter.is_lazy(tensor)
    ):
        storage = tensor.untyped_storage()
        shared = context.notes.setdefault("storages", {}).setdefault(storage._cdata, _Storage(storage))
        layout = tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
        data = Call(make_tensor, shared, *layout, tensor.is_conj(), tensor.is_neg())
    elif kind is torch.Tensor and tensor.requires_grad:
        data = tensor.detach()
    else:
        return None
    node = tensor.grad_fn
    made = node and type(node).__name__
    gradient = tensor.grad if node is None or tensor.retains_grad else None
    state = gradient, tensor._backward_hooks, tensor._post_accumulate_grad_hooks, attributes_of(tensor)
    reduction = with_history, (data, kind, tensor.requires_grad, made), state, None, None, fill_tensor
    if node is not None and not _is_spent(node):
        raise Refused("it is or holds a tensor whose graph `backward` has yet to use", reduction)
    return reduction


def _is_spent(node: Any) -> bool:
    """Whether `backward` has freed a part of a graph, so that it would fail if it were called again."""
    seen = {node}
    waiting = [node]
    while waiting:
        node = waiting.pop()
        if getattr(node, "is_spent", False):
            return True
        for name in dir(node):
            if name.startswith("_saved_") or name == "saved_tensors":
                try:
                    getattr(node, name)
                except RuntimeError:
                    return True
        earlier = {parent for parent, _ in node.next_functions if parent is not None} - seen
        seen |= earlier
        waiting += earlier
    return False


def _as_tensor(storage: Any) -> Any:
    torch = sys.modules["torch"]
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


@reduces("torch", "Optimizer")
def _optimizer(optimizer: Any) -> Reduction:
    """Its own state leaves out the hooks, and what a scheduler has added."""
    return *optimizer.__reduce_ex__(2)[:2], vars(optimizer), None, None, fill_optimizer


@reduces("pandas", "Block")
def _block(block: Any) -> Reduction | None:
    """Blocks that share memory also share `refs`, which makes pandas copy before it writes."""
    if getattr(block, "refs", None) is None:
        return None
    return type(block), (block.values, block.mgr_locs, block.ndim, block.refs)


@reduces("pandas", "BlockPlacement")
def _block_placement(placement: Any) -> Reduction:
    return type(placement), (placement.indexer,)


@reduces("pandas", "BlockValuesRefs")
def _block_references(references: Any) -> Reduction:
    return type(references), ()


@reduces("pandas", "SingleBlockManager")
def _series_manager(manager: Any) -> Reduction:
    return type(manager), (manager.blocks[0], manager.axes[0])


@reduces("pandas", "Index")
def _index(index: Any) -> Reduction | None:
    references = vars(index).get("_references")
    return None if references is None else (*index.__reduce__()[:2], (references,), None, None, share_index)


# Snapshots name the functions below.


def make_array(data: Any, shape: Any, dtype: Any, strides: Any, is_writable: bool) -> Any:
    """A small array owns its memory, as most did. A large one stays in the buffer that it was read into."""
    numpy = importlib.import_module("numpy")
    buffer = data.obj if type(data) is memoryview and data.readonly else data  # pickle wraps a read-only buffer
    array = numpy.ndarray(shape, dtype, buffer, 0, strides)
    if array.nbytes < LARGE:
        array = array.copy("K")
    array.flags.writeable = is_writable
    return array


def flat_iterator(array: Any, index: int) -> Any:
    iterator = array.flat
    next(itertools.islice(iterator, index, index), None)
    return iterator


def fill_read_only(array: Any, state: Any) -> None:
    array.__setstate__(state)
    array.flags.writeable = False


def _memory(owner: Any) -> Any:
    if type(owner).__name__ == "UntypedStorage":
        return _as_tensor(owner).numpy()
    return _dense(owner) if hasattr(owner, "strides") and not owner.flags.forc else owner


def make_view(owner: Any, shape: Any, dtype: Any, offset: int, strides: Any, is_writable: bool) -> Any:
    numpy = importlib.import_module("numpy")
    is_locked = is_writable and hasattr(owner, "flags") and not owner.flags.writeable
    if is_locked:  # The view was made before its owner became read-only.
        owner.flags.writeable = True
    view = numpy.ndarray(shape, dtype, _memory(owner), offset, strides)
    view.flags.writeable = is_writable
    if is_locked:
        owner.flags.writeable = False
    return view


def make_storage(data: Any, device: str) -> Any:
    torch = importlib.import_module("torch")
    if not len(data):
        return torch.UntypedStorage(0, device=device)
    flat = torch.frombuffer(data, dtype=torch.uint8)
    return flat.to(device, copy=len(data) <= _LARGEST_COPY).untyped_storage()


def storage_within(owner: Any, offset: int, size: int) -> Any:
    memory = importlib.import_module("numpy").ndarray(size, "u1", _memory(owner), offset)
    return importlib.import_module("torch").from_numpy(memory).untyped_storage()


def make_tensor(storage: Any, dtype: Any, offset: int, shape: Any, strides: Any, is_conj: bool, is_neg: bool) -> Any:
    tensor = sys.modules["torch"].empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)
    tensor = tensor.conj() if is_conj else tensor
    return tensor._neg_view() if is_neg else tensor


def with_history(data: Any, kind: Any, requires_grad: bool, made_by: str | None) -> Any:
    """A tensor that was computed gets a `grad_fn` of the same name, which refuses `backward` as a used graph does."""
    torch = sys.modules["torch"]
    if not made_by:
        return (
            data
            if kind is torch.Tensor and not requires_grad
            else torch.Tensor._make_subclass(kind, data, requires_grad)
        )

    def backward(*_: Any) -> None:
        raise RuntimeError("Trying to backward through a graph that was freed, or not kept when the kernel moved.")

    methods = {"forward": staticmethod(lambda *_: data.detach()), "backward": staticmethod(backward)}
    function: Any = type("Spent", (torch.autograd.Function,), methods)
    function._backward_cls.__name__ = made_by
    function._backward_cls.is_spent = True
    with torch.enable_grad():
        tensor = function.apply(torch.zeros(0, requires_grad=True))
    tensor.__class__ = kind
    return tensor


def fill_tensor(tensor: Any, state: tuple[Any, Any, Any, dict[str, Any]]) -> None:
    gradient, hooks, later_hooks, attributes = state
    if gradient is not None:
        if tensor.grad_fn is not None:
            tensor.retain_grad()
        tensor.grad = gradient
    if hooks is not None:
        tensor._backward_hooks = hooks
    if later_hooks is not None:
        tensor._post_accumulate_grad_hooks = later_hooks
    set_state(tensor, attributes)


def fill_optimizer(optimizer: Any, state: dict[str, Any]) -> None:
    set_state(optimizer, state)
    optimizer._patch_step_function()


def share_index(index: Any, state: tuple[Any]) -> None:
    (index._references,) = state
    index._references.add_index_reference(index)
