"""The links between ranks, inside a host and between hosts."""
