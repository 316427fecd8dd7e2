"""Groups of nodes that are differentiated as one."""
