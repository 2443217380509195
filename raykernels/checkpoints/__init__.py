"""Where the bytes of checkpoints are kept: on the kernel's node, and in the cluster's store."""
