"""The images of a chat: from their URLs to pixels, and to their places in the prompt."""
