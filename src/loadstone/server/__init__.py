"""The server. Each wire protocol is a thin translation onto the same engine calls."""
