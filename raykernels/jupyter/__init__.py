"""The integration with Jupyter: the provisioner, the launcher, kernelspecs and magics."""
