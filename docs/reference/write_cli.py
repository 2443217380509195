"""Writes cli.md from the commands' own help. A test fails when that page is out of date."""

import inspect
from pathlib import Path

import click

from raykernels.cli import TASKS, cli
from raykernels.jupyter import options

PAGE = Path(__file__).with_name("cli.md")
INTRODUCTION = """# The command line

This page lists every command and option. `write_cli.py` makes it from their `--help`.

```sh
raykernels start train --gpus 1 --memory 8Gi
raykernels exec train 'print(6 * 7)'
raykernels stop train
```

`raykernels` and `python -m raykernels` are the same. An error is one line on standard error, with exit code 1.
"""
COMMON = {"--json": "Print JSON.", "--namespace": "Whose kernels.", "--cluster": "A saved cluster's name"}


def records(command):
    context = click.Context(command)
    found = (parameter.get_help_record(context) for parameter in command.params if isinstance(parameter, click.Option))
    return [record for record in found if record]


def table(rows):
    cells = ((flags.replace("|", "\\|"), " ".join(text.split())) for flags, text in rows)
    return "\n| Option | |\n|---|---|\n" + "".join(f"| `{flags}` | {text} |\n" for flags, text in cells) if rows else ""


OF_START = records(click.command()(options.start_options(lambda **_: None)))


def section(command, path):
    if isinstance(command, click.Group):
        return "".join(section(each, f"{path} {name}") for name, each in command.commands.items())
    arguments = command.collect_usage_pieces(click.Context(command))[1:]
    own, shared = records(command), []
    if set(OF_START) <= set(own):
        own, shared = [row for row in own if row not in OF_START], ["[the options of a kernel](#options-of-a-kernel)"]
    for flag, begins in COMMON.items():
        if found := [row for row in own if row[0].startswith(flag) and row[1].startswith(begins)]:
            own.remove(found[0])
            shared.append(f"`{flag}`")
    text = inspect.cleandoc(command.help).split("\b")[0].strip()
    also = f" It takes {', '.join(shared)}." if shared else ""
    return f"\n### `{' '.join([path, *arguments])}`\n\n{text}{also}\n{table(own)}"


def page():
    context, text = click.Context(cli), INTRODUCTION
    for task, names in {**TASKS, "Kubernetes": ["kube"]}.items():
        text += f"\n## {task}\n" + "".join(section(cli.get_command(context, name), name) for name in names)
    text += "\n## Options of a kernel\n\nThese stand for [the arguments of `start`](api.md#start).\n"
    return text + table(OF_START)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
