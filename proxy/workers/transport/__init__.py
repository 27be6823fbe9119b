"""How bytes reach a worker: HTTP, gRPC, and a lean HTTP/2 reader for the latter."""
