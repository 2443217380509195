"""The decisions of file sync, and its ignore rules against git's own."""

import itertools
import shutil
import subprocess

import pytest

from raykernels.sync import rules as sync
from raykernels.sync.ledger import Agreed
from raykernels.sync.rules import Limits, Rules, Step, Weight, decide
from raykernels.wire.files import FOLDER, OTHER, Stamp

MAX = 100
HERE, THERE = Stamp("file", 5, 10, 11, 0o644), Stamp("file", 5, 10, 12, 0o644)
AGREED = Agreed(HERE, THERE, b"old")
EDITED, LARGE = Stamp("file", 6, 20, 20, 0o644), Stamp("file", MAX + 1, 20, 20, 0o644)


def test_no_step_destroys_what_the_other_side_has_not_seen():
    versions = [None, HERE, THERE, EDITED, LARGE, FOLDER, OTHER]
    contents = [b"old", b"mine", b"theirs"]
    seen = set()
    for agreed, here, there, witnessed, output in itertools.product(
        [None, AGREED, Agreed(FOLDER, FOLDER)], versions, versions, [True, False], [True, False]
    ):
        for ours, theirs in itertools.product(contents, contents):
            here_is_old, there_is_old = agreed and here == agreed.here, agreed and there == agreed.there
            if (here_is_old and ours != b"old") or (there_is_old and theirs != b"old"):
                continue
            step = decide(agreed, here, there, MAX, witnessed=witnessed, output=output)
            if step is Step.COMPARE:
                step = decide(agreed, here, there, MAX, witnessed=witnessed, output=output, digests=(ours, theirs))
                here_is_old, there_is_old = agreed and ours == agreed.digest, agreed and theirs == agreed.digest
            seen.add(step)
            if step in (Step.SEND, Step.REMOVE_THERE):
                assert there is None or there_is_old
            if step in (Step.FETCH, Step.TRASH_HERE):
                assert here is None or here_is_old
            if step in (Step.SEND, Step.FETCH):
                assert (here if step is Step.SEND else there) not in (None, LARGE, OTHER)
            if step is Step.AGREE:
                assert here == there == FOLDER or ours == theirs
    assert seen == set(Step) - {Step.COMPARE, Step.WAIT, Step.KEEP_BOTH_KERNEL_FIRST}


def test_what_happened_to_an_unwatched_mirror_is_not_trusted():
    assert decide(AGREED, HERE, None, MAX) is Step.TRASH_HERE
    assert decide(AGREED, HERE, None, MAX, witnessed=False) is Step.SEND
    emptied_by_a_crash = Stamp("file", 0, THERE.modified, 30, 0o644)
    assert decide(AGREED, HERE, emptied_by_a_crash, MAX, witnessed=False, digests=(b"old", b"")) is Step.KEEP_BOTH
    assert decide(AGREED, HERE, EDITED, MAX, witnessed=False) is Step.FETCH


def test_past_the_limits_modules_and_small_things_come_first():
    limits = Limits(files=100, total=1000)
    loose = {"helpers.py": Weight(1, 100), "a.csv": Weight(1, 100), "b.csv": Weight(1, 101)}
    folders = {"src": Weight(5, 10), "images": Weight(90, 10)}
    assert sync.admit(loose, folders, [], limits, 0.25) == {*loose, *folders}
    folders["more"] = Weight(30, 10)
    assert sync.admit(loose, folders, [], limits, 0.25) == {"helpers.py", "a.csv", "src"}
    assert sync.admit(loose, folders, ["images"], limits, 0.25) == {"images", "helpers.py", "a.csv", "src"}


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_gitignore_means_what_it_does_to_git(tmp_path):
    texts = {
        ".gitignore": "#\n*.log\n!keep.log\n/top.txt\nbuild/\ndata/*\n!data/small\na/**/deep\n[x-y].bin\nbad\\\n!\n",
        "a/.gitignore": "!*.log\n/top.txt\r\nsp ace\n",
    }
    folders = ["", "a/", "a/b/", "a/b/build/", "data/", "data/small/", "data/big/", "deep/"]
    names = ["x.log", "keep.log", "top.txt", "x.bin", "z.bin", "sp ace", "plain"]
    paths = [folder + name for folder in folders for name in names] + ["a/b/deep", "a/build"]
    for path in paths + list(texts):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(texts.get(path, ""))
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    command = ["git", "ls-files", "-z", "--others", "--exclude-per-directory=.gitignore"]
    kept = set(subprocess.check_output(command, cwd=tmp_path, text=True).split("\0")) - {"", *texts}
    assert {path for path in paths if Rules(texts).allows(path, False)} == kept


def test_our_rules_win_but_unhide_only_what_they_name():
    rules = Rules({".gitignore": "data/\n*.csv\n!.secret\n", ".raykernelsignore": "!data/\n!.config/\n!.ray*\nraw\n"})
    assert rules.allows("data/a.csv", False) and rules.allows(".config/app.toml", False)
    for path in ("b.csv", "data/.env", ".secret", "data/__pycache__/a.pyc", "raw/a", ".raykernels/trash/a"):
        assert not rules.allows(path, False), path


def test_the_kernels_version_keeps_its_suffix_and_fits_a_name():
    assert sync.beside("out/data.csv", "ab") == "out/data.kernel-ab.csv"
    assert sync.beside("v1.0/Makefile", "ab") == "v1.0/Makefile.kernel-ab"
    assert len(sync.beside("é" * 125 + ".csv", "abcdef").encode()) <= 255
