"""The flow under every command: a `Rig`, then a `Request` on it, then its `Placed`."""
