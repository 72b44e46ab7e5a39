"""Renderers. Each turns a record into text and measures nothing."""
