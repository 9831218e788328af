"""TGIS's gRPC service. Importing this needs the `grpc` extra."""

from loadstone.server.tgis.transport import listening

__all__ = ["listening"]
