"""A project with its notebooks in a subfolder, and with data that is large or that git ignores."""

import asyncio
import random
import tracemalloc

import pytest
from mirrors import end, on_a_loop, put, suspends, tree, until, world  # noqa: F401

from raykernels.errors import InvalidRequest
from raykernels.sync import mirror
from raykernels.sync.left_out import LeftOut
from raykernels.sync.mentions import named_paths
from raykernels.sync.rules import GIT_RULES, HIDDEN, OWN_RULES, Scope
from raykernels.wire import files as wire

# ruff: noqa: F811

PROJECT = {
    ".gitignore": "data/\nmodels/\n",
    ".raykernelsignore": "data/private*\n",
    ".env": "secret",
    "src/lib.py": "",
    "notebooks/a.ipynb": "",
    "data/raw.csv": "raw",
    "data/more.csv": "more",
    "data/private.csv": "private",
    "data/.token": "secret",
    "models/old.pkl": "old",
}
SENT = {"src/lib.py", "notebooks/a.ipynb"}


async def in_notebooks(world, **options):
    workdir, cwd, node = await world.kernel(within="notebooks", **options)
    return workdir, cwd.parent, node


def not_found(path):
    return {"ename": "FileNotFoundError", "evalue": f"[Errno 2] No such file or directory: {str(path)!r}"}


@pytest.mark.parametrize(
    ("code", "named"),
    [
        ("pd.read_csv('../data/raw.csv')", ["data/raw.csv"]),
        ('open("data/raw.csv", "rb")  # after os.chdir("..")', ["data/raw.csv"]),
        ("Path('..') / 'data' / 'raw.csv'", ["data/raw.csv"]),
        ("Path.cwd().parent / 'data' / 'raw.csv'", ["data/raw.csv"]),
        ("os.path.join('..', 'data', 'raw.csv')", ["data/raw.csv"]),
        ("os.listdir(r'../data/')", ["data"]),
        ("glob('../data/r*.csv')", ["data/raw.csv"]),
        ("glob('../data/**/*.csv')", ["data"]),
        ("open(f'../data/m{rest}.csv')", ["data/more.csv"]),
        ("!wc -l ../data/raw.csv", ["data/raw.csv"]),
        ("%%bash\ntrain --input=../data/raw.csv", ["data/raw.csv"]),
        ('duckdb.sql("""\nselect * from \'../data/raw.csv\'\n""")', ["data/raw.csv"]),
        ("create_engine('sqlite:///../data/raw.csv')", ["data/raw.csv"]),
        ("dump(model, '../models/new.pkl')", ["models/new.pkl"]),
        ("data = frame['data']; row = {'data': data}; print('load the data')", []),
        ("%time fit(data)", []),
        ("# it isn't in ../data/raw.csv", []),
        ("sys.path.append('..'); os.listdir('.'); f'{name}'; re.match('.*', text); glob('*')", []),
        ("open('../.env'); open('../data/private.csv'); open('../../data/raw.csv'); open('/data/raw.csv')", []),
    ],
)
def test_what_a_cell_names(tmp_path, code, named):
    put(tmp_path, PROJECT)
    reasons = {"data": GIT_RULES, "models": GIT_RULES, ".env": HIDDEN, "data/private.csv": OWN_RULES}
    assert named_paths(code, tmp_path, "notebooks", LeftOut(reasons, Scope())) == named


@pytest.mark.parametrize("piece", ["ab/d", r"a\"b", "\\\\"])
def test_a_cell_with_megabytes_of_pasted_data_is_searched_in_little_memory(tmp_path, piece):
    put(tmp_path, PROJECT)
    code = f'''open("../data/raw.csv"); pasted = "{piece * 10**6}"'''
    tracemalloc.start()
    try:
        named = named_paths(code, tmp_path, "notebooks", LeftOut({"data": GIT_RULES}, Scope()))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert named == ["data/raw.csv"]
    assert peak < 50 * 2**20


@on_a_loop
async def test_an_ignored_file_is_sent_when_it_is_named_and_then_stays_in_sync(world):
    put(world.folder, PROJECT)
    workdir, there, node = await in_notebooks(world)
    assert tree(there).keys() == SENT
    await workdir.before_cell("read('../data/raw.csv'); write('../models/new.pkl')")
    assert tree(there).keys() == SENT | {"data/raw.csv"}
    assert world.told("Sending data/raw.csv (3 B)") == 1
    await workdir.before_cell()
    assert not suspends(workdir.before_cell("read('../data/raw.csv')"))

    (there / "models/new.pkl").write_text("new")
    (there / "models/unnamed.pkl").write_text("stays")
    await end(workdir, node)
    assert tree(world.folder / "models") == {"old.pkl": b"old", "new.pkl": b"new"}
    assert world.told("models/unnamed.pkl (in .gitignore)") == 1

    put(world.folder, {"data/raw.csv": "edited"})
    await in_notebooks(world)
    assert (there / "data/raw.csv").read_text() == "edited"


@on_a_loop
async def test_dotfiles_and_what_our_rules_exclude_are_never_sent(world):
    put(world.folder, PROJECT)
    workdir, there, _ = await in_notebooks(world)
    await workdir.before_cell("'../.env'; '../data/.token'; '../data/private.csv'")
    assert tree(there).keys() == SENT
    await workdir.before_cell("os.listdir('../data')")
    assert tree(there).keys() == SENT | {"data/raw.csv", "data/more.csv"}


@pytest.mark.parametrize(("encoding", "sent"), [("utf-8-sig", {"a"}), ("utf-16", set())])
@on_a_loop
async def test_our_rules_hold_however_they_were_saved(world, encoding, sent):
    put(world.folder, {".raykernelsignore": "secret\r\n".encode(encoding), "secret": "", "a": ""})
    _, there, _ = await world.kernel()
    assert tree(there).keys() == sent
    assert world.told("Save it as UTF-8") == (encoding == "utf-16")


@on_a_loop
async def test_a_named_file_may_be_large_or_lie_in_a_crowded_folder_up_to_a_limit(world, monkeypatch):
    for name, limit in (("FILE_SIZE", "10"), ("FILES", "20"), ("NAMED", "100")):
        monkeypatch.setenv(f"RAYKERNELS_SYNC_MAX_{name}", limit)
    put(world.folder, {"large": "x" * 50, "huge": "x" * 101} | {f"many/{n}.txt": "" for n in range(30)})
    workdir, there, _ = await world.kernel()
    await workdir.before_cell("open('large'); open('huge'); open('many/7.txt')")
    assert tree(there).keys() == {"large", "many/7.txt"}
    assert world.told("huge (past the limit of 50,000 files or 100 B for what cells name)") == 1
    assert "RAYKERNELS_SYNC_MAX_NAMED" in workdir.explain(not_found("huge"))


@on_a_loop
async def test_sending_shows_progress_and_an_interrupt_gives_it_up(world, monkeypatch):
    monkeypatch.setattr(mirror, "_SLOW", 0.01)
    put(world.folder, PROJECT | {"data/raw.csv": bytes(3 * wire.PIECE)})
    workdir, there, node = await in_notebooks(world)
    said, never = [], asyncio.Event()

    async def stall(op):
        if isinstance(op, wire.FilesEdit) and getattr(op.edits[0], "offset", 0):
            await never.wait()

    node.before = stall
    cell = asyncio.create_task(workdir.before_cell("open('../data/raw.csv')", said.append))
    await until(lambda: any(text.startswith("Sent 512 KiB of 1.5 MiB") for text in said))
    cell.cancel()
    await asyncio.wait([cell])
    await workdir.before_cell("1 + 1")
    assert not (there / "data/raw.csv").exists()
    assert not world.told("Staying on the node")
    put(there, {"data/made.csv": ""})
    await until(lambda: world.told("data/made.csv (in .gitignore)"))
    never.set()
    await workdir.before_cell("open('../data/raw.csv')")
    assert (there / "data/raw.csv").stat().st_size == 3 * wire.PIECE


@on_a_loop
async def test_naming_a_file_does_not_bring_back_an_older_version_of_the_kernels_output(world):
    put(world.folder, {".gitignore": "*.ckpt", "best.ckpt": "last week's"})
    workdir, there, _ = await world.kernel()
    put(there, {"best.ckpt": "today's"})
    await workdir.before_cell("load('best.ckpt')")
    assert (there / "best.ckpt").read_text() == "today's"
    assert [path.read_text() for path in world.folder.glob("best.local-*.ckpt")] == ["last week's"]


@on_a_loop
async def test_a_missing_file_is_explained(world):
    put(world.folder, PROJECT)
    put(world.root, {"elsewhere/x.csv": ""})
    workdir, there, _ = await in_notebooks(world)
    explanations = {
        "../data/raw.csv": "not sent: in .gitignore. Write its path in the cell, as '../data/raw.csv'",
        there / "data/raw.csv": "not sent: in .gitignore",
        "../.env": "add the line `!.env` to .raykernelsignore",
        "../../elsewhere/x.csv": "with a `project` that holds it",
        world.folder / "src/lib.py": "Write '../src/lib.py'",
    }
    for path, text in explanations.items():
        assert text in workdir.explain(not_found(path))
    assert "in .gitignore" in workdir.explain({"ename": "OSError", "evalue": "../data/raw.csv not found."})
    assert workdir.explain(not_found("typo.csv")) is None
    assert workdir.explain({"ename": "KeyError", "evalue": "'data'"}) is None
    await workdir.before_cell("open('../data/typo.csv')")
    assert workdir.explain(not_found("../data/typo.csv")) is None


@on_a_loop
async def test_the_notebooks_folder_is_sent_even_from_a_crowded_or_ignored_part_of_the_project(world, monkeypatch):
    monkeypatch.setenv("RAYKERNELS_SYNC_MAX_FILES", "40")
    wanted = {"team/me/data.csv": b"1", "src/lib.py": b"2"}
    others = {".gitignore": "me/\n*.key\n", "team/me/a.key": ""} | {f"team/others/{n}": "" for n in range(50)}
    put(world.folder, wanted | others)
    _, cwd, _ = await world.kernel(within="team/me")
    assert tree(cwd.parent.parent) == wanted


@pytest.mark.parametrize("change", ["overwrite", "insert", "append"])
@pytest.mark.parametrize("side", ["user", "kernel"])
@on_a_loop
async def test_a_large_file_that_changed_a_little_sends_little(world, side, change):
    old = random.Random(0).randbytes(4 * 2**20).hex().encode()
    at = len(old) if change == "append" else 3 * 2**20 + 1
    new = old[:at] + b"a new row\n" + old[at + 10 * (change == "overwrite") :]
    put(world.folder, {"table.csv": old})
    workdir, there, node = await world.kernel()
    source, target = (world.folder, there) if side == "user" else (there, world.folder)
    node.traffic = 0
    put(source, {"table.csv": new})
    await workdir.flush()
    assert (target / "table.csv").read_bytes() == new
    assert node.traffic < 2**20


@on_a_loop
async def test_a_node_of_release_0_1_still_gets_whole_files(world):
    put(world.folder, {"large": bytes(3 * wire.PIECE)})
    workdir, there, node = await world.kernel(cell=False)
    for op in (wire.FilesChunks, wire.FilesWriters, wire.FilesAgreed, wire.FilesEnding):
        del node.dispatcher._handlers[op.wire_name]
    await workdir.before_cell()
    put(world.folder, {"large": b"x" + bytes(3 * wire.PIECE)})
    put(there, {"out": "1"})
    assert await workdir.flush() is None
    assert tree(there) == tree(world.folder)
    assert world.notices == []


@pytest.mark.parametrize(
    ("path", "reason"),
    [("private/a.csv", "in .raykernelsignore"), (".keys/a.csv", "hidden"), ("linked/a.csv", "a link")],
)
@on_a_loop
async def test_naming_a_file_in_a_folder_that_is_never_sent_makes_no_folder_and_is_explained(world, path, reason):
    put(world.folder, {**PROJECT, ".raykernelsignore": "private/", "data/private/a.csv": "", "data/.keys/a.csv": ""})
    (world.folder / "data/linked").symlink_to("private")
    workdir, there, _ = await in_notebooks(world)
    await workdir.before_cell(f"open('../data/{path}')")
    await workdir.flush()
    assert not (there / "data" / path).parent.exists()
    assert not world.told("Staying on the node")
    assert f"was not sent: {reason}" in workdir.explain(not_found(f"../data/{path}"))


@on_a_loop
async def test_closing_a_kernel_of_release_0_1_fetches_its_files_and_gives_no_warning(world):
    async def refuse_new_calls(op):
        if isinstance(op, wire.FilesEnding | wire.FilesWriters | wire.FilesAgreed | wire.FilesChunks):
            raise InvalidRequest("It does not know that call.")

    workdir, there, node = await world.kernel(cell=False)
    node.before = refuse_new_calls
    await workdir.before_cell()
    put(there, {"out.txt": "x"})
    await workdir.fetch()
    await workdir.close()
    workdir.kernel_ended()
    assert tree(world.folder) == {"out.txt": b"x"}
    assert world.notices == []
