"""The speed model: from a placement's trace and a machine's rates to tokens/s."""
