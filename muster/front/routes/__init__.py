"""The shapes of requests and responses, a module for each route."""
