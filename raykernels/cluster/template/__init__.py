"""The template actor, which runs a fork server for one environment on one node."""
