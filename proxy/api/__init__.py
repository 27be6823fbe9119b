"""The HTTP APIs. Each is a decoder to `Request` and an encoder of events; nothing more."""
