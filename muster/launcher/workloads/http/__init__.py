"""Another engine: SGLang, vLLM or any HTTP server."""
