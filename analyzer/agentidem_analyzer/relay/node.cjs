// Sends a Node program's HTTP connections to the relay, since most of Node's clients ignore
// HTTPS_PROXY. It works below TLS, so a client still sees its own host, and checks the certificate.
// node.py puts `relay` in front of this, with its ports and what leads to them.
const { ChildProcess } = require("node:child_process");
const { writeSync } = require("node:fs");
const { Socket } = require("node:net");

// Where fetch, or any other copy of undici, has set out to connect.
const origins = new Set();
const bare = (host) => host.replace(/^\[|\]$/g, "");
require("node:diagnostics_channel").subscribe?.("undici:client:beforeConnect", (message) => {
  const { hostname, port, protocol } = message.connectParams;
  origins.add(`${bare(hostname)} ${port || (protocol === "https:" ? 443 : 80)}`);
});

const connect = Socket.prototype.connect;
Socket.prototype.connect = function (...given) {
  // net.connect passes its arguments on as one list.
  const [options, ...rest] = Array.isArray(given[0]) ? given[0] : given;
  const host = bare(String(options?.host || "localhost"));
  const port = Number(options?.port);
  // An http.Agent puts its key in the options.
  const isHttp = options?._agentKey || origins.has(`${host} ${port}`);
  if (!isHttp || options.path || (host === relay.host && relay.ports.includes(port))) {
    return connect.apply(this, given);
  }
  // Straight to the descriptor, to get ahead of a handshake or a request that is already queued.
  this.prependOnceListener("connect", () => {
    try {
      writeSync(this._handle.fd, `\0${host.includes(":") ? `[${host}]` : host}:${port}\n`);
    } catch (error) {
      this.destroy(error);
    }
  });
  const there = { host: relay.host, port: relay.proxy, family: 4, localAddress: undefined };
  return connect.call(this, { ...options, ...there }, ...rest);
};

// A child that is given few variables, as an MCP server is, must find the relay too.
const spawn = ChildProcess.prototype.spawn;
ChildProcess.prototype.spawn = function (options) {
  const pairs = options.envPairs || [];
  const placeOf = (name) => pairs.findIndex((pair) => pair.startsWith(`${name}=`));
  for (const [name, value] of Object.entries({ ...relay.routing, NODE_OPTIONS: "" })) {
    if (placeOf(name) < 0) pairs.push(`${name}=${value}`);
  }
  const place = placeOf("NODE_OPTIONS");
  if (!pairs[place].includes(relay.option)) pairs[place] += ` ${relay.option}`;
  return spawn.call(this, options);
};
