"""Holding a reply to a schema, a pattern or a form of tool calls: from what a request asks to a checked grammar."""
