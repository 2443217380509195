"""The protocol of `wire` put on sockets and an event loop, for both ends of the link."""
