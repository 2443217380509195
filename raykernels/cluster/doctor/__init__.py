"""The checks of `raykernels doctor` that run on the cluster."""
