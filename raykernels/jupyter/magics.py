"""Registers `%raykernel` and `%%raykernel`. Every Ray kernel does this, so their code is imported at first use."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .notebook import Notebook


def register(shell: Any) -> None:
    if "raykernel" in shell.magics_manager.magics["line"]:
        return  # Loading the extension again must not forget the notebook's kernels.

    @functools.cache
    def notebook() -> Notebook:
        from .notebook import Notebook

        return Notebook(shell)

    def raykernel(line: str, cell: str | None = None) -> Any:
        """Work with kernels on a Ray cluster.

        %raykernel start|ls|use|status|stop|restart|resize|hibernate|retry|detach|push|pull|forward|logs|doctor
        %raykernel checkpoint|checkpoints|restore|undo
            `%raykernel COMMAND --help` tells more of each.

        %%raykernel [NAME] [-i VAR] [-o VAR]
            Run the cell on the current kernel, or on NAME. -i sends a variable first; -o fetches one afterwards.
        """
        __tracebackhide__ = True
        from . import commands

        return commands.run(notebook(), line, cell)

    def complete(context: Any) -> dict[str, Any]:
        line = context.text_until_cursor
        if not line.lstrip().startswith(("%raykernel ", "%%raykernel ")):
            return {"completions": []}
        from . import commands

        return {"completions": commands.complete(notebook(), line, context.token), "suppress": True}

    complete.matcher_api_version = 2  # type: ignore[attr-defined]
    shell.Completer.custom_matchers.append(complete)
    shell.register_magic_function(raykernel, "line_cell")
