"""What runs on a node without Ray: the fork server, the keeper and the kernel itself."""
