"""Agents that cross clients, retries and keys, each judged against the service's own record."""
