"""The runtime beside its peers and a bare loop, against one server on loopback."""
