"""The work of each kind of node, and the process around it. A launcher starts, watches and stops them."""
