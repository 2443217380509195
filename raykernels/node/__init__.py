"""What runs on a node without Ray: the fork server, the nanny and the kernel itself."""
