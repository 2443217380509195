"""The bridge, which stands for one remote kernel on this machine and carries its messages over the link."""
