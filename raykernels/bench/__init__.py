"""`python -m raykernels.bench`: measures a cluster beside a local kernel."""
