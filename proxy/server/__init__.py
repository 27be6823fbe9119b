"""The side that faces clients: processes, sockets, keys, routes, and one responder."""
