"""The preemptor actor, which pauses and evicts batch work on one node to make room for kernels."""
