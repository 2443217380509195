"""The code that runs on the notebook host. It reaches the cluster through the relay, without Ray."""
