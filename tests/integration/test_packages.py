"""`packages` and `%pip`, on real nodes. Those of `ward` see neither the project nor each other's scratch."""

import os
import socket
import sys
import tarfile
import threading
import uuid

import pytest
from kernelspecs import install, messages_until_idle, run, running, text_of
from support import until, value
from users_support import shared_site, site  # noqa: F401
from ward import ward  # noqa: F401
from wheels import lock, publish, pyproject, serving, wheel

import raykernels

# ruff: noqa: F811

ON_DISK = "options(label_selector={'name': 'disk'}, num_cpus=0.1)"


@pytest.fixture
def index(tmp_path, monkeypatch):
    """An index that asks for a password, and is the user's default."""
    with serving(tmp_path / "index", "me:hunter2") as address:
        monkeypatch.setenv("UV_DEFAULT_INDEX", f"http://me:hunter2@{address}")
        monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
        yield tmp_path / "index"


@pytest.fixture
def namespace():
    return uuid.uuid4().hex


def test_a_projects_packages_and_pips_follow_the_kernel_and_its_tasks(ward, starter, index, namespace):
    publish(index, "alpha", requires=["tqdm"])
    publish(index, "tqdm", "0.1")
    project = pyproject(ward.projects / namespace, ["alpha"], "[tool.uv]\npackage = true").parent
    (project / "src/study").mkdir(parents=True)
    (project / "src/study/__init__.py").write_text("NAME = 'study'")
    lock(project, f"--python={sys.executable}")
    publish(index, "alpha", "2.0")
    mine = wheel(project, "mine")
    options = {"workdir": project, "namespace": namespace, "cluster": ward.address, "label_selector": {"name": "head"}}
    kernel = starter(packages="auto", num_cpus=0.5, **options)
    kernel.execute(f"%pip install --no-index {mine.name}").raise_for_error()
    mine.unlink()
    kernel.execute("""
        def versions():
            import alpha, mine, tqdm
            return [alpha.VERSION, tqdm.VERSION, mine.VERSION]
    """)
    assert value(kernel, "import mine, study\nthing = mine.Thing()\nstudy.NAME") == "study"
    assert value(kernel, "versions()") == ["1.0", "0.1", "1.0"]

    assert value(kernel, f"import ray\nray.get(ray.remote(versions).{ON_DISK}.remote())") == ["1.0", "0.1", "1.0"]
    kernel.execute("ray.shutdown()").raise_for_error()

    report = kernel.resize(label_selector={"name": "disk"})
    assert report.moved
    assert report.skipped == {}
    assert value(kernel, "[type(thing).__module__, *versions()]") == ["mine", "1.0", "0.1", "1.0"]
    kernel.restart()
    assert kernel.execute("import alpha, mine").ok
    stored = [*ward.folder.glob("ray/session_latest/logs/*.*"), *ward.folder.glob("**/records/*")]
    assert not [file for file in stored if b"hunter2" in file.read_bytes()]


def test_tasks_get_what_pip_installed_and_a_later_install_is_named(start, tmp_path, namespace):
    kernel = start(namespace=namespace, label_selector={"name": "b"})
    kernel.execute(f"%uv pip install --no-index {wheel(tmp_path, 'early')}")
    task = (
        "import ray\nray.get(ray.remote(lambda: __import__('early').VERSION).options(resources={'widget': 1}).remote())"
    )
    assert value(kernel, task) == "1.0"
    said = kernel.execute(f"%uv pip install --no-index {wheel(tmp_path, 'late')}").stderr
    assert "late changed since. Run ray.shutdown() and ray.init()" in said


def test_a_failure_names_the_package_and_a_restart_reads_the_file_again(start, index, tmp_path, namespace):
    publish(index, "alpha")
    with pytest.raises(raykernels.InvalidRequest, match="absent was not found in the package registry"):
        start(packages=["alpha", "absent"], namespace=namespace)
    (file := tmp_path / "requirements.txt").write_text("alpha==1.0", "utf-16")
    kernel = start(packages=file, preload=["alpha"], namespace=namespace)
    assert value(kernel, "__import__('sys').modules['alpha'].VERSION") == "1.0"
    assert kernel.info().packages == "requirements.txt"
    publish(index, "beta")
    file.write_text("alpha==1.0\nbeta")
    kernel.restart()
    assert kernel.execute("import beta").ok


def test_an_index_that_never_answers_ends_at_the_timeout(start):
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(raykernels.StartTimeout, match="packages"):
        start(packages=[f"-i http://127.0.0.1:{silent.getsockname()[1]}", "alpha"], timeout=0.5)


def test_a_notebook_shows_progress_under_the_cell_that_waits(cluster, tmp_path, namespace):
    publish(tmp_path / "index", "alpha")
    answering = threading.Event()
    with serving(tmp_path / "index", gate=answering) as address:
        (tmp_path / "requirements.txt").write_text(f"-i http://{address}\nalpha")
        spec = install("packaged", "provisioner", "--packages", "auto", "--namespace", namespace)
        with running(spec, cwd=str(tmp_path)) as (_, client):
            silent = client.execute("", silent=True)
            request = client.execute("import alpha; print(alpha.VERSION)")
            first = until(lambda: (message := client.get_iopub_msg(timeout=60))["msg_type"] == "stream" and message)
            answering.set()
            assert first["parent_header"]["msg_id"] != silent
            assert first["content"]["name"] == "stdout"
            assert first["content"]["text"].startswith("[raykernels] Installing requirements.txt on ")
            assert text_of(messages_until_idle(client, request)).endswith("1.0\n")


def test_one_line_says_that_the_project_needs_other_packages_and_another_python(cluster, tmp_path):
    (tmp_path / "requirements.txt").write_text("ipykernel\nabsent")
    (tmp_path / ".python-version").write_text("3.99")
    said = []
    with running(install("plain", "provisioner"), cwd=str(tmp_path)) as (_, client):
        until(lambda: said.extend(run(client, "pass").splitlines()) or len(said) == 2)
    assert ".python-version asks for 3.99" in said[0]
    assert "(absent is missing). Start it with --packages auto" in said[1]


def test_a_profile_gives_packages_and_so_can_the_projects_file(start, tmp_path, namespace):
    assert start(profile="packaged", namespace=namespace).info().packages == "ipykernel"
    (tmp_path / "requirements.txt").write_text(f"--no-index\n{wheel(tmp_path, 'alpha').name}")
    assert start(profile="of-project", namespace=namespace, workdir=tmp_path).execute("import alpha").ok


def test_a_credentials_packages_are_built_inside_its_sandbox(site, starter, tmp_path):
    """The source archive's own code builds it, and notes what it could reach."""
    (secret := tmp_path / "secret").touch()
    built = wheel(tmp_path, "sdist")
    (source := tmp_path / "sdist-1.0").mkdir()
    (source / built.name).write_bytes(built.read_bytes())
    (source / "pyproject.toml").write_text("[build-system]\nrequires = []\nbuild-backend = 'b'\nbackend-path = ['.']")
    (source / "b.py").write_text(
        "import os, shutil\n"
        "def build_wheel(folder, *_, **__):\n"
        f"    print(os.path.exists({str(secret)!r}), file=open(os.path.expanduser('~/reached'), 'w'))\n"
        f"    return os.path.basename(shutil.copy({built.name!r}, folder))\n"
    )
    with tarfile.open(archive := tmp_path / "sdist-1.0.tar.gz", "w:gz") as tar:
        tar.add(source, source.name)
    try:
        kernel = starter(packages=["--no-index", archive], profile="locked", cluster=site.issue("builder").name)
    except raykernels.IsolationUnavailable as error:
        pytest.skip(str(error))
    assert value(kernel, "import sdist\nopen('reached').read()") == "False\n"


@pytest.mark.skipif("RAYKERNELS_TEST_CONDA" not in os.environ, reason="needs conda: see .ci/run")
def test_conda_in_a_runtime_env_needs_no_raykernels_of_its_own(start):
    prefix = os.environ["RAYKERNELS_TEST_CONDA"]
    kernel = start(runtime_env={"conda": prefix}, label_selector={"name": "b"})
    assert value(kernel, "import conda, sys\nsys.base_prefix") == prefix
