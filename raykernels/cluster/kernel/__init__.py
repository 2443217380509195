"""The kernel actor, which reserves one kernel's resources from Ray and runs its supervisor."""
