"""The options and the JSON output that the commands share."""

from __future__ import annotations

import click
import msgspec

from ..config import encode_value

cluster_option = click.option("--cluster", "--address", "cluster", help="A saved cluster's name, or a Ray address.")
namespace_option = click.option("--namespace", help="Whose kernels.  [default: yours]")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def print_json(value: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value, enc_hook=encode_value)).decode())
