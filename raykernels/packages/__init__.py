"""A kernel's packages: read on the user's machine, built on the node, and carried to other nodes.

A kernel imports from three layers. The overlay comes first, and takes what `%pip` installs. Next is the built layer,
which holds what `packages` asks for and the node lacks. The node's own environment is last, and is never changed.

`reading`, `indexes` and `advice` run in the client. The others run in the kernel's process, and so inside its sandbox,
except that the supervisor calls `store.expire` and Ray's workers run `workers`.
"""
