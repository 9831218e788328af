"""The commands: flags in, typed settings out."""
