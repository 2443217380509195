"""Changing a running service's config."""

import textwrap


def configure(cluster, config):
    """What a second `up` comes to, without the two processes that it starts."""
    cluster.ray(f"""
        import asyncio, raykernels.cluster.actors as actors, raykernels.wire.service, raykernels.config
        wanted = raykernels.config.parse(raykernels.config.tomllib.loads({textwrap.dedent(config)!r}))
        asyncio.run(actors.successors(actors.CONTROLLER).call(raykernels.wire.service.Configure(wanted)))
    """)
