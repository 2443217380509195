"""What `ray.init()` in a kernel adds to its runtime_env."""

import json
from pathlib import Path

from raykernels.node.inkernel import ray_folder
from raykernels.node.inkernel.ray_hook import hook


def test_the_users_keys_win_over_the_kernels(monkeypatch):
    monkeypatch.delenv("RAYKERNELS_WORKDIR", raising=False)
    own = {"pip": ["a"], "env_vars": {"A": "1", "B": "1"}, "py_modules": ["gcs://own.zip"]}
    monkeypatch.setenv("RAYKERNELS_RUNTIME_ENV", json.dumps(own))
    assert hook(None) == own
    assert hook({"uv": ["b"], "env_vars": {"B": "2"}, "py_modules": ["mine"]}) == {
        "uv": ["b"],
        "env_vars": {"A": "1", "B": "2"},
        "py_modules": ["mine", "gcs://own.zip"],
    }


def test_modules_go_without_the_data_and_within_the_limit(tmp_path, monkeypatch, capsys):
    wanted = {"helpers.py", "pkg/__init__.py", "pkg/table.json", "plain/module.py"}
    others = {"data.csv", "plain/data.csv", "not-a-module.py", "ignored.py", ".hidden/a.py"}
    files = dict.fromkeys(wanted | others, "") | {".gitignore": "ignored.py", "huge/__init__.py": "#" * 2000}
    for path, text in files.items():
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_text(text)
    monkeypatch.setattr(ray_folder, "MAX_SIZE", 1000)
    monkeypatch.setenv("RAYKERNELS_WORKDIR", str(tmp_path))
    monkeypatch.setenv("RAYKERNELS_RUNTIME_ENV", json.dumps({"working_dir": "gcs://own.zip"}))

    environment = hook({})
    stage = Path(environment["working_dir"])
    assert {str(path.relative_to(stage)) for path in stage.rglob("*") if path.is_file()} == wanted | {
        ".raykernels-stage"
    }
    assert environment["py_modules"] == ["gcs://own.zip"]
    assert "will not have huge" in capsys.readouterr().err
    assert hook({"working_dir": "mine"}) == {"working_dir": "mine"}


def test_two_jobs_with_the_same_modules_do_not_share_a_folder_in_rays_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYKERNELS_WORKDIR", str(tmp_path))

    def uploaded():
        return {path.name: path.read_bytes() for path in Path(hook({})["working_dir"]).iterdir()}

    assert uploaded() != uploaded()
