"""The processes that create kernels: a template's fork server, and the nanny that is each kernel's parent."""
