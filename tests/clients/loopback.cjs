// Loaded before a program whose servers would listen on every interface.
const net = require("node:net");
const { listen } = net.Server.prototype;

net.Server.prototype.listen = function (port, ...rest) {
  // Given a host, Node would bind later, and the caller asks for its port at once.
  const handle = net._createServerHandle("127.0.0.1", port, 4);
  return listen.call(this, handle, ...rest.filter((each) => typeof each === "function"));
};
