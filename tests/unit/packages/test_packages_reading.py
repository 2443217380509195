"""What the client makes of `packages`, of the user's index settings, and of a project that the kernel does not suit."""

import os
import sys

import pytest
from wheels import lock, pyproject, wheel

from raykernels.errors import InvalidRequest
from raykernels.packages import advice, indexes, reading
from raykernels.sync.project import Project
from raykernels.wire.packages import Installed

CLEAN = "# café\nalpha==1.0\nbeta>=2 ; python_version > '3'\n"
SAVED = {
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "bom": CLEAN.encode("utf-8-sig"),
    "powershell": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "windows-1252": CLEAN.encode("cp1252"),
    "no final newline": CLEAN.strip().encode(),
    "spaces and comments": b"\n\n  alpha==1.0\t# why\n\nbeta>=2 ; python_version > '3'   \n",
    "continued": b"alpha==\\\n1.0\nbeta>=2 ; \\\r\npython_version > '3'\\",
    "no-break spaces": CLEAN.replace(" ", "\u00a0").encode(),
}


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Reads for a project in `tmp_path`, on a machine with no index settings but those that a test gives."""
    monkeypatch.setenv("HOME", str(tmp_path / "home"))

    def read(given, workdir=tmp_path, **environ):
        environ = {"PIP_CONFIG_FILE": os.devnull, **environ}
        return reading.read(reading.check(given), Project(tmp_path, workdir), environ)

    return read


def write(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)


@pytest.mark.parametrize("saved", SAVED)
def test_a_requirements_file_reads_the_same_however_it_was_saved(read, tmp_path, saved):
    (tmp_path / "requirements.txt").write_bytes(SAVED[saved])
    assert read("auto").spec.requirements == ("alpha==1.0", "beta>=2 ; python_version > '3'")


def test_included_files_constraints_variables_and_hashes(read, tmp_path):
    write(tmp_path / "requirements.txt", "-r more/base.txt\n--constraint=more/limits.txt\n--require-hashes")
    write(tmp_path / "more/base.txt", "-r ../requirements.txt\nalpha==${WANTED} \\\n --hash=sha256:00")
    write(tmp_path / "more/limits.txt", "beta<2")
    spec = read("requirements.txt", WANTED="3").spec
    assert spec.requirements == ("alpha==3  --hash=sha256:00",)
    assert spec.constraints == ("beta<2",)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("pip install alpha", "line 2: 'pip install alpha' is not a requirement"),
        ("alpha=1.0=py311_0", "line 2: 'alpha=1.0=py311_0' is not a requirement"),
        ("-r absent.txt", "line 2: Cannot read .*absent.txt"),
        ("./absent.whl", "line 2: there is no file or folder"),
        ("--index-url https://${TOKEN}@host", "line 2: the variable TOKEN is not set"),
        ("--global-option=x", "line 2: uv has no use for the option --global-option"),
    ],
)
def test_a_wrong_line_is_named(read, tmp_path, line, message):
    write(tmp_path / "requirements.txt", f"alpha\n{line}")
    with pytest.raises(InvalidRequest, match=message):
        read("auto")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (True, "must be a list"),
        ({"alpha": "1"}, "must be a list"),
        ([1], "must be a list"),
        ("absent.txt", "is not in"),
        ("environment.yml", "cannot read environment.yml"),
        ("pyproject.toml", r"does not list its dependencies in a \[project\] table"),
        (["big-1-py3-none-any.whl"], "past 3 MiB"),
    ],
)
def test_a_wrong_argument_is_named(read, tmp_path, given, message):
    write(tmp_path / "environment.yml", "")
    write(tmp_path / "pyproject.toml", "[tool.poetry]")
    write(tmp_path / "big-1-py3-none-any.whl", "x" * 2**22)
    with pytest.raises(InvalidRequest, match=message):
        read(given)


def test_a_lone_requirement_is_not_taken_for_a_file(read):
    assert read("ruamel.yaml").spec.requirements == ("ruamel.yaml",)


def test_auto_takes_the_first_file_that_lists_packages(read, tmp_path):
    assert read("auto") is None
    write(tmp_path / "requirements.txt", "alpha")
    write(tmp_path / "pyproject.toml", "[tool.ruff]")
    assert read("auto").spec.label == "requirements.txt"
    pyproject(tmp_path, ["alpha"])
    assert read("auto").spec.label == "pyproject.toml"
    write(tmp_path / "uv.lock", "version = 1")
    assert read("auto").spec.label == "uv.lock"


def test_an_editable_project_gives_its_dependencies_and_its_source_folder(read, tmp_path):
    pyproject(tmp_path, ["alpha"], "optional-dependencies.plots = ['beta']")
    write(tmp_path / "src/study/__init__.py", "")
    write(tmp_path / "requirements.txt", "-e .[plots]")
    spec = read("requirements.txt", tmp_path / "notebooks").spec
    assert spec.requirements == ("alpha", "beta")
    assert spec.sources == ("../src",)


def test_a_folder_outside_the_project_is_named(read, tmp_path, tmp_path_factory):
    outside = pyproject(tmp_path_factory.mktemp("outside"), []).parent
    [note] = read([str(outside)]).notes
    assert f"The code in {outside} cannot be imported" in note


def test_index_settings_take_precedence_as_in_pip_and_uv(read, tmp_path):
    write(pip := tmp_path / "pip.conf", "[global]\nindex-url = https://pip\nextra_index_url =\n https://a\n https://b")
    environ = {"PIP_CONFIG_FILE": str(pip)}
    assert read(["alpha"], **environ).spec.index[indexes.DEFAULT] == "https://pip"
    assert read(["alpha"], **environ).spec.index[indexes.EXTRA] == "https://a https://b"
    write(tmp_path / "home/.config/uv/uv.toml", "[[index]]\nname = 'mine'\nurl = 'https://uv'\ndefault = true")
    assert read(["alpha"], **environ).spec.index[indexes.DEFAULT] == "mine=https://uv"
    environ["UV_INDEX_URL"] = "https://variable"
    assert read(["alpha"], **environ).spec.index[indexes.DEFAULT] == "https://variable"
    assert read(["-i https://line --pre", "alpha"], **environ).spec.index[indexes.DEFAULT] == "https://line"


def test_only_the_logins_of_hosts_in_use_are_sent(read, tmp_path):
    write(tmp_path / "home/.netrc", "machine ours.test login a password one\nmachine other.test login b password two")
    sent = read(["-i https://ours.test/simple", "alpha"]).spec.index
    assert sent[indexes.NETRC] == "machine ours.test login a password one\n"


def test_a_spec_without_secrets_has_none(read, tmp_path):
    write(tmp_path / "home/.netrc", "machine host login me password secret")
    lines = ["-i https://me:secret@host/simple", "a @ git+https://secret@host/a", "b @ https://host/b.whl?key=secret"]
    spec = read(lines, UV_INDEX_MINE_PASSWORD="secret").spec
    assert repr(spec).count("secret") == 5
    assert "secret" not in repr(indexes.without_secrets(spec))


def said(tmp_path, versions):
    project = Project(tmp_path, tmp_path)
    file = reading.project_file(project)
    return advice.about_packages(file, advice.requirements_of(file, project), Installed(versions, {"os_name": "posix"}))


def test_advice_names_what_a_requirements_file_lacks(tmp_path):
    write(tmp_path / "requirements.txt", "Alpha_One>=2\nbeta\nray==1\ngamma; os_name == 'nt'")
    assert said(tmp_path, {"alpha-one": "2.1", "beta": "1"}) is None
    assert said(tmp_path, {"alpha-one": "1.0"}) == (
        "The kernel does not have what requirements.txt asks for (alpha-one is 1.0, not >=2; beta is missing). "
        "Start it with --packages auto, or packages='auto'."
    )


def test_advice_holds_a_kernel_to_a_lock_files_versions(tmp_path):
    wheel(tmp_path / "wheels", "alpha")
    pyproject(tmp_path, ["alpha"])
    lock(tmp_path, "--no-index", "--find-links=wheels", f"--python={sys.executable}")
    assert said(tmp_path, {"alpha": "1.0"}) is None
    assert "(alpha is 1.1, not 1.0)" in said(tmp_path, {"alpha": "1.1"})


def test_advice_about_python(tmp_path):
    project = Project(tmp_path, tmp_path)
    ours = f"3.{sys.version_info.minor}"
    assert advice.about_python(project, f"{ours}.99") is None
    assert f"runs Python 3.1, and yours is {ours}" in advice.about_python(project, "3.1.2")
    write(tmp_path / ".python-version", "cpython@3.99.1\n")
    assert ".python-version asks for 3.99" in advice.about_python(project, f"{ours}.0")


def test_a_lock_file_that_is_behind_its_pyproject_is_named(read, tmp_path):
    wheel(tmp_path / "wheels", "alpha")
    pyproject(tmp_path, ["Alpha>=1", "absent; python_version < '3'"])
    lock(tmp_path, "--no-index", "--find-links=wheels", f"--python={sys.executable}")
    assert read("auto").notes == []
    pyproject(tmp_path, ["alpha>=2", "beta"])
    [note] = read("auto").notes
    assert note.startswith("uv.lock does not have alpha>=2, beta, which pyproject.toml asks for")
