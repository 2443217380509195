"""The entry point of the Ray job through which `up` and `down` reach a cluster by its dashboard's URL.

It runs on the head, in the cluster's own Python and Ray, from an uploaded copy of the client's raykernels. The head
may lack our dependencies, so this file imports none of them until it has checked.

A job's command line and output are logged, while the order and its outcome hold secrets. So the client uploads the
order to Ray's key-value store with a random key before it, and the outcome is printed encrypted with that key.
"""

from __future__ import annotations

import base64
import hashlib
import json
import os
import sys
import tempfile

from .inspection import inspector, requirements

KEY_SIZE = 32
OUTCOME = "raykernels outcome: "
MISSING = "raykernels needs: "


def masked(data: bytes, key: bytes) -> bytes:
    """Encrypt or decrypt with SHAKE-256 as a stream cipher. A key must serve one message only."""
    return bytes(byte ^ mask for byte, mask in zip(data, hashlib.shake_256(key).digest(len(data)), strict=True))


def main(order_uri: str) -> None:
    if missing := inspector()(requirements())[1]:
        print(MISSING + json.dumps(missing))
        return
    from msgspec.structs import replace

    from ...wire.calls import decode, encode
    from ..private import core
    from . import boot
    from .orders import Order

    # The service's actors must inherit neither this job's runtime_env nor its folder.
    for name in ("RAY_JOB_CONFIG_JSON_ENV_VAR", "RAY_RUNTIME_ENV_HOOK"):
        os.environ.pop(name, None)
    with tempfile.TemporaryDirectory() as nowhere:
        os.chdir(nowhere)
        address = os.environ["RAY_ADDRESS"]
        uploaded = core.take_package(address, order_uri)
        outcome = boot.obey(replace(decode(uploaded[KEY_SIZE:], Order), address=address))
    print(OUTCOME + base64.b64encode(masked(encode(outcome), uploaded[:KEY_SIZE])).decode(), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
