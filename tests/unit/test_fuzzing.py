"""Our own parsers get damaged input. Each must give a result or its documented error, and write nowhere else.

RAYKERNELS_TEST_SEED and RAYKERNELS_TEST_ROUNDS choose other and longer runs.
"""

import asyncio
import contextlib
import io
import json
import os
import random

import msgspec
import pytest

from raykernels import Checkpoint, RayKernelsError
from raykernels.checkpoints import chunks
from raykernels.checkpoints.local import LocalCopy
from raykernels.net.rpc import Dispatcher
from raykernels.sync import results
from raykernels.sync.carry import Carrier
from raykernels.sync.folder import Folder
from raykernels.sync.service import FileService
from raykernels.wire import files
from raykernels.wire.calls import Call, Failure, encode
from raykernels.wire.checkpoints import Entry, Index

SEED, ROUNDS = int(os.environ.get("RAYKERNELS_TEST_SEED", 0)), int(os.environ.get("RAYKERNELS_TEST_ROUNDS", 1000))
ODD = [None, True, -1, 0, 1, 2**31, 2**62, 2**63, 2**64 - 1, -(2**63), 1.5, [], {}, [[]], "x" * 300, "é" * 200]
ODD += [
    "",
    ".",
    "..",
    "../outside",
    "/",
    "a\0b",
    "a//b",
    "file/",
    "file",
    "folder",
    "link",
    "link/outside",
    "!",
    "[",
    "\\",
]


def bytes_damaged(data, chance):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 8])):
        at = chance.randrange(len(data) + 1)
        data[at : at + chance.choice([0, 1, 1, 8, len(data)])] = chance.randbytes(chance.choice([0, 1, 1, 8]))
    return bytes(data)


def value_damaged(value, chance):
    """Replace one part of plain data. Most such damage gets past the syntax, where that of bytes seldom does."""
    if isinstance(value, dict | list | tuple) and value and chance.random() < 0.97:
        copy = dict(value) if isinstance(value, dict) else list(value)
        key = chance.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
        copy[key] = value_damaged(copy[key], chance)
        return copy
    odd = chance.choice([each for each in ODD if type(each) is type(value) or chance.random() < 0.1] or ODD)
    return chance.choice([each for each in ODD if isinstance(each, str)]).encode() if isinstance(value, bytes) else odd


def damaged(data, chance, codec=msgspec.msgpack):
    if chance.random() < 0.3:
        return bytes_damaged(data, chance)
    return codec.encode(value_damaged(codec.decode(data), chance))


@pytest.fixture
def chance():
    return random.Random(SEED)


@pytest.fixture
def scratch(tmp_path):
    """A folder with a file, a folder and a link out of it. Nothing outside of it may change."""
    (inside := tmp_path / "scratch/folder").mkdir(parents=True)
    (inside / "file").write_text("content")
    (inside.parent / "file").write_text("content")
    (inside.parent / "link").symlink_to(tmp_path)
    (tmp_path / "outside").write_text("untouched")
    yield inside.parent
    assert sorted(os.listdir(tmp_path)) == ["outside", "scratch"]
    assert (tmp_path / "outside").read_text() == "untouched"


def test_a_checkpoints_index_and_list(scratch, chance):
    local, piece = LocalCopy(scratch, "kernel", "node"), chunks.name_of(b"piece")
    index = msgspec.json.encode(Index([piece], [piece]))
    entries = msgspec.json.encode([Entry(Checkpoint("id"), chunks.name_of(index), "kernel", "lineage", ("cell",))])
    accepted = 0
    for _ in range(ROUNDS):
        local.write(piece, b"piece")
        local.write(name := chunks.name_of(data := damaged(index, chance, msgspec.json)), data)
        local.lacking(chunks.names_in(name, local.index(name)))
        local.write("entries-1.json", damaged(entries, chance, msgspec.json))
        local.collect(found := local.entries())
        json.dumps(msgspec.to_builtins(found))
        accepted += len(found)
    assert 0 < accepted < ROUNDS


def test_the_mirrors_messages(scratch, chance):
    def examples():
        source = files.Stamp("file", 3, 1, 1, 0o644)
        edits = [files.MakeFolder("folder"), files.Write("new", None, source, b"new")]
        edits += [files.Extend("draft", 0, b"abc", 0o600), files.Reuse("draft", 0, "file", 0, 3, 0o600)]
        edits += [files.Remove("new", Folder(scratch).look("new") or source), files.Rename("draft", "moved")]
        edits += [files.Finish("done", None, source, "draft", Folder(scratch).look("draft") or source)]
        return [
            *(files.FilesEdit(root, [edit]) for edit in edits),
            files.FilesLook(root, ["file"]),
            files.FilesList(root, "folder", ""),
            files.FilesRead(root, [("file", 0, 5)]),
            files.FilesDigest(root, [("file", 5)]),
            files.FilesChunks(root, "file", 0),
            files.FilesWriters(root, ["file"]),
            files.FilesLocate("folder"),
            files.FilesOpen("", "workdirs/key/name", None, (1, 2, 3)),
            files.FilesWatch("watch", root, {".gitignore": "*.log"}, (10, 1000, 100), "folder", ("file",), 100),
            files.FilesChanges("watch"),
        ]

    async def fuzz():
        with contextlib.closing(service := FileService(scratch)):
            dispatcher, refused = Dispatcher(service), 0
            for _ in range(2 * ROUNDS):
                body = damaged(encode(op := chance.choice(examples())), chance)
                answer = await dispatcher.answer(Call(0, op.wire_name, msgspec.Raw(body)))
                refused += isinstance(answer, Failure)
                assert "failed on the cluster" not in getattr(answer, "message", ""), (op.wire_name, body)
            return refused

    root = str(scratch)
    assert 0 < asyncio.run(fuzz()) < 2 * ROUNDS


def test_the_manifest_of_the_files_that_move_with_a_kernel(scratch, chance):
    carrier, tmp = Carrier(scratch, FileService(scratch)), scratch / "folder"
    (scratch / "made").write_text("made")
    carrier.pack(carrier.select(tmp, 100), scratch, tmp, packed := io.BytesIO())
    whole = packed.getvalue()
    start = len(whole) - 8 - int.from_bytes(whole[-8:], "big")
    accepted = 0
    for _ in range(ROUNDS):
        manifest = damaged(whole[start:-8], chance)
        archive = whole[:start] + manifest + len(manifest).to_bytes(8, "big")
        if (scratch / "made").is_file():
            (scratch / "made").unlink()
        with contextlib.suppress(RayKernelsError):
            carrier.unpack(io.BytesIO(bytes_damaged(archive, chance) if chance.random() < 0.2 else archive), tmp)
            accepted += 1
    assert 0 < accepted < ROUNDS


def test_the_files_of_a_run(scratch, chance):
    (scratch / "folder" / ("é" * 100)).write_text("a name that needs an extended header")
    results.pack(Folder(scratch / "folder"), {}, 100, archive := io.BytesIO())
    accepted = 0
    for _ in range(ROUNDS):
        with contextlib.suppress(RayKernelsError):
            data = bytes_damaged(archive.getvalue()[:4096], chance)
            results.unpack(io.BytesIO(data), Folder(scratch), 0, {}, None)
            accepted += 1
    assert 0 < accepted < ROUNDS
