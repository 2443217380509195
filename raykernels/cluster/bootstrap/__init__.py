"""The code with which a client process joins Ray: to put the service up, to find it, or to run an embedded Ray."""
