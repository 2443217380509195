"""Which cell made something, found in the cells' text, so that running a cell has nothing to record."""

from __future__ import annotations

import ast
import contextlib
import re
from collections.abc import Iterable
from typing import Any

_STARTS = {
    "process": r"Popen\(|Process\(|Pool(Executor)?\(|\.(system|popen|fork|submit|\w+_async)\(|--bg",
    "thread": r"\.(start|submit|\w+_async)\(|start_new_thread\(|\.new\(",
    "task": r"create_task\(|ensure_future\(|call_(later|at)\(|\.remote\(",
    "kernel": r"\bstart\b",
    "Ray": r"\.remote\(",
    "timer": r"\b(alarm|setitimer)\(",
}


class Origins:
    """Looks through a shell's history."""

    def __init__(self, shell: Any) -> None:
        self._cells = list(enumerate(shell.history_manager.input_hist_parsed))

    def of_variable(self, name: str, is_holder: bool) -> str:
        """A variable that only holds what is lost may have been given it after it was assigned."""
        changing = None
        for number, source in reversed(self._cells):
            if name in source:
                assigns, changes = _uses(source, name)
                if assigns:
                    return f"; made in cell {number}" + (f", last changed in cell {changing}" if changing else "")
                changing = changing or (number if changes and is_holder else None)
        return ""

    def of_work(self, kind: str, words: Iterable[str]) -> str:
        """`words` may occur where the work was started: its name, its function's, or parts of its command."""
        starting = [(number, source) for number, source in self._cells if re.search(_STARTS[kind], source)]
        patterns = [rf"\b{re.escape(word)}\b" for word in words if word]
        scores = {
            number: sum(bool(re.search(one, source)) for one in patterns) for number, source in starting or self._cells
        }
        best = [number for number, score in scores.items() if score == max(scores.values()) and (score or starting)]
        if not best:
            return ""
        return f"; {'' if len(best) == 1 and starting else 'probably '}started in cell {best[-1]}"


def _uses(source: str, name: str) -> tuple[bool, bool]:
    """Whether a cell assigns a global variable, and whether it sets a part of it or calls a method of it."""
    assigns = changes = False
    waiting: list[ast.AST] = []
    with contextlib.suppress(SyntaxError, ValueError):
        waiting.append(ast.parse(source))
    while waiting:
        node = waiting.pop()
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
            assigns |= node.name == name or any(
                name in one.names for one in ast.walk(node) if isinstance(one, ast.Global)
            )
            continue
        if isinstance(node, ast.Name):
            assigns |= node.id == name and isinstance(node.ctx, ast.Store)
        elif isinstance(node, ast.alias):
            assigns |= (node.asname or node.name.partition(".")[0]) == name
        elif isinstance(node, ast.Call):
            changes |= isinstance(node.func, ast.Attribute) and _base(node.func) == name
            if isinstance(node.func, ast.Attribute) and node.func.attr.endswith("_magic"):  # such as `%%time`
                last = getattr(node.args[-1], "value", None) if node.args else None
                assigns |= isinstance(last, str) and _uses(last, name)[0]
        elif isinstance(node, (ast.Attribute, ast.Subscript)):
            changes |= isinstance(node.ctx, ast.Store) and _base(node) == name
        waiting += [one for one in ast.iter_child_nodes(node) if not isinstance(one, ast.comprehension)]
    return assigns, changes


def _base(node: ast.AST) -> str | None:
    while isinstance(node, (ast.Attribute, ast.Subscript)):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None
