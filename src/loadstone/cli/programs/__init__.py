"""The programs that `loadstone` stands in for, each a table of flags and defaults."""
