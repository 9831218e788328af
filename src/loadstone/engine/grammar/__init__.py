"""Holds an answer to a schema, a regex or a grammar. llguidance is imported only when one is first used."""

from loadstone.engine.grammar.schema import json_rule

__all__ = ["json_rule"]
