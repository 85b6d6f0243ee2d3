"""Taking a chat reply apart into reasoning, content and tool calls, as it arrives."""
