"""A server on 127.0.0.1 between a command and its services, which sees and breaks each request."""
