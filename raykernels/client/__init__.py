"""The code that runs on the notebook host. It reaches the cluster through the relay, without Ray."""

from .. import compat  # noqa: F401  (a running process of release 0.1 imports this file late)
