"""Tool calls: the formats in which models write them, and how each is read, written and forced."""
