"""What runs on the notebook host. It reaches the cluster through the relay, without Ray."""
