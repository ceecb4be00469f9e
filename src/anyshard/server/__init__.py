"""Serves an engine over HTTP, as the OpenAI API."""
