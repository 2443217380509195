"""What we need from Linux: process trees, cgroups, mounts, limits and usage."""
