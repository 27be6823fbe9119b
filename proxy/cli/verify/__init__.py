"""`proxy verify`: send the same requests to the proxy and to other servers, and judge the replies.

`cases` reads the requests, `servers` reaches or starts a server, `client` speaks to it, `judge`
scores its replies, `report` prints the scores, and `run` puts them together.
"""
