"""Jupyter's ways in: the provisioner, the launcher, kernelspecs and magics."""
