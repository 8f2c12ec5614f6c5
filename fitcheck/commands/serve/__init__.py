"""`serve`: choose the changes that lose nothing, and start llama-server with them."""
