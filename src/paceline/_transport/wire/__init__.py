"""Connections and what they carry: the handshake, frames and TLS, blocking or under asyncio."""
