"""Rewrites a message for a user who has only a credential, and so cannot do what an administrator would be told to.

A message is written once, for someone who runs their own cluster. Its cause stays as it is here, since the user may
have to pass that on.
"""

from __future__ import annotations

import re

ASK = "Ask the cluster's operator."
_PHRASES = {
    ", or see the nodes with `raykernels doctor`": ", or ask the cluster's operator",
    "; see all with `raykernels ls --all`": "",
    "`raykernels ls --all`": "your kernels with `raykernels ls`",
    "See them with `raykernels ls`, and stop one": "Shut one down in Jupyter, or with `raykernels ls` and `stop`",
    "with memory=, or --memory": "with memory=, `%raykernel resize --memory`, or a larger profile",
    "with memory= or --memory": "with memory=, `%raykernel resize --memory`, or another profile",
    "Change label_selector": "Use another profile",
    " Leave the resources out, and pick the node's size with label_selector.": " Leave the resources out.",
}
_FOR_OPERATORS = re.compile(
    r"`raykernels (up|doctor|kube|token)|`ray |state_dir|scratch_dir|\bconfig\b|checkpoints\.store|sandbox\.\w"
    r"|from a backup|Open that port|every node|worker logs|passt|bubblewrap|Landlock|user namespaces|AppArmor"
)
_ORDER = re.compile(
    r"(Or |.*, so )?(Add|Allow|Change|Check|Get|Give|Install|Load|Make|Open|Put|Repair|Run|See|Set|Turn|Upgrade|Use) ",
    re.I,
)


def for_user(text: str) -> str:
    for phrase, theirs in _PHRASES.items():
        text = text.replace(phrase, theirs)
    sentences = re.split(r"(?<=\.) ", text)
    kept = [each for each in sentences if not (_ORDER.match(each) and _FOR_OPERATORS.search(each))]
    return text if kept == sentences else " ".join([*kept, ASK])
