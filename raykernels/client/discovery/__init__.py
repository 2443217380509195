"""How a client finds a cluster, keeps its keys and connects to its relay."""
