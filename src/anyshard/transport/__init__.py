"""Bytes between ranks, without torch: groups, links, and the watch for lost hosts."""
