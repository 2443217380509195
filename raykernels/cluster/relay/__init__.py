"""The relay actor, which has the service's only listening port and connects clients to kernels."""
